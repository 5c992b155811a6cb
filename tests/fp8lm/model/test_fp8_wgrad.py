"""--no-fp8-wgrad in the trainer: two GEMMs in FP8, and the weight gradient's in the model's dtype."""

from unittest import mock

import pytest
import torch

from fp8.linear import gemms
from megatron.fp8lm.training.summary import summarize
from tests.fp8lm.model.test_plain_layer import errors, results
from tests.training_runs import LLAMA, SP, assert_identical, batches_for, train, trainer_for


@pytest.mark.parametrize("recipe", ["O2", "O4 --fp8-recipe tensorwise", "O1 --optimize-for speed"])
def test_fused_and_plain_agree_and_keep_the_fp8_output_and_input_gradient(recipe):
    flags = f"--opt-level {recipe} {LLAMA if '4' in recipe else ''}"
    in_fp8, fused, plain = (
        results(f"{flags} {more}", torch.float32)[0]
        for more in ("", "--no-fp8-wgrad", "--no-fp8-wgrad --no-layer-fusion")
    )
    assert errors(fused, in_fp8)[:2] == [0, 0] and max(errors(fused, in_fp8)) > 0.01
    assert max(errors(plain, fused)) < (0.08 if "O4" in recipe else 0.01)


def test_a_third_of_the_gemms_leave_fp8_and_the_table_says_so():
    counts = []
    for more in "", "--no-fp8-wgrad":
        with trainer_for(f"--bf16 --opt-level O4 --fp8-output-proj --num-layers 1 {more}") as trainer:
            with mock.patch.object(gemms, "scaled_matmul", wraps=gemms.scaled_matmul) as fp8_gemm:
                trainer.train_step(batches_for(trainer))
            counts.append(fp8_gemm.call_count)
            assert ("weight gradients in bf16" in summarize(trainer)) == bool(more)
    assert 3 * counts[1] == 2 * counts[0] > 0


def test_sequence_parallel_ranks_follow_one_process_and_recomputation_changes_no_bit():
    flags = "--bf16 --opt-level O3 --no-fp8-wgrad --num-layers 2 --global-batch-size 4"
    split, recomputed = train(2, f"{flags} {SP}", f"{flags} {SP} --recompute-granularity full", steps=2)
    assert_identical(split, recomputed)
    assert split.losses == pytest.approx(train(1, flags, steps=2)[0].losses, rel=5e-3)
