import pytest
import torch
import torch.nn.functional as F

from fp8.formats import E4M3, Block
from fp8.kernels import Noise, producer_reference, producers
from fp8.kernels.arguments import Dropout, Norm, Outputs, Rotation
from fp8.qtensor import QTensor
from tests.fp8.kernels.producer_cases import GROUPS

NATIVE = pytest.mark.parametrize(
    "device", ["avx2", "cuda-shim", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


@NATIVE
@pytest.mark.parametrize("group", GROUPS)
def test_values_are_the_references_and_are_rounded_as_by_the_cast(group, device):
    for case in GROUPS[group]:
        case.check(device)


@pytest.mark.parametrize("device", ["reference"], indirect=True)
def test_the_reference_serves_where_no_kernel_is_built(device):
    for cases in GROUPS.values():
        cases[0].check(device)


@NATIVE
@pytest.mark.parametrize("kind", ["gelu", "gelu_tanh", "swiglu"])
def test_activations_and_their_slopes_hold_for_every_bf16_value(kind, device):
    x = torch.arange(2**16).short().view(torch.bfloat16).view(128, 512)
    ones = torch.ones_like(x, device=device)
    source, up = QTensor(x.to(device)), QTensor(ones) if kind == "swiglu" else None
    y, slope = torch.empty(128, 512, device=device), torch.empty(128, 1024 if up else 512, device=device)
    producers.activate(kind, source, up, None, Outputs(QTensor(y)))
    producers.activate_backward(kind, source, up, None, ones, Outputs(QTensor(slope)))

    exact = x.double().requires_grad_()
    function = F.silu(exact) if up else F.gelu(exact, approximate="none" if kind == "gelu" else "tanh")
    (exact_slope,) = torch.autograd.grad(function.sum(), exact)
    y, slope, finite = y.cpu(), slope[:, :512].cpu(), x.isfinite()
    assert not y[~finite].isfinite().any() and not slope[~finite].isfinite().any()
    assert ((y - function).abs() <= 4e-7 * exact.abs() + 1e-44)[finite].all()
    usual = finite & (x.abs() < 1e12)  # as in PyTorch, the slope of the tanh form overflows beyond
    assert (slope - exact_slope)[usual if kind == "gelu_tanh" else finite].abs().max() < 3e-6


@pytest.mark.parametrize("centred", [True, False])
def test_the_references_norm_and_its_gradients_are_pytorchs(centred):
    generator = torch.Generator().manual_seed(0)
    x, dy = torch.randn(2, 9, 50, generator=generator) + 2
    gain, bias = torch.randn(2, 50, generator=generator)
    norm = Norm(gain, bias if centred else None, torch.empty(9, 2), 1e-3, centred, 1.0)
    y, dx, sums = torch.empty(9, 50), torch.empty(9, 50), torch.empty(2, 4, 50)
    producer_reference.add_norm(x, norm=norm, target=QTensor(y))
    producer_reference.norm_backward(dy, QTensor(x), norm, None, dx, sums)

    x, gain = x.clone().requires_grad_(), gain.clone().requires_grad_()
    expected = F.layer_norm(x, [50], gain + 1, bias, 1e-3) if centred else F.rms_norm(x, [50], gain + 1, 1e-3)
    grads = torch.autograd.grad(expected, (x, gain), dy)
    torch.testing.assert_close((y, dx, *sums.sum(1)), (expected, *grads, dy.sum(0)))


def test_dropout_is_unbiased_and_independent_between_neighbours_and_keys():
    def kept(noise, probability=0.25):
        out = torch.empty(512, 512)
        producers.recast(QTensor(torch.ones(512, 512)), Outputs(QTensor(out)), Dropout(probability, noise))
        return out

    first = kept(Noise(1))
    assert first.unique().tolist() == [0, pytest.approx(4 / 3)] and first.mean() == pytest.approx(1, abs=0.005)
    for other in kept(Noise(2)), first.roll(1, 0), first.roll(1, 1), first.roll(2, 1), first.t():
        assert torch.corrcoef(torch.stack([first.flatten(), other.flatten()]))[0, 1].abs() < 0.008
    assert torch.equal(kept(Noise(1, row=256))[:256], first[256:])
    assert not kept(Noise(1), 1.0).any() and (kept(Noise(1), 0.0) == 1).all()


@NATIVE
def test_rows_more_than_four_gigabytes_apart_are_addressed(device):
    stride = 2**30 + 8
    try:
        untouched = torch.empty(2 * stride + 512, dtype=torch.bfloat16, device=device)  # its pages are never made
    except RuntimeError:
        pytest.skip("4 GiB of address space cannot be reserved")
    near = torch.randn(3, 384, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
    far = untouched.as_strided((3, 384), (stride, 1)).copy_(near)
    tables = torch.ones(2, 3, 16, device=device)
    for x in near, far:
        a, b, c = x.chunk(3, 1)
        norm = Norm(torch.ones(128, device=device), None, torch.empty(3, 2, device=device), 1e-5, True)
        producers.activate("gelu", QTensor(a), None, None, Outputs(QTensor(b)))
        producers.add_norm(a, b, total=c, norm=norm)
        producers.norm_backward(a, QTensor(c), norm, None, b, torch.empty(1, 2, 128, device=device))
        q, k, v = a[:, :96].unflatten(1, (3, 1, 1, 32)).unbind(1)
        producers.rotate(a[:, :96], Rotation(q, k, None, *tables))
        producers.rotate_backward(Rotation(q, k, v, *tables), Outputs(QTensor(c[:, :96])))
    assert torch.equal(far, near)


def test_the_number_of_threads_changes_no_bit(avx2):
    def results(threads):
        generator, before = torch.Generator().manual_seed(0), torch.get_num_threads()
        x, y, dx = torch.randn(3, 390, 640, generator=generator)
        norm, sums = Norm(x[0], x[1], torch.empty(390, 2), 1e-5, True), torch.empty(3, 13, 640)
        tiles, stripes = QTensor.empty(390, 640, E4M3, Block.TILE, x.device), torch.empty(4, 640)
        torch.set_num_threads(threads)
        producers.add_norm(x, norm=norm, target=tiles)
        producers.norm_backward(y, tiles, norm, None, dx, sums)
        producers.activate_backward("gelu", tiles, None, None, dx, Outputs(sums=stripes))
        torch.set_num_threads(before)
        return dx, sums, stripes

    torch.testing.assert_close(results(3), results(1), rtol=0, atol=0)


X, HEADS = torch.zeros(4, 24), torch.zeros(2, 2, 1, 8)
NORM = Norm(X[0], None, torch.zeros(4, 2), 1e-5, True)
SQUARES = QTensor.empty(4, 24, E4M3, Block.SQUARE, X.device)
ONE_SCALE = QTensor.empty(4, 24, E4M3, Block.TENSOR, X.device)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: producers.activate("relu", QTensor(X), None, None, Outputs()), "unknown activation"),
        (lambda: producers.activate("swiglu", QTensor(X), None, None, Outputs()), "second input"),
        (lambda: producers.activate("swiglu", QTensor(X), QTensor(X), X[0], Outputs()), "48 adjacent"),
        (lambda: producers.activate("gelu", QTensor(X), None, None, Outputs(), QTensor(X)), "must be e4m3"),
        (lambda: producers.activate_backward("gelu", QTensor(X), None, None, X.double(), Outputs()), "float64"),
        (lambda: producers.recast(QTensor(X), Outputs(SQUARES)), "128x128"),
        (lambda: producers.recast(QTensor(X), Outputs(ONE_SCALE, guard=X[0, :3])), "needs a bound"),
        (lambda: producers.recast(QTensor(X), Outputs(QTensor(X), bound=X[0, 0], guard=X[0, :3])), "whole-tensor"),
        (lambda: producers.recast(QTensor(X), Outputs(bound=X[0, 0], guard=X[0, :3])), "whole-tensor"),
        (lambda: producers.recast(QTensor(X), Outputs(ONE_SCALE, bound=X[0, 0], guard=X[0, :2])), "3 adjacent"),
        (lambda: producers.recast(QTensor(X), Outputs(sums=X)), "sums must have shape"),
        (lambda: producers.recast(QTensor(X), Outputs(), Dropout(1.5, Noise(0))), "between 0 and 1"),
        (lambda: producers.add_norm(X, X), "needs a total"),
        (lambda: producers.add_norm(X, target=QTensor(X)), "need a norm"),
        (lambda: producers.add_norm(X[:3], norm=NORM), "statistics must have shape"),
        (lambda: producers.norm_backward(X, QTensor(X), NORM, None, X, torch.zeros(1, 5, 24)), "1 to 4 groups"),
        (lambda: producers.rotate(X[:, :16], Rotation(HEADS, HEADS, HEADS)), "packed must have shape"),
        (lambda: producers.rotate(X, Rotation(HEADS, HEADS, HEADS, *torch.zeros(2, 1, 4))), "each of 2 positions"),
        (lambda: producers.rotate(X, Rotation(HEADS, HEADS, HEADS, *torch.zeros(2, 2, 5))), "up to 4 columns"),
        (lambda: producers.rotate(X, Rotation(HEADS[:1].expand_as(HEADS), HEADS, HEADS)), "must not overlap"),
        (lambda: producers.rotate_backward(Rotation(HEADS, HEADS, None), Outputs()), "values' gradient"),
    ],
)
def test_operands_that_do_not_fit_are_refused(call, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        call()
