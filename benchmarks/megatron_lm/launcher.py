"""Runs the same flags under Megatron-LM's `pretrain` or under ours, on ranks that are forked from this process.

`megatron.training` is in the megatron-core wheel from release 0.17 on, and its interface here is 0.21's.
"""

from __future__ import annotations

import functools
import importlib
import json
import multiprocessing
import os
import shlex
import socket
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from benchmarks.megatron_lm import without_cuda
from megatron.fp8lm.cli import main
from megatron.fp8lm.mcore_compat import core_release, import_core

# Megatron's fused kernels need a GPU. We accept these flags, so both trainers run one script.
ON_CPU = """
    --distributed-backend gloo --transformer-impl local --no-masked-softmax-fusion
    --no-bias-gelu-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion --no-rope-fusion --no-persist-layer-norm
    --no-gradient-accumulation-fusion --hidden-dropout 0 --attention-dropout 0 --num-workers 0 --log-interval 1
"""
_MEGATRON_ONLY = "--use-cpu-initialization --no-one-logger --rerun-mode disabled"
_KERNEL_SETUP = ("set_jit_fusion_options", "_compile_dependencies", "warmup_training_kernels")
_TIMEOUT_S = 600

Losses = dict[int, float]  # by iteration
Steps = dict[int, dict[str, Any]]  # by iteration: at least its lm_loss and grad_norm


def has_megatron_lm() -> bool:
    return str(core_release()).startswith("0.21")


def megatron_lm(flags: str, ranks: int = 1) -> Losses:
    return {iteration: step["lm_loss"] for iteration, step in megatron_lm_steps(flags, ranks).items()}


def fp8lm(flags: str, ranks: int = 1) -> Losses:
    return {iteration: step["lm_loss"] for iteration, step in fp8lm_steps(flags, ranks).items()}


def megatron_lm_steps(flags: str, ranks: int = 1) -> Steps:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module("megatron.training.training")  # here, so that no rank has to
    return _launch(_run_megatron_lm, f"{ON_CPU} {_MEGATRON_ONLY} {flags}", ranks)


def fp8lm_steps(flags: str, ranks: int = 1) -> Steps:
    import_core()
    for module in ("training.loop", "planning.micro_batch"):
        importlib.import_module(f"megatron.fp8lm.{module}")
    return _launch(_run_ours, f"pretrain {ON_CPU} {flags}", ranks)


def export(flags: str) -> None:
    """`fp8lm export-hf` for Megatron-LM."""
    _launch(lambda words, _: sys.exit(main(words)), f"export-hf --format megatron-lm {flags}", 1)


def _launch(program: Callable[[list[str], Path], None], flags: str, ranks: int) -> Steps:
    with socket.socket() as reservation, tempfile.TemporaryDirectory() as folder:
        # Rank 0 can still listen on this port, and the kernel gives it to nobody else.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        log, metrics = Path(folder, "log"), Path(folder, "metrics.jsonl")
        start = functools.partial(_rank, functools.partial(program, shlex.split(flags), metrics), log, port, ranks)
        processes = [multiprocessing.get_context("fork").Process(target=start, args=(rank,)) for rank in range(ranks)]
        for process in processes:
            process.start()
        while not any(p.exitcode for p in processes) and (alive := [p.sentinel for p in processes if p.is_alive()]):
            if not wait(alive, _TIMEOUT_S):
                break
        for process in processes:
            process.kill()
            process.join()
        if any(process.exitcode for process in processes):
            raise RuntimeError(f"a rank failed under {' '.join(flags.split())}:\n{log.read_text()[-6000:]}")
        records = map(json.loads, metrics.read_text().splitlines() if metrics.exists() else ())
        return {record["iteration"]: record for record in records if "lm_loss" in record}


def _rank(program: Callable[[], None], log: Path, port: int, ranks: int, rank: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1")
    os.environ.update(MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="1")
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # or gloo's threads preempt the ranks constantly
    torch.set_num_threads(1)
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    program()


def _run_ours(words: list[str], metrics: Path) -> None:
    sys.exit(main([*words, "--metrics-file", str(metrics)]))


def _run_megatron_lm(words: list[str], metrics: Path) -> None:
    """What Megatron-LM's pretrain_gpt.py, which is in no wheel, does for a GPT."""
    from megatron.core.enums import ModelType
    from megatron.training import argument_utils, arguments, global_vars, initialize, training
    from megatron.training.datasets.providers import build_gpt_datasets

    without_cuda.install()
    for module in (initialize, training):
        vars(module).update({name: lambda *args, **kwargs: None for name in _KERNEL_SETUP if hasattr(module, name)})
    training.train_step = functools.partial(_recorded_step, training.train_step, metrics)
    sys.argv = ["pretrain_gpt.py", *words]
    args = arguments.parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(
        args, argument_utils.gpt_config_from_args(args), data_cfg=argument_utils.gpt_data_config_from_args(args)
    )
    global_vars.set_run_config(config)
    datasets = functools.wraps(build_gpt_datasets)(functools.partial(build_gpt_datasets, built_on_rank=_everywhere))
    vars(datasets).update(is_distributed=True)
    training.pretrain(config, datasets, ModelType.encoder_or_decoder, _forward_step)


def _everywhere(**where: object) -> bool:
    """Every rank reads its own batches, which spares the broadcast among tensor-parallel ranks."""
    return True


def _forward_step(batches: Iterator[dict[str, torch.Tensor]], model: Any, *args: object, **kwargs: object) -> Any:
    batch = next(batches)
    mask = batch["loss_mask"].flatten().float()

    def summed_loss(losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
        total, tokens = losses.flatten().float() @ mask, mask.sum()
        return total, tokens.int(), {"lm loss": torch.stack([total.detach(), tokens])}

    return model(
        batch["tokens"], batch["position_ids"], batch.get("attention_mask"), labels=batch["labels"]
    ), summed_loss


def _recorded_step(step: Callable[..., Any], metrics: Path, *args: object, **kwargs: object) -> Any:
    """Megatron's log rounds a loss to seven digits, so the last rank writes it out as our --metrics-file would."""
    from megatron.training.global_vars import get_train_state

    result = step(*args, **kwargs)
    if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
        with metrics.open("a") as file:
            record = {"iteration": get_train_state().iteration + 1, "lm_loss": float(result[0]["lm loss"])}
            print(json.dumps({**record, "grad_norm": result[5] and float(result[5])}), file=file)
    return result
