import os
import pickle
import time

import pytest
import torch
import torch.distributed as dist

from fp8.parameter.restore import stored_parts
from megatron.fp8lm.cli import main
from tests import workers
from tests.training_runs import PP, SP, TINY, TP, ZERO, batches_for, trainer_for


def _state(trainer):
    trainer.optimizer.finish_weights()
    parts = [part for slot in trainer.optimizer.slots for part in (slot.weight, *stored_parts(slot).values())]
    tensors = [tensor for part in parts for tensor in part.tensors()] + list(trainer.optimizer.scaling_state().values())
    data = [tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes() for tensor in tensors if tensor.numel()]
    return data, trainer.optimizer.steps.tolist(), trainer.learning_rate


def _poison_one_rank(flags):
    with trainer_for(flags) as trainer:
        batches = batches_for(trainer)
        trainer.train_step(batches)
        before = _state(trainer)
        victim = next(entry for entry in trainer.entries if entry.name.endswith("fc1.weight")).slot.parameter
        for value in (torch.nan, torch.inf):

            def poison(grad, value=value):
                if dist.get_rank() == 3 and grad is not None:  # at O0, later micro-batches bypass autograd
                    grad[5, 7] = value

            with victim.register_hook(poison):
                assert trainer.train_step(batches).skipped
            assert _state(trainer) == before
        assert not trainer.train_step(batches).skipped
        assert _state(trainer) != before


@pytest.mark.parametrize(
    "flags",
    [
        f"{PP} --opt-level O0",
        f"{SP} {ZERO} --opt-level O4",
        f"{PP} {ZERO} --opt-level O3 --fp8-recipe delayed --fp8-grad-reduce autoscale",
    ],
)
def test_a_non_finite_gradient_on_one_rank_is_skipped_by_all(flags):
    workers.run(4, _poison_one_rank, f"--bf16 {flags}")


def _clip_a_norm_of_200():
    with trainer_for(f"{TP} {ZERO} --bf16 --opt-level O3 --clip-grad 1") as trainer:
        natural = trainer.train_step(batches_for(trainer)).grad_norm
    with trainer_for(f"{TP} {ZERO} --bf16 --opt-level O3 --clip-grad 1") as trainer:
        trainer.model.core.grad_scale_func = lambda loss: loss * (200 / natural)
        logged = trainer.train_step(batches_for(trainer)).grad_norm
        # After one step m is a tenth of the gradient that Adam consumed.
        moments = [entry.slot.exp_avg.dequantize() for entry in trainer.entries if entry.primary]
        return logged, sum(float((10 * m).square().sum()) for m in moments)


def test_the_whole_norm_is_logged_and_adam_consumes_the_clipped_one():
    logged, squares = zip(*workers.run(4, _clip_a_norm_of_200), strict=True)
    assert logged == pytest.approx([200] * 4, rel=0.02)
    assert sum(squares) ** 0.5 == pytest.approx(1, rel=0.02)


def _start_with_different_flags(log):
    rank = os.environ["RANK"]
    with open(f"{log}{rank}", "w") as file:
        os.dup2(file.fileno(), 2)
        return main(["pretrain", *TINY.split(), "--bf16", "--opt-level", "O3" if rank == "1" else "O2"])


def test_ranks_with_different_flags_are_told_which(tmp_path):
    assert workers.run(2, _start_with_different_flags, str(tmp_path / "log"), join=False) == [2, 2]
    assert "ranks 0 and 1 were started with different flags: opt_level is O2 and O3" in (tmp_path / "log0").read_text()


def _lose_rank_1(flags, hang):
    from megatron.fp8lm.training.trainer import Trainer

    step = Trainer.train_step

    def faulty(trainer, batches):
        if trainer.iteration == 2 and dist.get_rank() == 1:
            time.sleep(120 * hang)
            os._exit(9)
        return step(trainer, batches)

    Trainer.train_step = faulty
    main(["pretrain", *TINY.split(), *flags.split(), "--distributed-timeout-minutes", "0.2" if hang else "2"])


@pytest.mark.parametrize(("flags", "hang"), [("", False), (PP, False), (TP, True)])
def test_a_dead_or_silent_rank_ends_the_job_with_a_clear_error(tmp_path, flags, hang):
    survivor, victim = workers.start(2, _lose_rank_1, flags, hang, folder=tmp_path, join=False)
    try:
        survivor.join(100)
        assert survivor.exitcode == 1
    finally:
        survivor.kill()
        victim.kill()
    assert "SystemExit: fp8lm: error: rank 0 lost contact" in pickle.loads((tmp_path / "0").read_bytes())[1]
