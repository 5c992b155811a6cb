"""One step's rounding errors, gathered from all ranks in one table."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

from fp8.distributed.link import Link
from fp8.fp4.gemms import Fp4Product
from fp8.linear.gemms import NativeProduct
from fp8.optimizer.adamw import AdamW
from fp8.optimizer.data_parallel import DataParallelGroup
from fp8.parameter.state import ParameterState
from megatron.fp8lm.config.schema import ModelConfig
from megatron.fp8lm.health import tally
from megatron.fp8lm.health.meters import GradientMeter, LayerMeter, MessageMeter, weight_tally
from megatron.fp8lm.metrics.reports import LINKS, TENSORS, Figures, Health
from megatron.fp8lm.model.build import Model
from megatron.fp8lm.model.spec import outline_layers
from megatron.fp8lm.parallel.topology import Topology

LINEARS = ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2")


def matrix_names(layers: int, model: ModelConfig | None = None) -> list[str]:
    """Every module of the whole `model`, or else of so many stock layers, that may have a matrix, in forward order."""
    by_layer: list[Sequence[str]] = [LINEARS] * layers
    if model is not None:
        by_layer = [
            [name.removesuffix(".weight") for name, each in layer.parameters.items() if len(each.partition.shape) > 1]
            for layer in outline_layers(model)
        ]
    inner = [f"decoder.layers.{layer}.{name}" for layer, names in enumerate(by_layer) for name in names]
    return ["embedding.word_embeddings", "embedding.position_embeddings", *inner, "output_layer"]


class RoundingSurvey:
    """Made before a step and finished after it, on every rank. `layers` and `gradients` must be shown the step."""

    def __init__(
        self, model: Model, optimizer: AdamW, topology: Topology, layers: Mapping[str, LayerMeter], turn: int
    ) -> None:
        """`turn` counts the surveys of a run."""
        self._optimizer, self._topology, self._layers, self._turn = optimizer, topology, layers, turn
        shape = model.context.model
        # Every rank has a row for everything, so that one sum gathers them under any layout.
        keys = [(name, tensor) for name in matrix_names(shape.num_layers, shape) for tensor in TENSORS]
        keys += [("", link) for link in LINKS]
        self._table = torch.zeros(len(keys), tally.WIDTH, dtype=torch.float64, device=topology.device)
        self._rows = dict(zip(keys, self._table.unbind(), strict=True))
        self._entries = [entry for entry in model.entries if entry.slot.parameter.dim() > 1]
        self.gradients = {entry.slot: GradientMeter(entry.slot) for entry in self._entries}
        slots = {entry.name: entry.slot for entry in self._entries}
        self._packed: set[str] = set()
        for name, product in model.products().items():
            after_input = None
            # The packed weight is at hand from the forward pass to the update.
            if isinstance(product, Fp4Product) and product.packs_weights:
                after_input = functools.partial(self._add_packed_weight, name, product, slots[f"{name}.weight"])
                self._packed.add(name)
            if not isinstance(product, NativeProduct):
                layers[name].start(self._rows[name, "input"], self._rows[name, "output_grad"], after_input)

        self._messages: list[tuple[str, Link, MessageMeter]] = []
        across_layers = "sequence" if model.context.sequence_parallel else "tensor"
        links = {across_layers: topology.tensor, "pipeline": topology.pipeline, "context": topology.context}
        links["experts"] = topology.expert_link
        for name, link in links.items():
            if link is not None:
                link.probe = meter = MessageMeter(topology.device)
                self._messages.append((name, link, meter))

    def _add_packed_weight(self, name: str, product: Fp4Product, slot: ParameterState) -> None:
        self._rows[name, "weight"] += weight_tally(slot, self._turn, product.packed_weight(slot.parameter))

    def stop(self) -> None:
        for layer in self._layers.values():
            layer.stop()
        for _, link, _ in self._messages:
            link.probe = None

    @torch.no_grad()
    def finish(self) -> Health:
        """Collective."""
        for name, _, meter in self._messages:
            meter.add_to(self._rows["", name])
        stored = []
        for entry in self._entries:
            name = entry.name.removesuffix(".weight")
            self.gradients[entry.slot].add_sum_to(self._rows[name, "weight_grad"])
            stored.append(weight_tally(entry.slot, self._turn))
            if entry.primary and name not in self._packed:
                self._rows[name, "weight"] += stored[-1]
        if self._optimizer.gatherers:  # weights travel as they are stored
            self._rows["", "weights"] += tally.pool(stored)
        for group in self._optimizer.data_parallel:
            if group.reducer is not None:
                factor = 1.0 if group is self._optimizer.data_parallel[0] else self._topology.expert_gradient_factor
                self._add_reduction(self._rows["", "gradients"], group, factor)
        self._topology.sum_over_job(self._table)

        found: dict[str, dict[str, Figures]] = {}
        for (name, part), sums in zip(self._rows, self._table.tolist(), strict=True):
            if (figures := tally.figures(sums)) is not None:
                found.setdefault(name, {})[part] = figures
        links = found.pop("", {})
        return Health(found, links)

    def _add_reduction(self, total: torch.Tensor, group: DataParallelGroup, factor: float) -> None:
        """Reduce the sampled rows again, in FP32: the difference is all that the link lost, over any number of hops.

        The group's means have since been multiplied by `factor`.
        """
        meters = [self.gradients[slot] for slot in group.slots if slot in self.gradients]
        sent = {meter: meter.sent for meter in meters if meter.sent is not None}
        if not sent or (reducer := group.reducer) is None:
            return
        link = reducer.link
        means = torch.cat([rows.view(-1) for rows in sent.values()]) / (link.size / factor)
        dist.all_reduce(means, group=link.group)
        pieces = zip(sent.items(), means.split([rows.numel() for rows in sent.values()]), strict=True)
        total += tally.pool([meter.tally_of_mean(mean.view_as(rows)) for (meter, rows), mean in pieces])
        # Only a sum under a shared scale can saturate, and automatic scaling has counted all that did.
        if autoscales := [autoscale for autoscale in reducer.autoscales if autoscale is not None]:
            clipped = torch.cat([autoscale.saturated for autoscale in autoscales]).sum()
            total[tally.CLIPPED] += total[tally.NONZERO] * clipped / torch.cat([a.sizes for a in autoscales]).sum()
