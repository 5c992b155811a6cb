"""A resumed run is the uninterrupted one: bit for bit as it was saved, and within a rounding in any other way."""

import pytest
import torch

from megatron.fp8lm.checkpoint import Checkpoint, reader, shards
from tests import workers
from tests.fp8lm.checkpoint.launches import RAGGED, SMALL, assert_same_values, launch, opened, own_state, whole_state
from tests.training_runs import INTERLEAVED, LLAMA, PP, SP, TP, ZERO, batches_for

DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1 --lr-warmup-iters 7"


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, ""),
        (1, "--fp16 --initial-loss-scale 1048576 --loss-scale-window 3 --hysteresis 1"),
        *[(1, f"--bf16 --opt-level {level}") for level in ("O0", "O1", "O2", "O3", "O4")],
        (1, "--bf16 --opt-level O4 --no-master-residual --async-save"),
        (1, "--bf16 --opt-level O4 --fp8-recipe tensorwise"),
        (2, f"--bf16 --opt-level O3 --fp8-recipe delayed --fp8-grad-reduce autoscale {ZERO}"),
        (2, f"--bf16 --opt-level O4 {LLAMA} {SP}"),
        (2, "--bf16 --opt-level O2 --async-save"),
    ],
)
def test_ten_steps_equal_five_and_a_new_process_and_five(tmp_path, ranks, flags):
    flags = f"--num-layers 1 --global-batch-size 4 {DROPOUT} {flags}"
    straight = launch(f"{flags} --save {tmp_path}", 10, ranks, save_at=[5])
    resumed = launch(f"{flags} --load {tmp_path}", 5, ranks)
    assert resumed.said == f"resumed at iteration 5 from {tmp_path}/iter_0000005"
    assert resumed.losses == straight.losses[5:]
    assert (resumed.final.progress, resumed.final.rate) == (straight.final.progress, straight.final.rate)
    assert resumed.final.steps == straight.final.steps
    assert resumed.final.stored == straight.final.stored


def assert_within_one_rounding(loaded, saved, master, moments):
    """The bounds are relative. Values far below a block's largest are subnormal, and get an absolute one."""
    for (name, part), expected in saved.values.items():
        relative = master if part == "master" else moments
        floor = relative * 2.0**-12 * expected.abs().max().item()
        if relative and part == "master" and ".layers." not in name and expected.dim() == 2:
            floor = 2.0**-15 * expected.abs().max().item()  # an embedding's int8 and its residual are evenly spaced
        torch.testing.assert_close(loaded.values[name, part], expected, rtol=relative, atol=floor, msg=f"{name} {part}")


def test_tp2_pp2_loads_at_dp4_and_in_one_process_with_the_same_state(tmp_path):
    saved = launch(f"{RAGGED} --bf16 {TP} {PP} --save {tmp_path}", 2, 4)
    following = launch(f"{RAGGED} --bf16 {TP} {PP} --load {tmp_path}", 1, 4)
    for ranks, flags in ((4, ZERO), (1, "")):
        other = launch(f"{RAGGED} --bf16 {flags} --load {tmp_path}", 1, ranks)
        assert_same_values(other.loaded, saved.final)
        assert (other.loaded.progress, other.loaded.steps) == (saved.final.progress, {2})
        assert other.losses == pytest.approx(following.losses, rel=0.005)


def test_bytes_come_back_exactly_under_other_pipeline_and_data_parallel_sizes(tmp_path):
    flags = f"{RAGGED} --num-layers 4 --bf16 --opt-level O4"
    saved = launch(f"{flags} {ZERO} --save {tmp_path}", 2, 2)
    other = launch(f"{flags} {INTERLEAVED} --load {tmp_path}", 0, 2)
    assert_same_values(other.loaded, saved.final)
    assert "converted" not in other.said


@pytest.mark.parametrize(
    ("first", "second", "master", "moments"),
    [
        ((4, f"--opt-level O4 {TP} {ZERO}"), (1, "--opt-level O4"), 2**-11, 2**-3),
        ((1, "--opt-level O3"), (4, f"--opt-level O3 {TP} {ZERO}"), 2**-11, 2**-4),
        ((1, "--opt-level O0"), (1, "--opt-level O3"), 2**-11, 2**-4),
        ((1, "--opt-level O0"), (2, f"--opt-level O4 --fp8-recipe tensorwise {ZERO}"), 2**-11, 2**-3),
        ((2, f"--opt-level O4 {TP}"), (1, "--opt-level O0"), 0, 0),
    ],
)
def test_another_layout_or_level_is_within_one_rounding(tmp_path, first, second, master, moments):
    flags = f"{LLAMA} {RAGGED} --num-layers 1 --bf16 --lr 3e-4"
    straight = launch(f"{flags} {first[1]} --save {tmp_path}", 3, first[0], save_at=[2])
    saved = launch(f"{flags} {first[1]} --load {tmp_path}", 0, first[0])
    other = launch(f"{flags} {second[1]} --load {tmp_path}", 1, second[0])
    assert_within_one_rounding(other.loaded, saved.loaded, master, moments)
    assert other.losses == pytest.approx(straight.losses[2:], rel=0.005)
    assert "converted" in other.said


