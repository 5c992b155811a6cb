"""This rank's place in the job: its device, its process groups and the links over them.

Ranks are in Megatron's order: tensor, context, data, pipeline. Samples are dealt over the data-parallel ranks. The
replicas, which hold the same weights, are the data-parallel times the context-parallel ranks.

Experts are laid over the ranks of each pipeline stage anew, in the order expert-tensor, expert, expert-data.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core.parallel_state import RankGenerator
from megatron.core.process_groups_config import ProcessGroupCollection

from fp8 import _torch_private as private
from fp8.distributed.link import Link, Meter
from megatron.fp8lm.config.schema import ParallelConfig, RunConfig
from megatron.fp8lm.environment import gpu_index
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.mcore_compat import redirected_to
from megatron.fp8lm.model.parameters import Partition
from megatron.fp8lm.parallel.network import gloo_setup_failure, join_world

_LOST = ("Connection closed by peer", "Connection reset by peer", "Timed out waiting", "Broken pipe", "gloo/transport")


@dataclass(frozen=True)
class ExpertGroups:
    tokens: Link  # over the ranks that together hold one copy of a layer's experts
    gradients: Link  # over the ranks that hold the same experts; these two share their meters with the dense links
    weights: Link
    copy: Any  # the group of the ranks that together hold one copy of all layers' experts


@dataclass(frozen=True)
class Topology:
    device: torch.device
    groups: Any  # megatron-core's ProcessGroupCollection
    control: Any  # gloo, over all ranks: small agreements that must not wait for the GPU
    tensor: Link
    pipeline: Link
    gradients: Link  # these two share the group of the replicas, and are metered apart
    weights: Link
    tied: Link | None  # between the first and the last pipeline stage
    context: Link | None = None  # between the ranks that share a sequence
    experts: ExpertGroups | None = None  # in a model that has any

    @property
    def expert_link(self) -> Link | None:
        """None if no token leaves this rank for an expert."""
        return self.experts.tokens if self.experts is not None and self.experts.tokens.size > 1 else None

    @property
    def expert_gradient_factor(self) -> float:
        """An expert's gradient holds other ranks' tokens too. This makes its replicas' mean count as a dense one."""
        return 1.0 if self.experts is None else self.experts.gradients.size / self.replicas

    def replicas_of(self, partition: Partition) -> Link:
        """The ranks that hold the same piece of a parameter."""
        return self.experts.gradients if self.experts is not None and partition.of_experts else self.gradients

    @property
    def rank(self) -> int:
        return dist.get_rank()

    @property
    def tp_rank(self) -> int:
        return self.tensor.rank

    @property
    def tp_size(self) -> int:
        return self.tensor.size

    @property
    def pp_rank(self) -> int:
        return self.pipeline.rank

    @property
    def pp_size(self) -> int:
        return self.pipeline.size

    @property
    def cp_size(self) -> int:
        return 1 if self.context is None else self.context.size

    @property
    def dp_rank(self) -> int:
        """Which samples this rank reads. Its optimizer shard goes by `replica_rank`."""
        return self.replica_rank // self.cp_size

    @property
    def dp_size(self) -> int:
        return self.replicas // self.cp_size

    @property
    def replica_rank(self) -> int:
        return self.gradients.rank

    @property
    def replicas(self) -> int:
        return self.gradients.size

    def sum_over_job(self, values: torch.Tensor) -> None:
        """All-reduce in place. A job of one skips it, and so never starts NCCL, which takes memory and a network."""
        if dist.get_world_size() > 1:
            dist.all_reduce(values)

    def meters(self) -> dict[str, Meter]:
        links = {name: getattr(self, name) for name in ("tensor", "pipeline", "gradients", "weights", "context")}
        links["experts"] = self.expert_link
        return {name: link.meter for name, link in links.items() if link is not None}


def choose_device(parallel: ParallelConfig) -> torch.device:
    """A GPU if there is one, unless gloo was asked for."""
    if parallel.distributed_backend == "gloo" or not torch.cuda.is_available():
        if parallel.distributed_backend == "nccl":
            raise UserError("--distributed-backend nccl needs a GPU, and there is none: leave the flag out")
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if parallel.distributed_backend is None and not hidden and Path("/dev/nvidia0").exists():
            raise UserError(
                f"this node has a GPU that PyTorch {torch.__version__} cannot use: check the driver and the build, "
                "or pass --distributed-backend gloo to train on the CPU"
            )
        return torch.device("cpu")
    index = gpu_index(torch.cuda.device_count())
    if index >= torch.cuda.device_count():
        raise UserError(f"local rank {index} has no GPU: this node shows {torch.cuda.device_count()}")
    return torch.device("cuda", index)


@contextlib.contextmanager
def join(config: RunConfig) -> Iterator[Topology]:
    """Join the job, and arrange its ranks for a run. Inside `joined_world`, one run may follow another."""
    parallel = config.parallel
    timeout = timedelta(minutes=parallel.distributed_timeout_minutes)
    with joined_world(parallel) as control:
        _check_same_flags(config, control)
        with _arranged(parallel, choose_device(parallel), control) as topology:
            replicas: list[Any] = [topology] if topology.experts is None else [topology, topology.experts]
            for links in replicas:
                _split_by_node(links.gradients, links.weights, timeout)
            connect(topology, config)
            yield topology
        for hop in (hop for links in replicas for hop in links.gradients.hops or ()):
            dist.destroy_process_group(hop.group)


