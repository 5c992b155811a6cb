"""Puts probes on a model, and turns what they saw of a step into its health or the origin of its fault."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from fp8 import kernels
from fp8.optimizer.adamw import AdamW
from fp8.parameter.state import ParameterState
from fp8.probes import Role
from fp8.qtensor import QTensor
from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.health.attention_logits import LogitSurvey
from megatron.fp8lm.health.meters import GradientMeter, LayerMeter
from megatron.fp8lm.health.origin import Marks, OriginFinder, Phase
from megatron.fp8lm.health.rounding import RoundingSurvey
from megatron.fp8lm.metrics.reports import Health, Origin
from megatron.fp8lm.model.build import Model
from megatron.fp8lm.model.gpt import GPT
from megatron.fp8lm.parallel.topology import Topology


class _LayerProbe(LayerMeter):
    def __init__(self) -> None:
        super().__init__()
        self.marks: dict[Role, torch.Tensor] = {}

    def multiplied(self, role: Role, result: torch.Tensor) -> None:
        if self.marks:
            # One small operation: zero times a finite value is zero, and times any other NaN.
            mark, column = self.marks[role], result.select(1, 0)
            mark.add_(column if column.shape == mark.shape else (0 * column).sum(), alpha=0)


class _GradientProbe:
    def __init__(self) -> None:
        self.mark: torch.Tensor | None = None
        self.meter: GradientMeter | None = None

    @property
    def wants_addends(self) -> bool:
        return self.meter is not None

    def added(self, addend: QTensor, total: QTensor) -> None:
        if self.meter is not None:
            self.meter.added(addend, total)

    def leaving(self, total: QTensor) -> None:
        if self.meter is not None:
            self.meter.leaving(total)
        if self.mark is not None:
            values = total.tensors()[-1]  # a block's scale is NaN if any of its values is not finite
            if values.dtype is torch.float32:
                torch.sum(values, (0, 1), out=self.mark)
            else:
                _raise_mark(self.mark, values)


class Monitor:
    def __init__(self, config: RunConfig, model: Model, optimizer: AdamW, topology: Topology) -> None:
        options = config.logging
        self._options = options
        self._interval = options.health_interval
        self._model, self._optimizer, self._topology = model, optimizer, topology
        self._logits: LogitSurvey | None = None
        self._layers = {name: _LayerProbe() for name in model.products()}
        self._gradients: dict[ParameterState, _GradientProbe] = {
            entry.slot: _GradientProbe() for entry in model.entries
        }
        self._survey: RoundingSurvey | None = None
        self._finder: OriginFinder | None = None
        self._ends: dict[GPT, Marks] = {}
        if options.check_for_nan_in_loss_and_grad:
            tokens = config.training.micro_batch_size * config.model.seq_length // topology.cp_size
            self._finder = self._place_marks(tokens)
        if self._finder is not None or self._interval:
            probes = dict(zip(map(id, model.products().values()), self._layers.values(), strict=True))
            for module in (module for chunk in model.chunks for module in chunk.modules()):
                if hasattr(module, "product"):
                    module.probe = probes[id(module.product)]
            for slot, probe in self._gradients.items():
                slot.grad.probe = probe

    def _place_marks(self, tokens: int) -> OriginFinder:
        model = self._model
        finder = OriginFinder(model.entries, model.context.model.num_layers, self._topology)
        # The output layer shows in the loss.
        places = {name: finder.places[f"{name}.weight"] for name in self._layers if name.startswith("decoder.")}
        roles: dict[Role, tuple[Phase, str]] = {
            "input": (Phase.FORWARD, "the input"),
            "grad": (Phase.BACKWARD, "the output gradient"),
        }
        for role, (phase, words) in roles.items():
            sites = [(phase, place, f"{words} of {name}") for name, place in places.items()]
            for name, mark in zip(places, finder.marks(sites, [tokens], model.context.dtype), strict=True):
                self._layers[name].marks[role] = mark
        sites = [(Phase.GRADIENT, finder.places[e.name], f"the gradient of {e.name}") for e in model.entries]
        for probe, mark in zip(self._gradients.values(), finder.marks(sites), strict=True):
            probe.mark = mark
        # What leaves a stage is watched whole, so that the next stage is not blamed for it.
        for chunk in model.chunks:
            first, end = chunk.first_layer, chunk.first_layer + len(chunk.decoder.layers)
            output = "the loss" if chunk.post_process else f"the output of decoder.layers.{end - 1}"
            forward = Phase.FORWARD, finder.start_of(end), output
            backward = Phase.BACKWARD, finder.start_of(first), f"the input gradient of decoder.layers.{first}"
            self._ends[chunk] = finder.marks([forward, backward])
        return finder

    def watch_ends(self, chunk: GPT, output: torch.Tensor) -> torch.Tensor:
        """After each forward pass of a chunk. Returns its `output`."""
        if chunk in self._ends:
            forward, backward = self._ends[chunk]
            _raise_mark(forward, output)
            received: Any = chunk.decoder.input_tensor
            if not chunk.pre_process and received.requires_grad and torch.is_grad_enabled():
                received.register_hook(functools.partial(_raise_mark, backward))
        return output

    @contextlib.contextmanager
    def watching_logits(self, iteration: int, *, is_last: bool) -> Iterator[None]:
        """Around the step that completes this iteration. Only one that is due to be logged pays for it."""
        options = self._options
        due = is_last or any(every and iteration % every == 0 for every in (options.log_interval, self._interval))
        self._logits = LogitSurvey(self._model) if due and options.log_max_attention_logit else None
        try:
            yield
        finally:
            if self._logits is not None:
                self._logits.stop()

    def largest_logits(self) -> dict[str, float] | None:
        """Collective. By layer, if the last step was watched."""
        survey, self._logits = self._logits, None
        return None if survey is None else survey.finish()

    @contextlib.contextmanager
    def observing(self, iteration: int) -> Iterator[None]:
        """Around the step that completes this iteration. Nothing in here waits for the device."""
        if self._finder is not None:
            self._finder.clear()
        self._survey = None
        if not self._interval or iteration % self._interval:
            yield
            return
        turn = iteration // self._interval
        self._survey = survey = RoundingSurvey(self._model, self._optimizer, self._topology, self._layers, turn)
        for slot, meter in survey.gradients.items():
            self._gradients[slot].meter = meter
        try:
            yield
        finally:
            survey.stop()
            for probe in self._gradients.values():
                probe.meter = None

    def findings(self, skipped: bool) -> tuple[Health | None, Origin | None]:
        """Collective, after that step. On an ordinary one it does nothing."""
        survey, self._survey = self._survey, None
        if skipped:
            return None, None if self._finder is None else self._finder.find()
        return None if survey is None else survey.finish(), None


def _raise_mark(mark: torch.Tensor, values: torch.Tensor) -> None:
    kernels.amax(QTensor.of(values), mark)
