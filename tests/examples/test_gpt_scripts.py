import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from megatron.fp8lm.config import parse
from megatron.fp8lm.config.presets import PRESETS

EXAMPLES = Path(__file__).parents[2] / "examples" / "gpt"
SHRINK = shlex.split("""--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --micro-batch-size 1
    --global-batch-size 2 --tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --train-iters 4
    --log-interval 1 --eval-iters 0 --num-workers 0 --expert-model-parallel-size 1""")


def environment(**variables):
    return os.environ | {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1", "GPUS_PER_NODE": "1"} | variables


def stand_in(tmp_path, source):
    """A program to run in Python's place."""
    path = tmp_path / "python"
    path.write_text(f"#!{sys.executable}\nimport json, os, sys, time\n{source}\n")
    path.chmod(0o755)
    return str(path)


def run(script, *words, cwd, **variables):
    command = [EXAMPLES / script, *words]
    return subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=300)


def python_arguments(tmp_path, script, *words, **variables):
    python = stand_in(tmp_path, "print(json.dumps(sys.argv[1:]))")
    return json.loads(run(script, *words, cwd=tmp_path, PYTHON=python, **variables).stdout)


@pytest.mark.parametrize("name", PRESETS)
def test_each_script_is_valid_at_full_size_and_shrunk(name, tmp_path):
    arguments = python_arguments(tmp_path, f"{name}.sh", "O3", "--dry-run", "--gpus", "128")
    assert arguments[:3] == ["-m", "megatron.fp8lm", "pretrain"]
    full = parse(arguments[3:])
    assert (full.model.num_layers, full.precision.opt_level) == (PRESETS[name]["num_layers"], "O3")
    assert full.checkpoint.save == full.checkpoint.load == f"runs/{name}-O3/checkpoints"
    assert parse([*arguments[3:], *SHRINK, "--gpus", "2"]).model.num_layers == 2


def test_words_reach_torchrun_and_the_trainer_unsplit(tmp_path):
    nodes = {"NNODES": "4", "NODE_RANK": "3", "MASTER_ADDR": "127.0.0.1", "RUN_DIR": "my $run"}
    arguments = python_arguments(tmp_path, "gpt-7b.sh", "O2", "--data-path", "a b; *", **nodes)
    assert "--nnodes 4 --node-rank 3 --master-addr 127.0.0.1" in " ".join(arguments)
    config = parse([*arguments[arguments.index("pretrain") + 1 :], "--tokenizer-type", "NullTokenizer"])
    assert (config.data.data_path, config.checkpoint.stop_file) == (("a b; *",), "my $run/stop")