@contextlib.contextmanager
def joined_world(parallel: ParallelConfig) -> Iterator[Any]:
    """Join the job that torchrun's environment describes, or form a job of one. Yields a gloo group of all ranks."""
    device = choose_device(parallel)
    timeout = timedelta(minutes=parallel.distributed_timeout_minutes)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend, owned = "nccl" if device.type == "cuda" else "gloo", not dist.is_initialized()
    rank = os.environ.get("RANK", "0")
    try:
        if owned and parallel.world_size == 1:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
        elif owned:
            join_world(backend, timeout)
        control = dist.new_group(backend="gloo", timeout=timeout)
        yield control
        if not owned:
            dist.destroy_process_group(control)
    except BaseException as error:
        if owned and backend == "nccl" and dist.is_initialized():
            private.abort_process_group()  # an orderly end would wait for ranks that may be gone
        if isinstance(error, RuntimeError) and (failure := gloo_setup_failure(error)):
            raise SystemExit(f"fp8lm: error: rank {rank} {failure}. The backend said: {error}") from None
        if isinstance(error, RuntimeError) and any(sign in str(error) for sign in _LOST):
            raise SystemExit(
                f"fp8lm: error: rank {rank} lost contact with another rank, which died or did not answer within "
                f"--distributed-timeout-minutes {parallel.distributed_timeout_minutes:g}. The backend said: {error}"
            ) from None
        if isinstance(error, dist.DistError):
            raise SystemExit(f"fp8lm: error: communication failed on rank {rank}: {error}") from None
        raise
    finally:
        if owned and dist.is_initialized():
            dist.destroy_process_group()


def _split_by_node(gradients: Link, weights: Link, timeout: timedelta) -> None:
    if gradients.size > 1:
        gradients.split_by_node(timeout=timeout)
    if gradients.hops is not None:
        within, across = (Link(hop.group, weights.meter) for hop in gradients.hops)
        weights.hops = within, across


@contextlib.contextmanager
def pretend(parallel: ParallelConfig, rank: int, device: torch.device) -> Iterator[Topology]:
    """One rank of a job of any size, alone, on PyTorch's fake backend: collectives return at once."""
    with mock.patch.dict(dist.Backend.backend_capability, fake=sorted({"cpu", "meta", device.type})):
        dist.init_process_group("fake", store=private.fake_store(), rank=rank, world_size=parallel.world_size)
        try:
            with _arranged(parallel, device, None) as topology:
                yield topology
        finally:
            dist.destroy_process_group()


@contextlib.contextmanager
def _arranged(parallel: ParallelConfig, device: torch.device, control: Any) -> Iterator[Topology]:
    """Ranks in Megatron's order. Only the groups that we use are made: each costs threads or a communicator."""
    tensor, stages = parallel.tensor_model_parallel_size, parallel.pipeline_model_parallel_size
    data, context = parallel.data_parallel_size, parallel.context_parallel_size
    grid = RankGenerator(tp=tensor, ep=1, dp=data, pp=stages, cp=context, order="tp-cp-ep-dp-pp")
    timeout, rank = timedelta(minutes=parallel.distributed_timeout_minutes), dist.get_rank()
    made: dict[object, Any] = {}

    def own_group(division: list[list[int]], purpose: str = "") -> Any:
        key = purpose, *map(tuple, division)
        if key not in made:  # every rank takes part in making every group, except in pretence
            wanted = [ranks for ranks in division if control is not None or rank in ranks]
            groups = [(ranks, dist.new_group(ranks, timeout)) for ranks in wanted]
            made[key] = next((group for ranks, group in groups if rank in ranks), None)
        return made[key]

    groups = ProcessGroupCollection()
    for name, axes in {"tp": "tp", "pp": "pp", "dp": "dp", "cp": "cp", "dp_cp": "dp-cp", "mp": "tp-pp"}.items():
        setattr(groups, name, own_group(grid.get_ranks(axes)))
    groups.embd = own_group([sorted({ranks[0], ranks[-1]}) for ranks in grid.get_ranks("pp")])
    groups.pos_embd = None
    pipeline = Link(groups.pp)
    tied = Link(groups.embd, pipeline.meter) if stages > 1 and groups.embd is not None else None
    gradients, weights, experts = Link(groups.dp_cp), Link(groups.dp_cp), None
    if (shards := parallel.expert_tensor_parallel_size) is not None:
        sizes = {"tp": shards, "ep": parallel.expert_model_parallel_size, "dp": parallel.expert_replicas}
        folded = RankGenerator(**sizes, pp=stages, cp=1, order="tp-cp-ep-dp-pp")
        # On a communicator that gradients also use, tokens would queue behind the buckets that overlap the pass.
        tokens = own_group(folded.get_ranks("tp-ep"), "tokens" if parallel.expert_ranks > 1 else "")
        same = own_group(folded.get_ranks("dp"))
        copy = own_group(folded.get_ranks("tp-ep-pp"))
        experts = ExpertGroups(Link(tokens), Link(same, gradients.meter), Link(same, weights.meter), copy)
    with redirected_to(device):
        yield Topology(
            device,
            groups,
            control,
            tensor=Link(groups.tp),
            pipeline=pipeline,
            gradients=gradients,
            weights=weights,
            tied=tied,
            context=Link(groups.cp) if context > 1 else None,
            experts=experts,
        )
    for group in made.values():
        if group is not None:
            dist.destroy_process_group(group)


