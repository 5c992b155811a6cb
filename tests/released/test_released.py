"""What commit d790477 stored still opens whole. `write.py` made the files, and noted what that commit read."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import fp8
from megatron.fp8lm.cli import main
from megatron.fp8lm.mcore_compat import import_core
from megatron.fp8lm.metrics.metrics_reader import read_metrics
from tests import workers
from tests.released import write

FOLDER = Path(__file__).with_name("d790477")


@pytest.fixture(scope="module")
def expected():
    return torch.load(FOLDER / "expected.pt")


@pytest.mark.parametrize("name", write.RUNS)
def test_a_checkpoint_holds_the_same_masters_and_moments(name, expected):
    torch.testing.assert_close(write.checkpoint_values(FOLDER / name), expected[f"checkpoint {name}"], rtol=0, atol=0)


@pytest.mark.parametrize("name", write.RUNS)
def test_a_run_goes_on_from_its_checkpoint_dataset_and_metrics_as_it_did_then(name, tmp_path):
    ranks, flags = write.RUNS[name]
    metrics = Path(shutil.copy(FOLDER / f"{name}.jsonl", tmp_path))
    before = read_metrics(metrics)
    assert [step["iteration"] for step in before.steps] == [1, 2, 3, 4, 5, 6] and not before.damaged_lines
    words = ["pretrain", *f"{write.MODEL} {flags}".split(), "--load", str(FOLDER / name)]
    words += ["--data-path", str(FOLDER / "data_text_document"), "--data-cache-path", str(tmp_path)]
    words += ["--metrics-file", str(metrics)]
    assert set([main(words)] if ranks == 1 else workers.run(ranks, main, words, join=False)) == {0}
    after = read_metrics(metrics)
    assert after.restarts == [4]
    for key, tolerance in ("lm_loss", 2e-3), ("grad_norm", 5e-2), ("learning_rate", 1e-9), ("consumed_samples", 0):
        assert [step[key] for step in after.steps] == pytest.approx([step[key] for step in before.steps], rel=tolerance)


def test_a_dataset_holds_its_documents_and_is_written_again_byte_for_byte(tmp_path):
    import_core()
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(str(FOLDER / "data_text_document"))
    texts = [json.loads(line)["text"] for line in (FOLDER / "text.jsonl").read_text().splitlines()]
    assert [" ".join(map(str, dataset[index][:-1])) for index in range(len(dataset))] == texts
    flags = ["--append-eod", "--tokenizer-type", "NullTokenizer", "--vocab-size", "40"]
    assert (
        main(["preprocess", "--input", str(FOLDER / "text.jsonl"), "--output-prefix", f"{tmp_path}/data", *flags]) == 0
    )
    for name in "data_text_document.bin", "data_text_document.idx":
        assert (tmp_path / name).read_bytes() == (FOLDER / name).read_bytes()


@pytest.mark.parametrize("name", write.LIBRARY)
def test_the_librarys_state_dicts_load_whole_and_train_on(name, expected):
    model, optimizer = write.library_model(name)
    saved = torch.load(FOLDER / f"state-{name}.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(model.state_dict(), saved["model"], rtol=0, atol=0)
    for index, state in saved["optimizer"]["state"].items():
        held = optimizer.state_dict()["state"][index]
        for key, value in state.items():
            assert torch.equal(held[key].float(), value.float()) if torch.is_tensor(value) else held[key] == value
    losses = [write.library_step(model, optimizer, step) for step in range(3, 6)]
    assert losses == pytest.approx(expected[f"library {name}"][1], rel=5e-3)


def _resume_shards():
    saved = torch.load(FOLDER / f"state-O4-rank-{torch.distributed.get_rank()}.pt")
    for order in ("model", "optimizer"), ("optimizer", "model"):
        parts = dict(zip(("model", "optimizer"), write.library_model("O4", shard_optimizer=True), strict=True))
        for name in order:
            parts[name].load_state_dict(saved[name])
        assert write.library_step(*parts.values(), 3) == pytest.approx(saved["next losses"][0], rel=1e-5)
        losses = [write.library_step(*parts.values(), step) for step in (4, 5)]
        assert losses == pytest.approx(saved["next losses"][1:], rel=5e-3)


def test_a_sharded_optimizers_state_loads_in_either_order():
    workers.run(2, _resume_shards)


def test_a_model_without_fp8_weights_can_still_be_cast_for_inference():
    model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 8))
    model, optimizer = fp8.initialize(model, torch.optim.AdamW(model.parameters()), "O0")
    write.library_step(model, optimizer, 0)
    before = model(write.library_input(0))
    torch.testing.assert_close(model.double()(write.library_input(0).double()).float(), before)


@pytest.mark.parametrize("name", write.LIBRARY)
def test_a_pickled_model_gives_the_same_output_and_has_gradients(name, expected):
    model = torch.load(FOLDER / f"model-{name}.pt", weights_only=False)
    with torch.no_grad():
        torch.testing.assert_close(model(write.library_input(0)), expected[f"library {name}"][0], rtol=1e-4, atol=1e-4)
    model(write.library_input(1)).square().sum().backward()
    assert all(parameter.grad.abs().max() > 0 for parameter in model.parameters())
    fp8.revert(model)
    assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
