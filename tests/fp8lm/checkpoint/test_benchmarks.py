"""The kill and fault benchmarks in small, and the size benchmark's promise."""

import multiprocessing

from benchmarks.footprint import checkpoint_size
from benchmarks.resilience import fault_injection, kill_and_resume
from tests import workers


def test_three_sigkills_change_neither_losses_nor_weights(tmp_path):
    result = kill_and_resume.measure(tmp_path, 2, 3, "--opt-level O4 --use-distributed-optimizer --async-save")
    assert kill_and_resume.passed(result), result


def test_a_run_that_diverges_and_loses_its_terminal_ends_as_an_undisturbed_one(tmp_path, monkeypatch):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(workers.PRELOAD)
    monkeypatch.setattr(fault_injection, "LOG_FAULTS", ("closed pipe", "log on a full disk"))
    run = fault_injection.Bench(context, tmp_path).run(1, ["runaway loss", "SIGHUP"])
    assert (run["violation"], len(run["launches"])) == (None, 2), run


def test_an_o3_checkpoint_is_at_most_half_the_size_of_an_o0_one(tmp_path):
    model = "--num-layers 1 --hidden-size 256 --vocab-size 512"
    o0, o3 = (
        workers.run(1, checkpoint_size.measure, tmp_path / o, f"{model} --opt-level {o}")[0] for o in ("O0", "O3")
    )
    assert 0 < o3["bytes"] <= o0["bytes"] / 2
