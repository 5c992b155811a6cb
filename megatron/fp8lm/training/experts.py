"""What a step does for mixtures of experts, around the schedule and the optimizer."""

from __future__ import annotations

import torch

from fp8.optimizer.clipping import Gradients
from megatron.fp8lm.config.schema import RunConfig
from megatron.fp8lm.model.build import Model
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
            self.balance.load.zero_()
            self.balance.losses.zero_()
        self._topology.sum_over_job(self.balance.load)
        if self._biases:
            self.balance.move_biases(self._biases, applied)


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
    obstacles = {each.obstacle for chunk in model.chunks for each in chunk.modules() if isinstance(each, Experts)}
    lines += sorted("one grouped call a GEMM" if why is None else f"GEMMs in a loop: {why}" for why in obstacles)
    return "\n".join(lines)
