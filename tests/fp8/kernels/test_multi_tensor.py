import pytest
import torch

from fp8 import kernels
from fp8.kernels import AdamState, AdamStep, Noise, Table, multi_tensor, reference
from fp8.qtensor import QTensor
from tests.fp8.kernels.cases import KINDS, SHAPES, Arena

STEP = AdamStep(0.5, 0.9, 0.95, 1e-8, 0.0)


def state(row=0, columns=3, device="cpu"):
    weight, grad = (QTensor(torch.ones(1, columns, device=device)) for _ in range(2))
    return AdamState(weight, None, grad, *(QTensor(torch.zeros_like(grad.data).bfloat16()) for _ in range(2)), row)


@pytest.mark.parametrize(("layout", "fill"), [("dense", "spread"), ("odd", "nonfinite")])
def test_row_squares_of_a_table_equal_those_of_each_matrix(layout, fill, device):
    arena = Arena(1, layout, fill, device)
    sources = [arena.filled(kind, *shape) for kind, shape in zip(KINDS[::2], SHAPES, strict=False)]
    sources.insert(2, QTensor(torch.ones(0, 5, device=device)))
    together = torch.empty(sum(source.rows for source in sources), device=device)
    alone = torch.empty_like(together)
    kernels.row_squares_many(sources, together)
    for source, out in zip(sources, alone.split([source.rows for source in sources]), strict=True):
        kernels.row_squares(source, out)
    torch.testing.assert_close(together, alone, rtol=0, atol=0, equal_nan=True)


def test_a_table_too_long_for_one_launch_is_split_and_every_state_keeps_its_key(avx2):
    count = multi_tensor.MOST_KEYS + 2
    states, factors = [state(columns=16) for _ in range(count)], torch.ones(1, 4)
    kernels.adamw_many(states, STEP, factors, range(count))
    for key in (0, count - 3, count - 2, count - 1):
        expected = state(columns=16)
        multi_tensor.adamw_alone(reference.adamw, expected, STEP, factors, key)
        assert torch.equal(states[key].exp_avg.data, expected.exp_avg.data)


def test_a_table_goes_to_the_device_once(monkeypatch):
    uploads, upload = [], multi_tensor.upload
    monkeypatch.setattr(multi_tensor, "upload", lambda *args: uploads.append(args) or upload(*args))
    targets = Table([torch.ones(2, 3), torch.ones(1, 200)])
    for _ in range(3):
        kernels.multiply_many(targets, torch.tensor(2.0))
    assert len(uploads) == 1 and all((target == 8).all() for target in targets)


MISTAKES = {
    "2 states, but 1 keys": lambda: kernels.adamw_many([state(), state()], STEP, torch.ones(1, 4), [0]),
    "name rows 1 to 1": lambda: kernels.adamw_many([state(1)], STEP, torch.ones(1, 4), [0]),
    "factors must be 8": lambda: kernels.adamw_many([state()], STEP, torch.ones(2, 3), [0]),
    "on one device": lambda: kernels.adamw_many([state(), state(device="meta")], STEP, torch.ones(1, 4), [0, 0]),
    "out must be 2": lambda: kernels.row_squares_many([state().grad] * 2, torch.zeros(1)),
    "rows but no columns": lambda: kernels.row_squares_many([QTensor(torch.ones(2, 0))], torch.zeros(2)),
    "without scales": lambda: kernels.multiply_many([torch.ones(2, 2, dtype=torch.int8)], torch.ones(1)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_table_is_refused(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


def test_keys_made_together_equal_those_made_alone():
    labels = [("state", "layer's.weight", 0), ("é",)]
    keys = Noise.keys((3, 17), [Noise.label(*label) for label in labels])
    assert keys == [Noise.keyed(3, 17, *label).key for label in labels]