@pytest.mark.parametrize(
    ("words", "variables", "expected"),
    [
        ([], {}, "LEVEL is O0"),
        (["O1", "--stop-file", "f"], {}, "STOP_FILE"),
        (["O1"], {"NNODES": "2", "MASTER_ADDR": ""}, "MASTER_ADDR"),
        (["O1", "--dry-run", "--gpus", "3"], {}, "3 data-parallel ranks"),
    ],
)
def test_mistakes_exit_2(tmp_path, words, variables, expected):
    result = run("gpt-7b.sh", *words, cwd=tmp_path, **variables)
    assert result.returncode == 2
    assert expected in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_group_becomes_the_stop_file_and_spares_torchrun(tmp_path, number):
    waits = "while not os.path.exists('stop'): time.sleep(0.05)"
    python = stand_in(tmp_path, f"print(os.path.exists('stop'), flush=True)\n{waits}\nsys.exit(7)")
    options = {"env": environment(PYTHON=python, RUN_DIR="."), "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([EXAMPLES / "gpt-7b.sh", "O1"], cwd=tmp_path, text=True, **options) as script:
        assert script.stdout.readline() == "False\n"
        os.killpg(script.pid, number)
        assert script.wait(timeout=60) == 7


def test_a_signal_becomes_the_stop_file_when_the_reader_of_the_output_is_gone(tmp_path):
    python = stand_in(tmp_path, "print(flush=True)\nwhile not os.path.exists('stop'): time.sleep(0.05)\nos._exit(7)")
    options = {"env": environment(PYTHON=python, RUN_DIR="."), "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([EXAMPLES / "gpt-7b.sh", "O1"], cwd=tmp_path, **options) as script:
        script.stdout.readline()
        script.stdout.close()
        script.terminate()
        assert script.wait(timeout=60) == 7


@pytest.mark.parametrize(
    ("words", "milestone"), [([], 5000), (["--save-interval", "7"], 5005), (["--save-interval=9000"], 9000)]
)
def test_milestones_follow_the_save_interval(tmp_path, words, milestone):
    arguments = python_arguments(tmp_path, "gpt-7b.sh", "O3", "--dry-run", *words)
    assert parse(arguments[3:]).checkpoint.save_retain_interval == milestone


@pytest.mark.parametrize(
    ("variables", "module"),
    [
        ({"SLURM_STEP_NUM_TASKS": "8"}, "megatron.fp8lm"),
        ({"OMPI_COMM_WORLD_SIZE": "8"}, "megatron.fp8lm"),
        ({"SLURM_NTASKS": "8"}, "torch.distributed.run"),
        (
            {"SLURM_STEP_NUM_TASKS": "2", "NNODES": "2", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"},
            "torch.distributed.run",
        ),
    ],
)
def test_a_rank_that_srun_or_mpirun_started_starts_no_torchrun(tmp_path, variables, module):
    assert python_arguments(tmp_path, "gpt-7b.sh", "O3", **variables)[:2] == ["-m", module]


WARNING = 'kill -USR1 $PPID; until [ -e "$STOP_FILE" ]; do sleep 0.02; done'  # as the time limit's signal does


@pytest.mark.parametrize(
    ("step", "job", "status", "requeued"),
    [
        ("true", "", 0, False),
        (WARNING, "", 0, True),
        (WARNING, "JobState=COMPLETING", 0, False),
        ("exit 137", "PreemptTime=2026-01-01T00:00:00", 137, True),
        (f"{WARNING}; exit 1", "", 1, False),
        (f"{WARNING}; exit 2", "", 2, False),
        (f'{WARNING}; echo diverged >"$ATTEMPT_DIR/fp8lm-errors.txt"; exit 137', "", 137, False),
        (
            'trap "exit 0" USR1; ln -s no/such "$STOP_FILE"; kill -USR1 $PPID; while :; do sleep 0.02; done',
            "",
            0,
            True,
        ),
    ],
)
def test_a_job_is_requeued_only_if_it_was_warned_and_can_go_on_and_a_full_log_changes_nothing(
    tmp_path, step, job, status, requeued
):
    scontrol = (
        f'[ "$1" != requeue ] || touch requeued; echo " {job} NodeAddr=127.0.0.1 JobState=RUNNING PreemptTime=None"'
    )
    for name, body in {"srun": step, "scontrol": f"{scontrol} || true"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "1", "SLURMD_NODENAME": "node", "SLURM_CPUS_PER_TASK": "8"}
    variables = environment(PATH=f"{tmp_path}:{os.environ['PATH']}", **slurm)
    with open("/dev/full", "w") as log:
        command = ["bash", EXAMPLES / "slurm.sbatch", "gpt-7b.sh", "O3"]
        ended = subprocess.run(command, cwd=tmp_path, env=variables, stdout=log, stderr=log, timeout=60)
    assert (ended.returncode, (tmp_path / "requeued").exists()) == (status, requeued)


@pytest.mark.parametrize("options", [[], ["--container-image=fp8-lm.sqsh", "--container-mounts=*:/data"]])
def test_srun_options_reach_srun_before_the_command(tmp_path, options):
    for name, body in {"srun": 'printf "%s\\n" "$@"', "scontrol": "echo ' NodeAddr=127.0.0.1'"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "1", "SLURMD_NODENAME": "node", "SLURM_CPUS_PER_TASK": "8"}
    variables = environment(PATH=f"{tmp_path}:{os.environ['PATH']}", SRUN_OPTIONS="\n ".join(options), **job)
    command = ["bash", EXAMPLES / "slurm.sbatch", "gpt-7b.sh", "O3"]
    words = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True, timeout=60).splitlines()
    assert words[: words.index("bash")] == ["--kill-on-bad-exit", "--cpus-per-task", "8", *options]


def test_prepared_data_trains_under_a_shrunk_script(tmp_path):
    (tmp_path / "text.txt").write_text(Path(json.decoder.__file__).read_text())
    prepared = run("prepare-data.sh", "my data/web", "text.txt", cwd=tmp_path, VOCAB_SIZE="400", WORKERS="1")
    assert prepared.returncode == 0, prepared.stderr
    data = [*shlex.split(prepared.stdout), "--split", "1"]
    trained = run("llama3-8b.sh", "O4", *SHRINK, *data, cwd=tmp_path, GPUS_PER_NODE="2")
    assert trained.returncode == 0, trained.stderr
    folder = tmp_path / "runs" / "llama3-8b-O4"
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [step["iteration"] for step in steps] == [1, 2, 3, 4]
    assert all(0 < step["lm_loss"] < 7 and step["wire_bytes"] > 0 for step in steps)
    assert (folder / "checkpoints" / "latest_checkpointed_iteration.txt").read_text().strip() == "4"
