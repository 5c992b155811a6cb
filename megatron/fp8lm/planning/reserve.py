"""The GPU memory that a job's tensors cannot use: the CUDA context, NCCL's buffers, and the allocator's slack."""

from __future__ import annotations

from dataclasses import dataclass

from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.planning.cluster import Cluster

_MIB = 2**20


@dataclass(frozen=True)
class Reserve:
    """Bytes on one rank."""

    context: int
    nccl: int
    stream_pools: int  # the allocator keeps a pool for each link's stream, which the computation cannot use
    gaps: int

    @property
    def total(self) -> int:
        return self.context + self.nccl + self.stream_pools + self.gaps


def nccl_groups(config: RunConfig, cluster: Cluster) -> list[int]:
    """For each communicator on a first stage, the ranks in its node that it sends to directly, as in an all-to-all.

    These are the groups that `topology.connect` starts. Ranks in other nodes share the communicator's buffers.
    """
    parallel, recipe, width = config.parallel, config.precision.recipe, cluster.gpus_per_node
    tensor, stages = parallel.tensor_model_parallel_size, parallel.pipeline_model_parallel_size
    replicas, near = parallel.replicas, cluster.replicas_in_node(parallel)
    groups = [0] if parallel.world_size > 1 else []  # the whole job
    if tensor > 1:
        link = recipe.sequence_link if parallel.sequence_parallel else recipe.tensor_link
        groups.append(0 if link == "native" else min(tensor, width) - 1)
    if replicas > 1:
        groups.append(near - 1)
    if parallel.context_parallel_size > 1 and parallel.data_parallel_size > 1:  # or else it is the replicas' group
        groups.append(cluster.context_ranks_in_node(parallel) - 1)
    if 1 < near < replicas:  # that was the hop within a node, and these are the hop across and all replicas
        groups += [0, near - 1 if recipe.grad_reduce == "autoscale" else 0]
    if stages > 1:
        together = min(stages, max(1, width // (tensor * replicas)))  # stages in one node
        groups.append(min(2, together - 1))
        if stages > 2 and not config.model.untie_embeddings_and_output_weights:
            groups.append(int(together == stages))
        if tensor > 1 and not (replicas > 1 and parallel.use_distributed_optimizer):
            groups.append(0)  # for the gradient norm
    return groups + (_expert_groups(config, cluster) if config.model.num_experts else [])


def _expert_groups(config: RunConfig, cluster: Cluster) -> list[int]:
    parallel = config.parallel
    holders, replicas = parallel.expert_ranks, parallel.expert_replicas
    near = cluster.in_node(replicas, holders)
    groups = [cluster.in_node(holders, 1) - 1] if holders > 1 else []
    if holders != parallel.tensor_model_parallel_size:  # or else the dense parameters' groups serve
        groups += [near - 1] * (replicas > 1) + [0, 0] * (1 < near < replicas)
        groups += [0] * (holders > 1 and not (replicas > 1 and parallel.use_distributed_optimizer))  # for the norm
    return groups


def reserve_for(config: RunConfig, cluster: Cluster, stream_pools: int) -> Reserve:
    assumed, groups = cluster.assumptions, nccl_groups(config, cluster)
    if assumed.usable is not None:
        return Reserve(0, 0, 0, cluster.gpu.memory_bytes - cluster.usable_bytes)
    nccl = len(groups) * assumed.communicator_mib + sum(groups) * assumed.peer_mib
    gaps = round(cluster.gpu.memory_bytes * assumed.gaps)
    return Reserve(round(assumed.context_mib * _MIB), round(nccl * _MIB), stream_pools, gaps)