def _check_same_flags(config: RunConfig, control: Any) -> None:
    """Ranks that disagree would hang, or worse, exchange messages that mean different things. Paths may differ."""
    values = config.to_dict()
    masks = "eod_mask_loss", "reset_attention_mask", "reset_position_ids", "dataloader_inter_document_masking"
    shared = {"log_interval": config.logging.log_interval, **{name: values["data"][name] for name in masks}}
    measured = "health_interval", "check_for_nan_in_loss_and_grad", "log_params_norm", "log_max_attention_logit"
    shared.update({name: values["logging"][name] for name in (*measured, "timing_log_level", "log_straggler")})
    for part in ("model", "parallel", "precision", "optimizer", "schedule", "training", "checkpoint"):
        shared.update(values[part])
    shared.update(shared.pop("recipe"))  # type: ignore[call-overload]
    shared.update({name: shared[name] is not None for name in ("save", "load", "stop_file")})
    chose = " or, for --optimize-for speed, different memory" * (config.training.optimize_for == "speed")
    check_agreement(shared, control, f"were started with different flags{chose}")


def check_agreement(shared: dict[str, Any], control: Any, complaint: str) -> None:
    """Raise on all ranks unless all hold the same values."""
    first = [shared]
    dist.broadcast_object_list(first, group=control, group_src=0)
    differences: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(differences, {k: v for k, v in shared.items() if first[0].get(k) != v}, control)
    for rank, differing in enumerate(differences):
        if differing:
            detail = "; ".join(f"{name} is {first[0].get(name)} and {value}" for name, value in differing.items())
            raise UserError(f"ranks 0 and {rank} {complaint}: {detail}")


def connect(topology: Topology, config: RunConfig) -> None:
    """Collective: a few bytes over each group that a step uses, and no other, as each costs memory. None is metered.

    NCCL builds a communicator, and the buffers for each peer, at their first use. That would be at the first step's
    peak, when PyTorch's cache may hold all of the GPU, and NCCL cannot make it give any back.

    This also gives the pipeline's group a first operation with all of its ranks, which NCCL needs and a send is not.
    """
    if dist.get_world_size() == 1:  # NCCL is never started
        return
    device, pipeline, gradients = topology.device, topology.pipeline, topology.gradients
    recipe = config.precision.recipe
    reducing = [gradients] if topology.experts is None else [gradients, topology.experts.gradients]
    summing, exchanging = [topology.tensor, pipeline, *reducing], list[Link]()
    for link in reducing:
        exchanging += link.hops or [link]
        if link.hops is not None and recipe.grad_reduce == "autoscale":  # which reduces in one hop
            exchanging.append(link)
    if (experts := topology.experts) is not None:
        exchanging.append(experts.tokens)
        if not (experts.gradients.size > 1 and config.parallel.use_distributed_optimizer):
            summing.append(Link(experts.copy))
    tensor_format = recipe.sequence_link if config.parallel.sequence_parallel else recipe.tensor_link
    if tensor_format != "native" or config.optimizer.optimizer == "muon":
        exchanging.append(topology.tensor)
    if topology.context is not None:
        summing.append(topology.context)
        exchanging.append(topology.context)
    if not (topology.replicas > 1 and config.parallel.use_distributed_optimizer):
        summing.append(Link(topology.groups.mp))  # for the gradient norm
    if topology.tied is not None and not config.model.untie_embeddings_and_output_weights:
        summing.append(topology.tied)
        exchanging.append(topology.tied)

    dist.all_reduce(torch.zeros(1, device=device))
    for link in summing:
        if link.size > 1:
            dist.all_reduce(torch.zeros(1, device=device), group=link.group)
    for link in exchanging:
        if link.size > 1:
            _exchange(link, [1] * link.size, device)
    for link in dict.fromkeys([topology.tensor, *reducing, *exchanging]):
        if link.size > 1:
            own = torch.zeros(1, device=device)
            dist.all_gather([torch.empty_like(own) for _ in range(link.size)], own, link.group)
    if pipeline.size > 1:
        neighbours = {(pipeline.rank + step) % pipeline.size for step in (-1, 1)}
        _exchange(pipeline, [int(rank in neighbours) for rank in range(pipeline.size)], device)


def _exchange(link: Link, sizes: list[int], device: torch.device) -> None:
    sent = torch.zeros(sum(sizes), device=device)
    dist.all_to_all_single(torch.empty_like(sent), sent, sizes, sizes, link.group)
