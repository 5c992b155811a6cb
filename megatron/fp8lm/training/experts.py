"""What a step does for mixtures of experts, around the schedule and the optimizer."""

from __future__ import annotations

import torch

from fp8.optimizer.clipping import Gradients
from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.metrics.reports import EXPERT_LOSSES, ExpertFigures
from megatron.fp8lm.model.build import Model
from megatron.fp8lm.model.experts.balance import LOSSES
from megatron.fp8lm.model.experts.routed import Experts
from megatron.fp8lm.model.experts.router import Router
from megatron.fp8lm.parallel.topology import Topology


class ExpertUpkeep:
    def __init__(self, model: Model, config: RunConfig, topology: Topology) -> None:
        assert model.context.balance is not None
        self.balance = model.context.balance
        self._config, self._topology = config, topology
        self._slots = [entry.slot for entry in model.entries if entry.partition.of_experts]
        self._gradients = Gradients()
        self._factor = torch.full((), topology.expert_gradient_factor, dtype=torch.float32, device=topology.device)
        routers = [module for chunk in model.chunks for module in chunk.modules() if isinstance(module, Router)]
        self._biases = [(each.layer_number - 1, each.expert_bias) for each in routers if each.expert_bias is not None]

    def start(self, samples: int, loss_scale: float) -> None:
        """The auxiliary losses count as much as a micro-batch's mean loss, however that is normalised."""
        training = self._config.training
        if training.calculate_per_token_loss:
            weight = float(training.micro_batch_size * self._config.model.seq_length)
        else:
            weight = training.micro_batch_size * self._topology.dp_size / samples
        self.balance.start_step(weight * loss_scale)

    def scale_gradients(self) -> None:
        """After the reduction. One-byte gradients change in their scales alone."""
        if self._slots and self._topology.expert_gradient_factor != 1:
            self._gradients.multiply(self._slots, self._factor)

    @torch.no_grad()
    def finish(self, applied: torch.Tensor) -> None:
        """Collective. `balance.load` becomes the whole job's, and moves the biases unless the step was skipped."""
        if self._topology.tp_rank and not self._config.parallel.sequence_parallel:  # the first rank has these tokens
            self.balance.clear()
        self._topology.sum_over_job(self.balance.load)
        if self._biases:
            self.balance.move_biases(self._biases, applied)

    def report(self, *, with_load: bool) -> tuple[ExpertFigures, dict[str, dict[str, float]]]:
        """Collective. The last step's figures for the whole model, and those by layer."""
        balance, model = self.balance, self._config.model
        sums = torch.cat([balance.tokens[:, None], balance.losses], 1).double()
        self._topology.sum_over_job(sums)
        sums[:, 1 + LOSSES.index("global_aux_loss")] *= self._topology.dp_size  # each replica has a part of it
        layers = [layer for layer in range(model.num_layers) if model.has_experts(layer + 1)]
        names = [f"decoder.layers.{layer}" for layer in layers]
        load, sums = balance.load.cpu()[layers], sums.cpu()[layers]
        tokens = sums[:, 0]
        each = {"expert_imbalance": load.amax(1) / load.double().mean(1)}
        for column, (loss, logged) in enumerate(zip(LOSSES, EXPERT_LOSSES, strict=True), 1):
            if loss in balance.coefficients:
                each[logged] = sums[:, column] / tokens
        figures = {figure: float(values.mean()) for figure, values in each.items()}
        figures["idle_experts"] = int((load == 0).sum())
        if model.moe_expert_capacity_factor is not None:
            figures["dropped_share"] = float(1 - load.sum() / (tokens.sum() * model.moe_router_topk))
        every_layer = self._config.logging.moe_per_layer_logging
        by_layer = {
            figure: dict(zip(names, values.tolist(), strict=True))
            for figure, values in each.items()
            if every_layer or figure == "expert_imbalance"
        }
        counts = dict(zip(names, load.tolist(), strict=True)) if with_load or every_layer else {}
        return ExpertFigures(figures, counts), by_layer


def experts_of(model: Model) -> list[Experts]:
    return [module for chunk in model.chunks for module in chunk.modules() if isinstance(module, Experts)]


def describe_experts(config: RunConfig, model: Model) -> str:
    """For the start-up table. Empty for a dense model."""
    shape, parallel = config.model, config.parallel
    if shape.num_experts is None:
        return ""
    layers = sum(shape.has_experts(number) for number in range(1, shape.num_layers + 1))
    lines = [
        f"{shape.moe_router_topk} of {shape.num_experts} a token, in {layers} of {shape.num_layers} layers; "
        f"router in {shape.moe_router_dtype or config.precision.dtype} with fp32 state",
        f"ranks of a stage: expert-tensor {parallel.expert_tensor_parallel_size} x expert "
        f"{parallel.expert_model_parallel_size} x expert-data {parallel.expert_replicas}",
    ]
    obstacles = {each.obstacle for each in experts_of(model)}
    lines += sorted("one grouped call a GEMM" if why is None else f"GEMMs in a loop: {why}" for why in obstacles)
    return "\n".join(lines)
