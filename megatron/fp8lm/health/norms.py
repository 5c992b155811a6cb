"""The L2 norms of each layer's gradient and weights, read between steps from the state as it is stored."""

from __future__ import annotations

import math

import torch

from fp8 import kernels
from fp8.formats import BLOCK_SIZE
from fp8.parameter.state import ParameterState
from megatron.fp8lm.metrics.health_figures import layer_of
from megatron.fp8lm.model.build import Model
from megatron.fp8lm.parallel.topology import Topology

_PIECE_ELEMENTS = 1 << 22  # bounds the FP32 temporaries


@torch.no_grad()
def layer_norms(model: Model, topology: Topology, grad_norm: float) -> dict[str, dict[str, float]]:
    """Collective, after a step whose gradient had this norm. "grad_norm" and "params_norm", each by layer.

    Gradients are those before clipping, and weights the masters after the update. A tied output layer counts as the
    embedding. A skipped step has no gradient norms.
    """
    layers = [f"decoder.layers.{number}" for number in range(model.context.model.num_layers)]
    names = ["embedding", *layers, "decoder.final_layernorm", "output_layer"]
    table = torch.zeros(len(names), 2, dtype=torch.float64, device=topology.device)
    rows = dict(zip(names, table.unbind(), strict=True))
    for entry in model.entries:
        if entry.primary and entry.trained:
            module = "embedding" if entry.name.startswith("embedding.") else entry.name.rpartition(".")[0]
            _add_squares(rows[layer_of(module)], entry.slot)
    topology.sum_over_job(table)

    squares = {name: pair for name, pair in zip(names, table.tolist(), strict=True) if any(pair) or name in layers}
    norms = {"params_norm": {name: math.sqrt(weights) for name, (_, weights) in squares.items()}}
    if not math.isfinite(grad_norm):
        return norms
    # Stored gradients still carry the loss scale and the count of tokens, which the step's norm does not.
    factor = grad_norm / (math.sqrt(sum(grads for grads, _ in squares.values())) or 1.0)
    return {"grad_norm": {name: factor * math.sqrt(grads) for name, (grads, _) in squares.items()}, **norms}


def _add_squares(sums: torch.Tensor, slot: ParameterState) -> None:
    """Each data-parallel rank adds the rows that fall to it, whether or not the optimizer is sharded."""
    height = BLOCK_SIZE * max(1, _PIECE_ELEMENTS // (BLOCK_SIZE * max(1, slot.columns)))
    for low in range(slot.share.start, slot.share.stop, height):
        high, first = min(low + height, slot.share.stop), slot.owned.start
        master = None if slot.master is None else slot.master.slice_rows(low - first, high - first)
        weights = kernels.master_values(slot.weight.slice_rows(low, high), master)
        grads = slot.grad.matrix.slice_rows(low, high).dequantize()
        sums += torch.stack([values.square().sum(dtype=torch.float64) for values in (grads, weights)])
