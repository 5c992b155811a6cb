"""int8 embeddings in the library, and the E4M3 ones of older optimizer states."""

import copy
import io
import itertools
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fp8
from fp8.formats import E4M3, INT8, Block
from tests import workers

WORDS, WIDTH = 300, 136
RECIPES = {
    "O3": {"opt_level": "O3"},
    "O4": {"opt_level": "O4"},
    "no residual": {"opt_level": "O4", "master": "none"},
    "delayed": {"opt_level": "O4", "scaling": "delayed"},
    "FP8 output layer": {"opt_level": "O4", "head_product": "fp8"},
}
WRITTEN_IN = {INT8: {}, E4M3: {"embedding_weight": "e4m3"}}


def tied(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WORDS, bias=False))
    model[2].weight = model[0].weight
    model[0].weight.data.mul_(0.1)
    return model


def converted(seed=0, dtype=torch.float32, **options):
    model = tied(seed).to(dtype)
    return fp8.initialize(model, torch.optim.AdamW(model.parameters(), 3e-3), **options)


def train(model, optimizer, steps):
    losses, ids = [], torch.arange(64) * 7 % WORDS
    for _ in range(steps):
        loss = F.cross_entropy(model(ids).float(), ids.roll(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("name", RECIPES)
def test_they_are_the_default_and_train_as_pytorch_does(name):
    plain, (model, optimizer) = tied(), converted(**RECIPES[name])
    stored = model[0].weight.stored
    assert (stored.format, stored.block, stored.nbytes) == (INT8, Block.TILE, WORDS * (WIDTH + 8))
    assert (model[0].weight - plain[0].weight).norm() < 0.007 * plain[0].weight.norm()  # E4M3 gives 0.026
    ids = torch.tensor([[299, 0], [128, 5]])
    assert torch.equal(model[0](ids), stored.dequantize()[ids])
    expected = train(plain, torch.optim.AdamW(plain.parameters(), 3e-3), 12)
    assert train(model, optimizer, 12) == pytest.approx(expected, rel=0.02) and expected[-1] < 0.8 * expected[0]


@pytest.mark.parametrize("name", ["O3", "O4", "no residual"])
def test_steps_far_below_the_int8_spacing_add_up(name):
    model = tied()
    model, optimizer = fp8.initialize(
        model, torch.optim.AdamW(model.parameters(), 5e-6, weight_decay=0), **RECIPES[name]
    )
    start = model[0].weight.precise()
    signs = torch.randn(WORDS, WIDTH).sign()
    for _ in range(40):
        model[0].weight.grad = signs.clone()
        optimizer.step()
    assert float(((start - model[0].weight.precise()) * signs).mean()) == pytest.approx(40 * 5e-6, rel=0.1)


def test_a_pickle_keeps_them():
    model, file = converted(opt_level="O4")[0], io.BytesIO()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert loaded[0].weight.stored.format is INT8 and torch.equal(loaded(torch.arange(9)), model(torch.arange(9)))


def test_a_compiled_fp8_output_layer_reads_them():
    model, ids = converted(**RECIPES["FP8 output layer"])[0], torch.arange(16)
    with torch.no_grad():
        assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(ids), model(ids))
        frozen = copy.deepcopy(model)
        assert torch.equal(torch.compile(frozen, backend="aot_eager", fullgraph=True)(ids), model(ids))


def _resume(names, fmt, dtype, **options):
    """A run that has saved in `fmt` goes on under the default flags, whichever state is loaded first."""
    for name in names:
        model, optimizer = converted(dtype=dtype, **WRITTEN_IN[fmt], **RECIPES[name], **options)
        train(model, optimizer, 2)
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert saved[1]["fp8"]["version"] == (2 if fmt is INT8 else 1)
        expected = train(model, optimizer, 3)
        for order in (0, 1), (1, 0):
            resumed = converted(1, dtype, **RECIPES[name], **options)
            train(*resumed, order[0])
            with warnings.catch_warnings(record=True, action="always") as said:
                for index in order:
                    resumed[index].load_state_dict(saved[index])
            assert any("E4M3 from now on" in str(each.message) for each in said) == (fmt is E4M3)
            assert resumed[0][0].weight.stored.format is fmt and train(*resumed, 3) == expected, (name, order)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fmt", [INT8, E4M3], ids=["int8", "e4m3"])
def test_a_run_resumes_bit_for_bit_in_the_format_that_it_had(fmt, dtype):
    _resume(RECIPES, fmt, dtype)


def _resume_through_dcp(folder, **options):
    for (name, recipe), fmt in itertools.product(list(RECIPES.items())[:4], (INT8, E4M3)):
        run, resumed = converted(**recipe, **WRITTEN_IN[fmt], **options), converted(1, **recipe, **options)
        train(*run, 2)
        saved, state = (dict(zip("mo", get_state_dict(*each), strict=True)) for each in (run, resumed))
        dcp.save(saved, checkpoint_id=folder / name / fmt.name)
        dcp.load(state, checkpoint_id=folder / name / fmt.name)
        set_state_dict(*resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
        assert resumed[0][0].weight.stored.format is fmt and train(*resumed, 2) == train(*run, 2), name


def _swap_and_restore(**options):
    model, optimizer = converted(dtype=torch.bfloat16, **options)
    train(model, optimizer, 1)
    saved, before = copy.deepcopy(model.state_dict()), model[0].weight.stored.dequantize()
    model.load_state_dict(tied(1).state_dict())
    model.load_state_dict(saved)
    assert torch.equal(model[0].weight.stored.dequantize(), before)


def test_a_copy_that_is_written_back_gives_the_same_bytes():
    _swap_and_restore(**RECIPES["no residual"])


def _resume_sharded(folder):
    for fmt in INT8, E4M3:
        _resume(["O3", "O4", "no residual", "delayed"], fmt, torch.bfloat16, shard_optimizer=True)
    _resume_through_dcp(folder, dtype=torch.bfloat16, shard_optimizer=True)
    _swap_and_restore(opt_level="O4", shard_optimizer=True)
    runs = [train(*converted(opt_level="O4", shard_optimizer=sharded), 3) for sharded in (True, False)]
    assert runs[0] == runs[1]


def test_shards_gather_them_and_resume_too(tmp_path):
    workers.run(2, _resume_sharded, tmp_path)


def test_naming_int8_converts_an_older_state():
    model, optimizer = converted(opt_level="O4", embedding_weight="e4m3")
    train(model, optimizer, 2)
    other, other_optimizer = converted(1, opt_level="O4", embedding_weight="int8")
    other.load_state_dict(model.state_dict())
    other_optimizer.load_state_dict(optimizer.state_dict())
    assert other[0].weight.stored.format is INT8
    torch.testing.assert_close(other[0].weight.precise(), model[0].weight.precise(), rtol=0, atol=1e-5)
