import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.fp8lm.model.attention import attend, attend_packed
from megatron.fp8lm.model.packing import Packing
from tests.fp8.measures import error, randn
from tests.training_runs import batches_for, trainer_for


@pytest.fixture
def cudnn_allowed():
    """Whether each call of SDPA was free to choose cuDNN."""
    allowed, real = [], F.scaled_dot_product_attention

    def spy(*args, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return real(*args, **options)

    with mock.patch.object(F, "scaled_dot_product_attention", spy):
        yield allowed


def test_training_may_use_cudnn_even_without_gradients_and_inference_does_not(cudnn_allowed):
    with trainer_for("--num-layers 1 --global-batch-size 2 --recompute-granularity full") as trainer:
        trainer.train_step(batches_for(trainer))
        assert cudnn_allowed == [True, True]  # a recomputed pass must get the first one's kernel, and so its dropout
        (model,) = trainer.model.chunks
        with torch.no_grad():
            model.eval()(torch.zeros(1, 5, dtype=torch.long))
    assert cudnn_allowed == [True, True, False]


def test_packed_examples_that_attend_one_by_one_do_not_use_cudnn(cudnn_allowed):
    heads, packing = randn(5, 1, 2, 8), Packing.of(torch.tensor([[0, 1, 0, 1, 2]]), torch.device("cpu"))
    attend_packed(heads, heads, heads, 0.0, "auto", packing)
    assert cudnn_allowed == [False, False]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("length", [1, 2, 37])
def test_sampling_attends_without_cudnn_at_batch_1(cudnn_allowed, length):
    heads = [randn(length, 1, count, 128, seed=seed).bfloat16() for seed, count in enumerate((4, 2, 2))]
    actual = attend(*(x.cuda() for x in heads), 0.0, "auto", shapes_vary=True)
    assert cudnn_allowed == [False]
    assert error(actual.cpu(), attend(*(x.float() for x in heads), 0.0, "unfused")) < 0.02


def masked_attention(q, k, v, allowed, scale):
    """The definition, for [sequence, batch, heads, channels] and a dense [queries, keys] mask."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    logits = torch.einsum("qbhc,kbhc->bhqk", q, k) * scale
    return torch.einsum("bhqk,kbhc->qbhc", logits.masked_fill(~allowed, -torch.inf).softmax(3), v).flatten(2)


def both_passes(function, heads):
    heads = [x.detach().requires_grad_() for x in heads]
    out = function(*heads)
    return out, *torch.autograd.grad(out, heads, randn(*out.shape, seed=9).to(out))


@pytest.mark.parametrize(
    ("device", "dtype", "limit"),
    [
        ("cpu", torch.float32, 1e-5),
        ("cpu", torch.bfloat16, 0.01),
        pytest.param(
            "cuda",
            torch.bfloat16,
            0.02,
            marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")],
        ),
    ],
)
@pytest.mark.parametrize(
    ("queries", "window", "starts"), [(600, 2, ()), (600, 300, ()), (600, 40, (7, 500)), (3, 50, ()), (290, None, ())]
)
def test_a_window_and_a_scale_equal_the_dense_mask(device, dtype, limit, queries, window, starts):
    shapes = (queries, 1, 4, 8), (600, 1, 2, 8), (600, 1, 2, 8)
    heads = [randn(*shape, seed=seed).to(dtype) for seed, shape in enumerate(shapes)]
    tokens = torch.arange(600)
    first = sum(
        ((tokens >= start) * (start - before) for before, start in itertools.pairwise((0, *starts))), tokens * 0
    )
    distance = tokens[-queries:, None] - tokens
    allowed = (distance >= 0) & (distance < (window or 600)) & (first[-queries:, None] == first)
    function = functools.partial(attend, dropout=0.0, backend="auto", window=window, scale=0.2)
    if starts:
        packing = Packing.of((tokens - first)[None], torch.device(device))
        function = functools.partial(attend_packed, packing=packing, **function.keywords)
    actual = both_passes(function, [x.to(device) for x in heads])
    expected = both_passes(functools.partial(masked_attention, allowed=allowed, scale=0.2), [x.float() for x in heads])
    assert max(error(ours.cpu(), theirs) for ours, theirs in zip(actual, expected, strict=True)) < limit


def test_a_gpu_passes_the_window_to_flash_attention_in_both_passes():
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "attention" in operator.__name__:
                calls.append((operator.__name__, kwargs["window_size_left"], kwargs["scale"]))
            return operator(*args, **(kwargs or {}))

    heads = torch.empty(64, 2, 4, 256, dtype=torch.bfloat16, device="meta", requires_grad=True)
    with Recorder():
        attend(heads, heads, heads, 0.0, "auto", window=16, scale=0.5).sum().backward()
    assert calls == [(f"_flash_attention_{name}.default", 15, 0.5) for name in ("forward", "backward")]
