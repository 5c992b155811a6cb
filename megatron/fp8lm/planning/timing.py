"""A step's time, from what each pipeline stage has to do."""

from __future__ import annotations

from collections.abc import Sequence

from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.planning.cluster import Cluster
from megatron.fp8lm.planning.cost import Cost, Prices, Work
from megatron.fp8lm.planning.miniature import micro_batches
from megatron.fp8lm.planning.plan import MicroBatch, StepTime

_FORWARD_SHARE = 1 / 3  # of a micro-batch: one GEMM in three


def busy_seconds(cost: Cost, cluster: Cluster) -> float:
    """`Prices.busy` for a cost that belongs to no job, from its summary alone."""
    return max(cost.seconds, cost.launches * cluster.assumptions.launch_us / 1e6)


def _replica_seconds(
    sent: float, messages: float, stride: int, config: RunConfig, cluster: Cluster, *, one_hop: bool
) -> float:
    """Replicas lie `stride` ranks apart. They exchange within their node first, so that data leaves a node once."""
    parallel = config.parallel
    ranks, span = parallel.world_size, parallel.world_size // parallel.pipeline_model_parallel_size
    if not sent:
        return 0.0
    replicas = span // stride
    near, far = cluster.in_node(replicas, stride), sent / cluster.bytes_per_s(span, ranks)
    latency = messages * cluster.latency(replicas, near)
    if replicas <= near or replicas % near:
        return latency + far
    crossing = (replicas - near if one_hop else replicas // near - 1) / (replicas - 1)
    return latency + far * crossing + sent * (1 - crossing) / cluster.bytes_per_s(stride * near, ranks)


def _exchange_seconds(work: Work, micro_batch: float, config: RunConfig, cluster: Cluster) -> float:
    """Gradients hide behind the last backward pass and weights behind the first forward one, but for one bucket.

    The exchange's kernels share the GPU with those passes, so nothing hides them. Its host time is hidden by whatever
    time the host has to spare in a micro-batch.
    """
    parallel, once, prices = config.parallel, work.once, Prices.of(config, cluster)
    autoscale, buckets = config.precision.recipe.grad_reduce == "autoscale", max(1.0, work.buckets)
    groups = (1 - work.of_experts, parallel.tensor_model_parallel_size), (work.of_experts, parallel.expert_ranks)
    gradients, weights = (
        sum(
            _replica_seconds(sent * share, buckets * share, stride, config, cluster, one_hop=one_hop)
            for share, stride in groups
        )
        for sent, one_hop in ((once.gradients, autoscale), (once.weights, False))
    )
    covers = (
        (gradients, (1 - _FORWARD_SHARE) * parallel.overlap_grad_reduce),
        (weights, _FORWARD_SHARE * parallel.overlap_param_gather),
    )
    links = sum(max(seconds - share * micro_batch, seconds / buckets) for seconds, share in covers)
    hops = 2 if 1 < cluster.replicas_in_node(parallel) < parallel.replicas else 1  # a miniature has one
    spare = (micro_batch - prices.host(work.each.demands)) * sum(share for _, share in covers)
    return max(prices.gpu(once.aside) + links, hops * prices.host(once.aside) - spare)


def _pipeline_seconds(cost: Cost, messages: int, config: RunConfig, cluster: Cluster) -> float:
    ranks = config.parallel.world_size  # stages lie furthest apart
    latency = cluster.latency(2, 2 if ranks <= cluster.gpus_per_node else 1)
    return cost.pipeline / cluster.bytes_per_s(ranks, ranks) + messages * latency if cost.pipeline else 0.0


def _micro_batch(work: Work, config: RunConfig, cluster: Cluster) -> MicroBatch:
    prices, messages = Prices.of(config, cluster), 2 * (config.parallel.virtual_pipeline_model_parallel_size or 1)
    gpu, host = prices.by_operator(work.each.demands), prices.host(work.each.demands)
    return MicroBatch(gpu, host, _pipeline_seconds(work.each, messages, config, cluster))


def slowest_micro_batch(stages: Sequence[Work], config: RunConfig, cluster: Cluster) -> MicroBatch:
    return max((_micro_batch(work, config, cluster) for work in stages), key=lambda each: each.total)


def step_time(stages: Sequence[Work], config: RunConfig, cluster: Cluster) -> StepTime:
    prices, each = Prices.of(config, cluster), [_micro_batch(work, config, cluster).total for work in stages]
    slowest = stages[each.index(max(each))]
    ends = prices.busy(slowest.each + Cost(demands=slowest.once.ends)) - prices.busy(slowest.each)
    return StepTime(
        micro_batches=micro_batches(config) * max(each) + ends,
        bubble=(sum(each) - max(each)) / (config.parallel.virtual_pipeline_model_parallel_size or 1),
        exchange=max(_exchange_seconds(*stage, config, cluster) for stage in zip(stages, each, strict=True)),
        update=max(prices.busy(work.once) + _pipeline_seconds(work.once, 2, config, cluster) for work in stages),
    )
