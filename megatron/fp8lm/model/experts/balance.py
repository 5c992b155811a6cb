"""What keeps the experts evenly loaded: the auxiliary losses, and the counts of tokens that move the routers' biases.

The losses change gradients and never the output, so a router asks for them in its backward pass. Validation then costs
and counts nothing, and recomputation counts nothing twice.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.transformer.moe.moe_utils import switch_load_balancing_loss_func, z_loss_func

from fp8.distributed.link import Link
from megatron.fp8lm.config.schema import ModelConfig

LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss", "z_loss")


def scores_of(logits: torch.Tensor, function: str) -> torch.Tensor:
    """Every expert's score, in FP32."""
    if function == "softmax":
        return logits.softmax(-1, dtype=torch.float32)
    return logits.float().sigmoid() if function == "sigmoid" else F.softplus(logits.float()).sqrt()


def normalized(scores: torch.Tensor) -> torch.Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


def marked(choices: torch.Tensor, experts: int) -> torch.Tensor:
    """[..., experts], true at a token's `choices`. A dropped choice is -1."""
    marks = torch.zeros(*choices.shape[:-1], experts + 1, dtype=torch.bool, device=choices.device)
    return marks.scatter_(-1, choices + 1, True)[..., 1:]


def _summed(counts: torch.Tensor, link: Link | None) -> torch.Tensor:
    if link is None or link.size == 1:
        return counts
    total = counts.clone()
    dist.all_reduce(total, group=link.group)
    return total


class Balance:
    """One rank's tallies for a step, with a row for each layer of the whole model.

    `load` counts the tokens that each expert got, and `losses` sums `LOSSES` over micro-batches, without their
    coefficients. A sequence is divided among the ranks of `sequence` and `context`; `replicas` includes the latter.
    """

    def __init__(
        self,
        model: ModelConfig,
        device: torch.device,
        *,
        sequence: Link | None = None,
        context: Link | None = None,
        replicas: Link | None = None,
    ) -> None:
        assert model.num_experts is not None
        self._model = model
        self._sequence, self._context, self._replicas = sequence, context, replicas
        given = dict(zip(model.moe_router_load_balancing_type, model.moe_aux_loss_coeff, strict=True))
        given["z_loss"] = model.moe_z_loss_coeff or 0.0
        self.coefficients = {name: given[name] for name in LOSSES if given.get(name)}
        self.loss_grad = 1.0  # the gradient that a micro-batch's auxiliary losses get
        layers = max(model.num_layers, model.every_layer_like or 0)
        self.load = torch.zeros(layers, model.num_experts, dtype=torch.int64, device=device)
        self.losses = torch.zeros(layers, len(LOSSES), dtype=torch.float32, device=device)
        self._seen: dict[int, tuple[torch.Tensor, int]] = {}  # for the global loss: counts so far, and of how many

    def start_step(self, loss_grad: float) -> None:
        self.loss_grad = loss_grad
        self.load.zero_()
        self.losses.zero_()
        self._seen.clear()

    def observe(self, layer: int, logits: torch.Tensor, choices: torch.Tensor) -> torch.Tensor | None:
        """Count a micro-batch, and return the gradient that the auxiliary losses give its `logits`, if there are any.

        `logits` is [sequence, batch, experts]. `layer` counts from 0.
        """
        self.load[layer] += marked(choices, logits.shape[-1]).sum(0)
        if not self.coefficients:
            return None
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            losses = self._losses(layer, logits)
            total = sum(self.coefficients[name] * loss for name, loss in losses.items())
            (grad,) = torch.autograd.grad(self.loss_grad * total, logits)  # type: ignore[arg-type]
        for name, loss in losses.items():
            self.losses[layer, LOSSES.index(name)] += loss.detach()
        return grad

    def _losses(self, layer: int, logits: torch.Tensor) -> dict[str, torch.Tensor]:
        """This rank's parts: they add up over the ranks that share a sequence."""
        model, wanted = self._model, self.coefficients
        length, batch, experts = logits.shape
        sharing = _size(self._sequence, self._context)
        losses = {}
        if "z_loss" in wanted:
            losses["z_loss"] = z_loss_func(logits.flatten(0, 1).float(), 1 / sharing)
        if wanted.keys() == losses.keys():
            return losses

        def loss(scores: torch.Tensor, counts: torch.Tensor, tokens: int) -> torch.Tensor:
            return switch_load_balancing_loss_func(scores, counts, tokens, model.moe_router_topk, experts, 1.0)

        # As in Megatron, these count the plain top k: the bias, the groups and the capacity play no part.
        scores = scores_of(logits, model.moe_router_score_function)
        scores = scores if model.moe_router_score_function == "softmax" else normalized(scores)
        own = _summed(marked(scores.topk(model.moe_router_topk).indices, experts).sum(0), self._sequence)
        counts = _summed(own, self._context)  # [batch, experts]
        if "aux_loss" in wanted:
            losses["aux_loss"] = loss(scores.flatten(0, 1), counts.sum(0), length * batch * sharing)
        if "seq_aux_loss" in wanted:
            losses["seq_aux_loss"] = loss(scores.flatten(1), counts.flatten(), length * sharing) / batch
        if "global_aux_loss" in wanted:
            before, passes = self._seen.get(layer, (0, 0))
            seen, passes = self._seen[layer] = before + _summed(own.sum(0), self._replicas), passes + 1
            tokens = length * batch * _size(self._sequence, self._replicas)
            losses["global_aux_loss"] = loss(scores.flatten(0, 1), seen / passes, tokens)
        return losses

    def move_biases(self, biases: Sequence[tuple[int, torch.Tensor]], applied: torch.Tensor) -> None:
        """Once `load` is the whole job's: each (layer, bias) favours its idler experts, if the step was `applied`."""
        direction = (self.load.sum(1, keepdim=True) - self.load * self.load.shape[1]).sign()
        change = (direction * applied).float() * self._model.moe_router_bias_update_rate
        for layer, bias in biases:
            bias.add_(change[layer])


def _size(first: Link | None, second: Link | None) -> int:
    return (1 if first is None else first.size) * (1 if second is None else second.size)
