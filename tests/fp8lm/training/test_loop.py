import json
import math
import re

import pytest
import torch

from fp8.recipe import ONE_BYTE_MICRO_BATCHES
from megatron.fp8lm.cli import main
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.mcore_compat import check_release
from tests import workers
from tests.training_runs import INTERLEAVED, PP, SP, TINY, ZERO, batches_for, trainer_for


def _pretrain(flags):
    return main(["pretrain", *f"{TINY} --distributed-backend gloo --num-layers 2 --log-interval 1 {flags}".split()])


@pytest.fixture
def pretrain(tmp_path):
    def run(flags, ranks=1):
        metrics = tmp_path / "metrics.jsonl"
        metrics.unlink(missing_ok=True)
        flags = f"{flags} --metrics-file {metrics} --data-cache-path {tmp_path}"
        assert set([_pretrain(flags)] if ranks == 1 else workers.run(ranks, _pretrain, flags, join=False)) == {0}
        records = [json.loads(line) for line in metrics.read_text().splitlines()]
        return [r for r in records if "lm_loss" in r], [r for r in records if "valid_loss" in r]

    return run


def test_a_run_announces_its_formats_logs_and_validates(pretrain, capsys, tmp_path):
    flags = f"--bf16 --opt-level O2 --train-iters 4 --eval-iters 1 --eval-interval 2 --tensorboard-dir {tmp_path}/tb"
    steps, validations = pretrain(flags)
    assert [step["iteration"] for step in steps] == [1, 2, 3, 4]
    assert steps[0]["lm_loss"] == pytest.approx(math.log(300), rel=0.03)
    assert all(step["peak_memory_bytes"] > 0 and step["wire_bytes"] == 0 for step in steps)
    assert [validation["iteration"] for validation in validations] == [2, 4]
    assert list((tmp_path / "tb").iterdir())
    out = capsys.readouterr().out
    assert re.search(r"layer GEMMs +e4m3, blockwise; emulated", out)
    assert "weight e4m3/128x128, gradient e4m3/1x128, master fp16/1x128, m e4m3/1x128, v fp16/1x128" in out
    assert re.search(r"kernels +\S", out)
    assert "iteration        4/       4 | consumed samples:           32 |" in out


def test_validation_and_logging_agree_across_layouts(pretrain):
    flags = "--train-iters 2 --eval-iters 2"
    (alone, [valid]), (steps, [parallel]) = pretrain(flags), pretrain(f"{flags} {SP} {PP}", ranks=4)
    assert parallel["valid_loss"] == pytest.approx(valid["valid_loss"], rel=1e-4)
    assert [step["lm_loss"] for step in steps] == pytest.approx([step["lm_loss"] for step in alone], rel=1e-4)
    # Eight samples of 16 x 64 FP32 values cross between the stages each way; each copy of the embedding sends its own.
    assert steps[0]["wire_bytes_by_link"]["pipeline"] == 4 * (2 * 8 * 16 * 64 + 2 * 512 * 64)


def test_the_rate_warms_up_and_decays(pretrain):
    steps, _ = pretrain("--train-iters 6 --lr 1e-3 --min-lr 1e-4 --lr-warmup-iters 2 --lr-decay-style cosine")
    assert [step["learning_rate"] for step in steps][:4] == pytest.approx([5e-4, 1e-3, 8.682e-4, 5.5e-4], rel=1e-3)


def test_the_batch_ramps_up(capsys):
    flags = TINY.replace("--train-iters 100", "--train-samples 36 --rampup-batch-size 4 2 16 --log-interval 1")
    assert main(["pretrain", *flags.split(), "--distributed-backend", "gloo"]) == 0
    assert re.findall(r"global batch size: +(\d+)", capsys.readouterr().out) == ["4", "4", "6", "6", "8", "8"]


def test_fp16_skips_steps_until_its_loss_scale_fits(pretrain, capsys):
    steps, _ = pretrain("--fp16 --train-iters 12 --initial-loss-scale 16777216 --hysteresis 1")
    reference, _ = pretrain("--train-iters 12")
    taken = [index for index, step in enumerate(steps) if step["grad_norm"] is not None]
    assert 0 < taken[0] < 11
    assert steps[taken[0]]["grad_norm"] == pytest.approx(reference[0]["grad_norm"], rel=0.5)
    assert "number of skipped iterations:   1" in capsys.readouterr().out


def test_long_sums_move_to_bf16_and_say_so():
    for count, fmt in ((ONE_BYTE_MICRO_BATCHES, "e4m3"), (ONE_BYTE_MICRO_BATCHES + 1, "bf16")):
        with trainer_for(f"--opt-level O2 --micro-batch-size 1 --global-batch-size {count}") as trainer:
            assert trainer.model.chunks[0].decoder.layers[0].mlp.linear_fc1.weight.fp8_slot.grad.wire.format.name == fmt
            assert any("accumulate in BF16" in notice for notice in trainer.notices) == (fmt == "bf16")


