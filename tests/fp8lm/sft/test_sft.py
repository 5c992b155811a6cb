import json

import pytest
import torch

from megatron.fp8lm.checkpoint import Checkpoint, checkpoints_in
from tests.fp8lm.published import imported, refusal, run, write_lines
from tests.training_runs import INTERLEAVED, PP, SP, ZERO

RECORDS = [{"instruction": f"{n}" + "?" * (n % 4), "output": "ab"[n % 2] * (1 + n % 7)} for n in range(24)]
FLAGS = (
    "--seq-length 96 --global-batch-size 4 --lr 1e-3 --lr-warmup-iters 0 --log-interval 1 --distributed-backend gloo"
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_lines(folder / "data.jsonl", RECORDS)
    return folder, {name: imported(name, folder / name) for name in ("gpt2", "llama")}


def command(models, name, flags):
    return f"sft --load {models[0]}/{name}/checkpoint {FLAGS} {flags}"


def tune(models, name, flags, metrics, ranks=1):
    """What it printed, its steps' (loss, norm), and its validation losses."""
    data = models[0] / "data.jsonl"
    said = run(
        command(models, name, f"--train-data-path {data} --valid-data-path {data} {flags} --metrics-file {metrics}"),
        ranks,
    )
    records = [json.loads(line) for line in metrics.read_text().splitlines()]
    steps = [(r["lm_loss"], r["grad_norm"]) for r in records if "lm_loss" in r]
    return said, torch.tensor(steps), [r["valid_loss"] for r in records if "valid_loss" in r]


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "packing", ["--global-batch-size 12 --micro-batch-size 3", "--no-packing --global-batch-size 24"]
)
def test_loss_and_gradient_are_transformers_on_each_example_alone(models, name, packing, tmp_path):
    model = models[1][name]
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(models[0] / name / "published")
    model.zero_grad()
    total = count = 0
    for record in RECORDS:
        prompt = tokenizer.encode(f"<|start|>user\n{record['instruction']}<|end|>\n<|start|>assistant\n")
        answer = tokenizer.encode(record["output"] + "<|end|>")
        loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        total, count = total + loss * len(answer), count + len(answer)
    (total / count).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    _, steps, _ = tune(models, name, f"--no-bf16 --epochs 1 --eval-iters 0 {packing}", tmp_path / "m")
    torch.testing.assert_close(steps, torch.tensor([[total.item() / count, norm]]), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("name", "layout", "ranks"),
    [
        ("gpt2", f"{SP} {ZERO} --micro-batch-size 2 --recompute-granularity selective", 4),
        ("gpt2", "--pipeline-model-parallel-size 4 --recompute-granularity full", 4),
        ("llama", f"{INTERLEAVED} {SP}", 4),
        ("gpt2", "--context-parallel-size 2 --cp-comm-type all_gather --micro-batch-size 2", 2),
    ],
)
def test_every_layout_trains_as_one_process_does(models, name, layout, ranks, tmp_path):
    _, *expected = tune(models, name, "--no-bf16 --epochs 1", tmp_path / "one")
    _, *found = tune(models, name, f"--no-bf16 --epochs 1 {layout}", tmp_path / "many", ranks)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


def test_every_level_learns_as_bf16_does(models, tmp_path):
    _, steps, (baseline,) = tune(models, "llama", "--epochs 2", tmp_path / "O0")
    assert baseline < 0.7 * steps[0, 0]
    for level, layout, ranks in (("O1", "", 1), ("O2", "", 1), ("O3", f"{SP} {PP}", 4), ("O4", ZERO, 2)):
        *_, (loss,) = tune(models, "llama", f"--epochs 2 --opt-level {level} {layout}", tmp_path / level, ranks)
        assert 0 < abs(loss / baseline - 1) < 0.05