def _save_and_load_in_small_pieces(folder):
    shards.CHUNK_BYTES, reader._STRIPE_ELEMENTS = 9000, 1
    flags = f"{LLAMA} {RAGGED} --num-layers 1 --bf16 {TP}"
    with opened(f"{flags} --opt-level O4 --save {folder}") as (trainer, checkpoints, _):
        trainer.train_step(batches_for(trainer))
        checkpoints.save(trainer, "data")
        states = [own_state(trainer)]
    for level in ("O4", "O0"):
        with opened(f"{flags} --opt-level {level} --load {folder}") as (trainer, _, _):
            states.append(own_state(trainer))
    return states


def test_chunks_and_stripes_may_cut_a_tensor_anywhere_and_the_reader_works_alone(tmp_path):
    saved, same, wider = map(whole_state, zip(*workers.run(2, _save_and_load_in_small_pieces, tmp_path), strict=True))
    assert same.stored == saved.stored
    assert_same_values(wider, saved)

    checkpoint = Checkpoint(tmp_path / "iter_0000001")
    for (name, part), values in saved.values.items():
        assert torch.equal(checkpoint.values(name) if part == "master" else checkpoint.moment(name, part), values)
    name = "decoder.layers.0.mlp.linear_fc1.weight"
    box = checkpoint.values(name, range(100, 300), range(7, 150))
    assert torch.equal(box, saved.values[name, "master"][100:300, 7:150])
    assert checkpoint.parameters["output_layer.weight"].shape == (checkpoint.tokenizer().vocab_size, 160) == (300, 160)
    assert checkpoint.config().parallel.tensor_model_parallel_size == 2


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return folder, launch(f"{SMALL} --seed 7 --save {folder}", 3).final


def masters(state):
    return {name: values for (name, part), values in state.values.items() if part == "master"}


def assert_weights_alone(loaded, saved):
    torch.testing.assert_close(masters(loaded), masters(saved), rtol=0, atol=0)
    assert not any(values.any() for (_, part), values in loaded.values.items() if part != "master")
    assert loaded.steps == {0}


def test_finetune_starts_at_step_0_and_the_same_command_then_resumes(trained, tmp_path):
    command = f"{SMALL} --lr 1e-4 --load {trained[0]} --finetune --save {tmp_path}"
    first = launch(command, 1)
    assert_weights_alone(first.loaded, trained[1])
    assert [first.loaded.progress[key] for key in ("iteration", "consumed_samples", "seed")] == [0, 0, 1234]
    again = launch(command)
    assert (again.loaded.stored, again.loaded.progress) == (first.final.stored, first.final.progress)


def test_no_load_optim_and_no_load_rng_keep_the_position(trained):
    run = launch(f"{SMALL} --load {trained[0]} --no-load-optim --no-load-rng --lr 1e-4")
    assert_weights_alone(run.loaded, trained[1])
    assert [run.loaded.progress[key] for key in ("iteration", "consumed_samples", "seed")] == [3, 12, 1234]


def test_no_save_optim_and_no_save_rng_leave_those_out(trained, tmp_path):
    first = launch(f"{SMALL} --load {trained[0]}/iter_0000003 --save {tmp_path} --no-save-optim --no-save-rng")
    assert first.loaded.progress["seed"] == 7
    run = launch(f"{SMALL} --load {tmp_path} --seed 8")
    assert_weights_alone(run.loaded, trained[1])
    assert (run.loaded.progress["iteration"], run.loaded.progress["seed"]) == (3, 8)
    assert "--no-save-optim" in run.said


def test_the_schedule_comes_from_where_the_flags_say_and_other_changes_are_told(trained):
    flags = f"{SMALL} --load {trained[0]} --lr 3e-4"
    assert launch(f"{flags} --use-checkpoint-opt-param-scheduler").loaded.rate == trained[1].rate
    run = launch(f"{flags} --override-opt-param-scheduler --norm-epsilon 1e-6", data="other")
    assert run.loaded.rate == pytest.approx(trained[1].rate / 10)
    assert "continuing at sample 12" in run.said
    assert "norm_epsilon was 1e-05 and is 1e-06" in run.said