def test_the_decoupled_rate_moves_the_embedding_alone():
    with trainer_for("--lr-decay-style constant --lr 1e-3 --decoupled-lr 1e-2 --weight-decay 0") as trainer:
        before = [entry.slot.weight.dequantize() for entry in trainer.entries]
        trainer.train_step(batches_for(trainer))
        for entry, old in zip(trainer.entries, before, strict=True):
            moved = (entry.slot.weight.dequantize() - old).abs().max()
            assert moved == pytest.approx(1e-2 if "word" in entry.name else 1e-3, rel=0.01), entry.name


def _dropout_masks():
    with trainer_for(f"{SP} --hidden-dropout 0.5") as trainer:
        torch.manual_seed(0)
        own = [trainer.model.context.hidden_dropout(torch.ones(64), True).tolist() for _ in range(2)]
        return own, torch.rand(4).tolist()


def test_sequence_parallel_ranks_drop_different_elements_and_stay_in_step():
    (first, after_first), (second, after_second) = workers.run(2, _dropout_masks)
    assert len({tuple(mask) for mask in first + second}) == 4
    assert after_first == after_second


def test_the_profiler_writes_a_trace(pretrain, tmp_path):
    pretrain(f"--train-iters 3 --profile --profile-step-start 1 --profile-step-end 2 --tensorboard-dir {tmp_path}")
    names = [
        event.get("name", "") for event in json.loads((tmp_path / "rank0.pt.trace.json").read_text())["traceEvents"]
    ]
    assert sum(name.startswith("Optimizer.step") for name in names) == 1


@pytest.mark.parametrize("version", ["0.15.3", "0.16.0", "0.22.0rc0", "1.0"])
def test_an_unsupported_megatron_core_is_told_the_range(version):
    with pytest.raises(UserError, match=r"from 0\.16\.1 to 0\.21"):
        check_release(version)


@pytest.mark.parametrize("batch", [4, 16])
def test_a_run_counted_in_samples_ends_on_time_after_its_batch_changes(batch, tmp_path, capsys):
    flags = TINY.replace(
        "--train-iters 100", f"--train-samples 64 --save {tmp_path} --load {tmp_path} --log-interval 1"
    )
    command = ["pretrain", *flags.split(), "--distributed-backend", "gloo", "--num-layers", "1"]
    assert main([*command, "--exit-interval", "4"]) == main([*command, "--global-batch-size", str(batch)]) == 0
    last = re.findall(r"iteration +(\d+)/ +(\d+) \| consumed samples: +(\d+)", capsys.readouterr().out)[-1]
    assert tuple(map(int, last)) == (4 + 32 // batch, 4 + 32 // batch, 64)
    assert main(command) == 0
    assert "nothing is left to train" in capsys.readouterr().out


def test_a_diverged_run_ends_with_an_error_and_keeps_its_way_back(tmp_path):
    flags = f"--lr 1e30 --train-iters 200 --save {tmp_path} --save-interval 1 --keep-last-checkpoints 3"
    with pytest.raises(SystemExit, match="the run has diverged"):
        _pretrain(f"{flags} --num-layers 1 --global-batch-size 2")
    assert (tmp_path / "iter_0000001").exists()


def test_a_planned_stop_still_validates(pretrain, monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")  # left over from Megatron, and no concern of our layers
    _, validations = pretrain("--exit-interval 2 --eval-interval 2 --eval-iters 1")
    assert [validation["iteration"] for validation in validations] == [2]


def test_resuming_during_a_ramp_up_on_an_interleaved_pipeline_is_exact(tmp_path):
    def losses(name, *launches):
        flags = f"{INTERLEAVED} {ZERO} --bf16 --opt-level O4 --num-layers 4 --hidden-dropout 0.1 --micro-batch-size 1"
        flags += " --step-batch-size-schedule 0:4 128:8 --train-iters 4 --eval-iters 1 --eval-interval 1"
        flags += f" --save {tmp_path / name} --load {tmp_path / name} --metrics-file {tmp_path / name}.jsonl"
        for extra in launches:
            workers.run(4, _pretrain_without_batch, f"{flags} {extra}", join=False)
        records = map(json.loads, (tmp_path / f"{name}.jsonl").read_text().splitlines())
        return [(r["iteration"], r.get("consumed_samples"), r.get("lm_loss"), r.get("valid_loss")) for r in records]

    whole = losses("whole", "")
    assert [samples for _, samples, loss, _ in whole if loss] == [4, 8, 16, 24]
    assert losses("resumed", "--exit-interval 1", "") == whole


def _pretrain_without_batch(flags):
    assert main(["pretrain", *f"{TINY.replace('--global-batch-size 8', '')} --log-interval 1 {flags}".split()]) == 0


def test_a_dry_run_checks_the_checkpoint_it_would_load(tmp_path, capsys):
    assert _pretrain(f"--train-iters 1 --save {tmp_path}") == 0
    assert _pretrain(f"--dry-run --load {tmp_path} --hidden-size 32") == 2
    assert "hidden_size was 64 and is 32" in capsys.readouterr().err
