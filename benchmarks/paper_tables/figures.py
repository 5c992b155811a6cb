"""One job's figures in the paper's units, from a plan or from a real run."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from pathlib import Path

from megatron.fp8lm.config import RunConfig
from megatron.fp8lm.metrics.metrics_reader import read_metrics
from megatron.fp8lm.planning.plan import Plan

GIB = 2**30
STEPS, WARM_UP = 8, 3
Figures = dict[str, float]


def _in_papers_units(config: RunConfig, peak: float, tokens_per_s: float, sent: Mapping[str, float]) -> Figures:
    """`sent` is what all ranks send in a step. The paper gives a GPU's: weights for a step, activations for a pass."""
    model, parallel, training = config.model, config.parallel, config.training
    tokens, layers, hidden = model.seq_length, model.num_layers, model.hidden_size
    vocabulary = config.tokenizer.vocab_size or 0
    flops = 72 * layers * hidden**2 * (1 + tokens / (6 * hidden) + vocabulary / (16 * layers * hidden))
    micro_batches = training.batches.largest / (training.micro_batch_size * parallel.data_parallel_size)
    return {
        "memory": peak / GIB,
        "most": peak / GIB,
        "samples": tokens_per_s / tokens,
        "tflops": flops * tokens_per_s / parallel.world_size / 1e12,
        "weight_traffic": (sent["gradients"] + sent["weights"]) / parallel.world_size / GIB,
        "activation_traffic": sent["tensor"] / parallel.world_size / micro_batches / GIB,
    }


def projected(plan: Plan) -> Figures:
    figures = _in_papers_units(plan.config, plan.memory.peak, plan.tokens_per_s, plan.wire_bytes_by_link)
    least = min(stage.least_peak for stage in plan.stages)
    return figures | {"least": least / GIB, "state": plan.memory.state / GIB}


def measured(config: RunConfig, metrics: Path) -> Figures | None:
    """None unless the run reached its last step. The metrics hold the most loaded GPU's memory, not the least's."""
    # A job that died early leaves no file, or one with no whole line, which the reader would refuse.
    steps = read_metrics(metrics).steps if metrics.is_file() and b"\n" in metrics.read_bytes() else []
    if len(steps) < STEPS:
        return None
    speed = statistics.median(step["tokens_per_s"] for step in steps[WARM_UP:])
    return _in_papers_units(config, steps[-1]["peak_memory_bytes"], speed, steps[-1]["wire_bytes_by_link"])
