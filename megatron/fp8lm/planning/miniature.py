"""A job in miniature, which is quick to trace, and how the real job's layers and schedule relate to it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from megatron.fp8lm.config import BatchSchedule, ParallelConfig, RunConfig
from megatron.fp8lm.config.pipeline import chunk_layers
from megatron.fp8lm.model.spec import outline_layers
from megatron.fp8lm.training.optimizer import bucket_elements

MOST_REPLICAS = 8  # enough for every branch that the reduction takes


@dataclass(frozen=True)
class LayerKind:
    """All that can differ between the layers of one model."""

    fp8: bool
    recomputed_in: int  # the size of its group under full recomputation, or 0
    like: int = 1  # the number of the first layer that has the same modules and parameters

    @property
    def group(self) -> int:
        return max(1, self.recomputed_in)


def micro_batches(config: RunConfig) -> int:
    """On each rank, in the run's largest step."""
    return config.training.batches.largest // (config.training.micro_batch_size * config.parallel.data_parallel_size)


def fewest_replicas(parallel: ParallelConfig) -> int:
    """Those that make up whole context-parallel groups and whole copies of the experts."""
    holders = parallel.expert_ranks
    return math.lcm(parallel.context_parallel_size, holders // math.gcd(holders, parallel.tensor_model_parallel_size))


def traced_replicas(parallel: ParallelConfig) -> int:
    """The replicas of a job's miniature. If the job has several copies of its experts, so has the miniature."""
    unit = fewest_replicas(parallel)
    least = 2 if parallel.expert_tensor_parallel_size is not None else 1
    return min(parallel.replicas, unit * max(least, -(-MOST_REPLICAS // unit)))


def stage_chunks(config: RunConfig) -> list[list[list[LayerKind]]]:
    """The layers of each chunk of each pipeline stage."""
    precision, training = config.precision, config.training
    fp8 = range(precision.num_layers_at_start_in_bf16, config.model.num_layers - precision.num_layers_at_end_in_bf16)
    recomputed, block = training.recompute_num_layers or 0, training.recompute_method == "block"
    outlines = outline_layers(config.model)
    chunks = [
        [
            LayerKind(layer in fp8, int(index < recomputed) if block else recomputed, outlines[layer].like)
            for index, layer in enumerate(chunk)
        ]
        for chunk in chunk_layers(config.model.num_layers, config.parallel)
    ]
    stages = config.parallel.pipeline_model_parallel_size
    return [chunks[stage::stages] for stage in range(stages)]


def most_held(by_chunk: list[float], stage: int, stages: int, count: int) -> float:
    """The most that a stage holds under the 1F1B schedules, if a forward pass through chunk c leaves `by_chunk[c]`."""
    chunks, later = len(by_chunk), stages - stage - 1
    ahead = later if chunks == 1 else 2 * later + (chunks - 1) * stages  # forward passes before the steady state
    held = most = 0.0
    for index in range(min(count * chunks, ahead + 1 + stages * chunks)):  # from there on it repeats
        held += by_chunk[index // stages % chunks]
        most = max(most, held)
        if index >= ahead:
            held -= by_chunk[-1 - (index - ahead) // stages % chunks]
    return most


def miniature(
    config: RunConfig, kind: LayerKind, depth: int, first: bool, last: bool, one_pass: bool
) -> tuple[RunConfig, int]:
    """A job with a stage of `depth` layers of one kind, at one end of a pipeline or both or neither; and that stage.

    Widths, formats, buckets, and tensor, context and expert parallelism are the real job's. Its step has one
    micro-batch, or else three: enough to reach the schedule's steady state, and for one to be neither first nor last.
    """
    parallel, training = config.parallel, config.training
    stages = 3 - first - last
    data = traced_replicas(parallel) // parallel.context_parallel_size
    samples = (1 if one_pass else 3) * training.micro_batch_size * data
    small = replace(
        config,
        model=replace(config.model, num_layers=depth * stages or kind.group, every_layer_like=kind.like),
        parallel=replace(
            parallel,
            world_size=parallel.tensor_model_parallel_size * stages * traced_replicas(parallel),
            pipeline_model_parallel_size=stages,
            data_parallel_size=data,
            virtual_pipeline_model_parallel_size=None,
            decoder_first_pipeline_num_layers=None,
            decoder_last_pipeline_num_layers=None,
            account_for_embedding_in_pipeline_split=False,
            account_for_loss_in_pipeline_split=False,
            layers_per_chunk=None if depth else (0, kind.group) if first else (kind.group, 0),
            ddp_bucket_size=bucket_elements(parallel),
        ),
        precision=replace(
            config.precision,
            num_layers_at_start_in_bf16=0 if kind.fp8 else depth * stages,
            num_layers_at_end_in_bf16=0,
        ),
        training=replace(
            training,
            batches=BatchSchedule.constant(samples),
            train_iters=1,
            train_samples=samples,
            recompute_granularity=(
                "full" if kind.recomputed_in else "selective" if training.recompute_granularity == "selective" else None
            ),
            recompute_method="uniform" if kind.recomputed_in else None,
            recompute_num_layers=kind.recomputed_in or None,
        ),
    )
    return small, 0 if first else 1
