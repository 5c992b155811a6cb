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

    `load` counts the tokens that each expert got, and `tokens` those that were routed, which padding is not. `losses`
    has `LOSSES` without their coefficients, each micro-batch's times its tokens. A sequence is divided among the ranks
    of `sequence` and `context`; `replicas` includes the latter.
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
        self.loss_grad = 1.0  # the gradient that the auxiliary losses of a micro-batch without padding get
        layers = max(model.num_layers, model.every_layer_like or 0)
        self.load = torch.zeros(layers, model.num_experts, dtype=torch.int64, device=device)
        self.tokens = torch.zeros(layers, dtype=torch.int64, device=device)
        self.losses = torch.zeros(layers, len(LOSSES), dtype=torch.float32, device=device)
        self._seen: dict[int, tuple[torch.Tensor, int]] = {}  # for the global loss: counts so far, and of how many

    def start_step(self, loss_grad: float) -> None:
        self.loss_grad = loss_grad
        self.clear()

    def clear(self) -> None:
        for tally in self.load, self.tokens, self.losses:
            tally.zero_()
        self._seen.clear()

    def observe(
        self, layer: int, logits: torch.Tensor, choices: torch.Tensor, padding: torch.Tensor | None = None
    ) -> torch.Tensor | None:
        """Count a micro-batch, and return the gradient that the auxiliary losses give its `logits`, if there are any.

        `logits` is [sequence, batch, experts], and `padding` [sequence, batch]. `layer` counts from 0.
        """
        length, batch, experts = logits.shape
        self.load[layer] += marked(choices, experts).sum(0)
        self.tokens[layer] += length * batch if padding is None else (~padding).sum()
        if not self.coefficients:
            return None
        whole = length * _size(self._sequence, self._context)
        if padding is None:
            rows = torch.full((batch,), whole, dtype=torch.float32, device=logits.device)
        else:
            rows = _summed(_summed((~padding).sum(0), self._sequence), self._context).float()
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            losses = self._losses(layer, logits, rows, padding)
            total = sum(self.coefficients[name] * loss for name, loss in losses.items())
            (grad,) = torch.autograd.grad(self.loss_grad / (whole * batch) * rows.sum() * total, logits)
        for name, loss in losses.items():
            self.losses[layer, LOSSES.index(name)] += loss.detach() * rows.sum()
        return grad

    def _losses(
        self, layer: int, logits: torch.Tensor, rows: torch.Tensor, padding: torch.Tensor | None
    ) -> dict[str, torch.Tensor]:
        """This rank's parts: they add up over the ranks that share a sequence, whose `rows` have so many tokens."""
        model, wanted, experts = self._model, self.coefficients, logits.shape[-1]
        tokens, losses = rows.sum().clamp_min(1), {}
        if "z_loss" in wanted:
            own = len(logits) * len(rows) if padding is None else (~padding).sum()
            mask = None if padding is None else padding.flatten()
            losses["z_loss"] = z_loss_func(logits.flatten(0, 1).float(), 1.0, mask) * own / tokens
        if wanted.keys() == losses.keys():
            return losses

        def loss(scores: torch.Tensor, counts: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
            return switch_load_balancing_loss_func(scores, counts, tokens, model.moe_router_topk, experts, 1.0)

        # As in Megatron, these count the plain top k: the bias, the groups and the capacity play no part.
        scores = scores_of(logits, model.moe_router_score_function)
        scores = scores if model.moe_router_score_function == "softmax" else normalized(scores)
        best = marked(scores.topk(model.moe_router_topk).indices, experts)
        if padding is not None:
            scores, best = scores * ~padding[..., None], best & ~padding[..., None]
        in_context = _summed(best.sum(0), self._sequence)
        counts = _summed(in_context, self._context)  # [batch, experts]
        if "aux_loss" in wanted:
            losses["aux_loss"] = loss(scores.flatten(0, 1), counts.sum(0), tokens)
        if "seq_aux_loss" in wanted:  # the mean of the rows' losses, each weighed by its tokens
            stretched = counts * (tokens / rows.clamp_min(1))[:, None]
            losses["seq_aux_loss"] = loss(scores.flatten(1), stretched.flatten(), tokens)
        if "global_aux_loss" in wanted:
            before, passes = self._seen.get(layer, (0, 0))
            seen, passes = self._seen[layer] = before + _summed(in_context.sum(0), self._replicas), passes + 1
            everywhere = seen.sum().clamp_min(1) / (passes * model.moe_router_topk)
            losses["global_aux_loss"] = loss(scores.flatten(0, 1), seen / passes, everywhere)
        return losses

    def move_biases(self, biases: Sequence[tuple[int, torch.Tensor]], applied: torch.Tensor) -> None:
        """Once `load` is the whole job's: each (layer, bias) favours its idler experts, if the step was `applied`."""
        direction = (self.load.sum(1, keepdim=True) - self.load * self.load.shape[1]).sign()
        change = (direction * applied).float() * self._model.moe_router_bias_update_rate
        for layer, bias in biases:
            bias.add_(change[layer])


def _size(first: Link | None, second: Link | None) -> int:
    return (1 if first is None else first.size) * (1 if second is None else second.size)