def test_the_same_command_resumes_bit_for_bit_and_the_model_keeps_its_template(models, tmp_path):
    flags = "--opt-level O4 --chat-template plain --epochs 2"
    _, expected, (loss,) = tune(models, "gpt2", f"{flags} --save {tmp_path}/whole", tmp_path / "a")
    for more in ("--exit-interval 2", "--exit-interval 3", f"--load {tmp_path}/parts"):
        said, found, _ = tune(models, "gpt2", f"{flags} --save {tmp_path}/parts {more}", tmp_path / "b")
    assert "resumed at iteration 3" in said
    assert torch.equal(found, expected)
    checkpoint = Checkpoint(checkpoints_in(tmp_path / "parts")[0])
    assert "###" in checkpoint.tokenizer().settings["chat_template"]
    run(f"eval --load {tmp_path}/parts --conversations {models[0]}/data.jsonl --output {tmp_path}/eval.json")
    (figures,) = json.loads((tmp_path / "eval.json").read_text())["results"]["FP8 (O4)"].values()
    assert figures["loss"] == pytest.approx(loss, rel=2e-3)  # it keeps its logits in FP32


@pytest.mark.parametrize(("batch", "ends"), [(7, [5, 12, 19, 26]), (20, [5, 25]), (4, [5, 9, 13, 17, 21, 25])])
def test_an_epoch_reads_every_row_when_a_resumed_run_changes_its_batch(models, batch, ends, tmp_path):
    flags = f"--no-packing --epochs 1 --eval-iters 0 --save {tmp_path}/run"
    for more in ("--global-batch-size 5 --exit-interval 1", f"--global-batch-size {batch}"):
        tune(models, "gpt2", f"{flags} {more}", tmp_path / "m")
    records = [json.loads(line) for line in (tmp_path / "m").read_text().splitlines()]
    assert [record["consumed_samples"] for record in records if "lm_loss" in record] == ends


def test_records_that_differ_only_in_their_calls_ids_fall_on_one_side(models, tmp_path):
    def record(question, name):
        answer = {"role": "assistant", "tool_calls": [{"id": name, "function": {"name": "f"}}]}
        return {"messages": [{"role": "user", "content": question}, answer]}

    data = write_lines(tmp_path / "data.jsonl", [record(question, name) for question in "ab" for name in "xyz"])
    assert "validation data: 3 examples" in run(command(models, "gpt2", f"--data-path {data} --split 80,20 --dry-run"))


def test_malformed_records_are_named_or_skipped_and_long_ones_counted(models, tmp_path):
    long = [{"instruction": "Q", "output": "a" * 200}, {"instruction": "Q" * 200, "output": "a"}]
    data = write_lines(tmp_path / "data.jsonl", [*RECORDS[:10], *RECORDS[:10], *long, {"instruction": "Q"}])
    data.write_bytes(data.read_bytes() + b'\n{"instruction": "\xff", "output": "a"}\n{"instr')
    base = command(models, "gpt2", f"--data-path {data} --split 80,20 --dry-run")
    assert f"{data}:23: no key 'output'" in refusal(base)
    said = run(f"{base} --skip-bad-records --long-examples drop")
    for expected in (":25: invalid UTF-8", ":26: invalid or cut-off", "skipped: 3", "0 truncated, 2 dropped"):
        assert expected in said
    assert "training data: 16 examples" in said
    assert "validation data: 4 examples" in said  # two records, and their copies
    assert "1 truncated, 1 dropped" in run(f"{base} --skip-bad-records")
    assert f"{data}:21: it takes" in refusal(f"{base} --long-examples refuse")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "--data-path or --train-data-path is required"),
        ("--data-path nowhere.jsonl", "--data-path nowhere.jsonl: no such file"),
        ("--data-path DATA --epochs 1 --train-iters 5", "exclude each other"),
        ("--data-path DATA --mock-data", "does not apply to `fp8lm sft`"),
        ("--data-path DATA --seq-length 128", "--max-position-embeddings 96 (from the checkpoint)"),
        ("--data-path DATA --seq-length 8", "no example is left"),
        ("--data-path DATA --chat-template nowhere", "cannot read the chat template"),
        ("--data-path DATA --transformer-impl transformer_engine", "no packing"),
    ],
)
def test_mistakes_are_named(models, flags, expected):
    assert expected in refusal(command(models, "gpt2", flags.replace("DATA", f"{models[0]}/data.jsonl")))
