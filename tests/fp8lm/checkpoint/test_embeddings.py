"""Which format the embeddings get from a checkpoint, and a trainer's first step from published weights."""

import json
from pathlib import Path

import pytest
import torch

from megatron.fp8lm.checkpoint import Checkpoint, checkpoints_in
from megatron.fp8lm.checkpoint.embeddings import with_saved_embeddings
from megatron.fp8lm.config import parse
from tests import workers
from tests.fp8lm.checkpoint.launches import opened
from tests.fp8lm.published import imported, run, write_lines
from tests.released.write import MODEL
from tests.training_runs import ZERO, assemble, pieces

RELEASED = Path(__file__).parents[2] / "released" / "d790477"
FORMAT_2 = Path(__file__).with_name("format_2")
WORDS = "embedding.word_embeddings.weight"


def chosen(flags, model=f"{MODEL} --mock-data"):
    config = with_saved_embeddings(parse(f"{model} {flags}".split()))
    return config.precision.recipe.embedding_weight, " ".join(n for n in config.notices if "embeddings stay" in n)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "int8"),
        (f"--load {RELEASED}/O4", "e4m3"),
        (f"--load {RELEASED}/O3 --no-load-optim", "e4m3"),
        (f"--load {RELEASED}/O4 --embedding-weight-format int8", "int8"),
        (f"--load {RELEASED}/O4 --finetune", "int8"),
        (f"--load {RELEASED}/O0 --finetune --save {RELEASED}/O4", "e4m3"),  # a requeued job
        (f"--load {RELEASED}/O0", "int8"),
        (f"--load {FORMAT_2}", "int8"),
        (f"--load {RELEASED}/absent", "int8"),
    ],
)
def test_a_run_keeps_its_e4m3_embeddings_unless_told_otherwise(flags, expected):
    fmt, notice = chosen(f"--opt-level O4 {flags}")
    assert fmt == expected and ("stay e4m3" in notice) == (expected == "e4m3")


def test_an_older_run_goes_on_bit_for_bit_as_with_the_flag_and_can_be_converted(tmp_path):
    ends = []
    for flag in "", "--embedding-weight-format e4m3", "--embedding-weight-format int8":
        folder = tmp_path / str(len(ends))
        run(f"pretrain {MODEL} --mock-data --opt-level O4 --load {RELEASED}/O4 --save {folder} {flag}")
        ends.append(Checkpoint(checkpoints_in(folder)[0]))
    assert [end.layout(WORDS, "weight")[0] for end in ends] == [torch.float8_e4m3fn] * 2 + [torch.int8]
    assert all(torch.equal(ends[0].values(name), ends[1].values(name)) for name in ends[0].parameters)
    assert (ends[2].values(WORDS) - ends[0].values(WORDS)).norm() < 0.05 * ends[0].values(WORDS).norm()


def test_format_2_holds_the_values_that_it_was_written_with():
    """Written by `pretrain` with `MODEL`, `--mock-data --opt-level O4 --exit-interval 3`."""
    saved = Checkpoint(checkpoints_in(FORMAT_2)[0])
    assert saved.run["version"] == 2 and saved.layout(WORDS, "weight")[0] is torch.int8
    expected = torch.load(FORMAT_2 / "masters.pt")
    torch.testing.assert_close({name: saved.values(name) for name in saved.parameters}, expected, rtol=0, atol=0)
    assert "resumed at iteration 3" in run(f"pretrain {MODEL} --mock-data --opt-level O4 --load {FORMAT_2}")


def test_an_output_layer_with_flat_columns_stays_wide_in_tuning_and_in_evaluation(tmp_path):
    model = imported("gpt2", tmp_path, num_hidden_layers=1)
    tuning = f"--opt-level O4 --load {tmp_path}/checkpoint --use-checkpoint-args"
    rest = "--mock-data --micro-batch-size 1 --train-iters 1 --lr 1e-3"
    assert chosen(tuning, rest) == ("int8", "")
    model.transformer.wte.weight.data[:, :2].normal_(-0.3, 1e-3)
    model.save_pretrained(tmp_path / "published")
    run(f"import-hf --model {tmp_path}/published --save {tmp_path}/flat")
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    data = write_lines(tmp_path / "chats.jsonl", [{"messages": chat}] * 8)
    flat = f"--opt-level O4 --load {tmp_path}/flat"
    said = run(f"sft {flat} --train-data-path {data} --train-iters 1 --num-workers 0 --save {tmp_path}/tuned")
    assert "2 of the output layer's columns" in said
    assert Checkpoint(checkpoints_in(tmp_path / "tuned")[0]).config().precision.recipe.embedding_weight == "native"
    assert chosen(f"--opt-level O4 --load {tmp_path}/tuned --use-checkpoint-args", rest)[0] == "native"
    assert chosen(f"{flat} --use-checkpoint-args --embedding-weight-format int8", rest) == ("int8", "")
    run(f"eval {flat} --conversations {data} --no-baseline --output {tmp_path}/results.json")
    assert "embeddings bf16" in json.dumps(json.loads((tmp_path / "results.json").read_text())["precisions"])


def _first_steps(variants):
    found = []
    for flags in variants:
        with opened(flags) as (trainer, _, _):
            before = pieces(trainer)
            for entry in trainer.entries:  # Adam's first step is the learning rate times the gradient's sign
                entry.slot.require_gradient()
                entry.slot.grad.overwrite(torch.ones(entry.slot.parameter.shape))
            trainer.optimizer.step()
            found.append((before, pieces(trainer)))
    return found


def test_the_first_step_from_bf16_weights_has_its_size_at_every_level_and_in_shards(tmp_path):
    imported("gpt2", tmp_path, dtype=torch.bfloat16, hidden_size=256, num_hidden_layers=1)
    shape = "--num-layers 1 --hidden-size 256 --max-position-embeddings 96 --vocab-size 259"
    tokenizer = f"--tokenizer-type SavedTokenizer --tokenizer-model {tmp_path}/checkpoint/iter_0000000/tokenizer"
    flags = f"--load {tmp_path}/checkpoint {shape} {tokenizer} --bf16 --lr 1e-4 --weight-decay 0 --opt-level"
    ends = []
    for by_rank in zip(
        *workers.run(2, _first_steps, [f"{flags} {x}" for x in ("O1", "O3", "O4", f"O4 {ZERO}")]), strict=True
    ):
        before, after = (assemble(each) for each in zip(*by_rank, strict=True))
        moved = [(before[name] - after[name]).flatten() for name in before if ".linear_" in name and "weight" in name]
        assert float(torch.cat(moved).mean()) == pytest.approx(1e-4, rel=0.2)
        ends.append(after)
    torch.testing.assert_close(ends[2], ends[3], rtol=0, atol=0)
