"""The cases of the kernels that move tokens, and a trial of a stack of experts' three GEMMs against the CPU's."""

from __future__ import annotations

import functools

import torch

from fp8.experts.gemms import ExpertLinear, grouped_obstacle
from fp8.experts.groups import Groups
from fp8.formats import BF16, BLOCK_SIZE, E4M3, INT8, Format
from fp8.kernels import reference, routing
from fp8.linear.gemms import product_for
from fp8.recipe import Recipe
from fp8.selftest.harness import CPU, Arguments, Case, CaseOperands, _difference, _values

_TERMS = 4
_COUNTS = 130, 0, 17  # tokens: more than a block, none, and a ragged few


def _scattered(make: CaseOperands) -> torch.Tensor:
    """Each row once, except that the first index names none."""
    rows = make.values(make.rows).argsort().int()
    rows[:1] = -1
    return rows


def _permute(make: CaseOperands) -> Arguments:
    return make.matrix(E4M3), _scattered(make), make.operand(E4M3)


def _combine(source: Format, target: Format, make: CaseOperands, *, transformed: bool) -> Arguments:
    places = _scattered(make)[: make.rows // _TERMS * _TERMS].view(-1, _TERMS)
    result = make.counted(make.stored(make.values(len(places), make.columns), target))
    width = min(BLOCK_SIZE, make.columns & -make.columns) if transformed else 1
    return make.matrix(source), places, make.values(*places.shape), result, width, 0.5


def _gate_backward(make: CaseOperands) -> Arguments:
    grad, values = (make.matrix(BF16, passes=2).data for _ in range(2))
    return grad, values, make.values(make.rows), make.values(make.rows)


EXPERT_CASES = (
    Case("permute", routing.permute, routing.reference_permute, _permute),
    *(
        Case(
            f"combine {source.name} into {target.name}{', through the Hadamard transform' * (source is not target)}",
            routing.combine,
            routing.reference_combine,
            functools.partial(_combine, source, target, transformed=source is not target),
        )
        for source, target in ((BF16, BF16), (BF16, INT8), (INT8, BF16))
    ),
    Case("gate_backward", routing.gate_backward, routing.reference_gate_backward, _gate_backward, exact=False),
)


def check_expert_gemms(recipe: Recipe, device: torch.device, *, grouped: bool | None = None) -> str | None:
    """By the route that a BF16 model takes on the device, unless `grouped` names one."""
    experts, outputs, inputs, dtype = len(_COUNTS), 384, 256, torch.bfloat16
    product = product_for(recipe, device)
    layer = ExpertLinear(product, outputs)
    if grouped is None:
        grouped = grouped_obstacle(product, dtype, device, experts, [(outputs, outputs, inputs)]) is None
    choices = torch.arange(experts).repeat_interleave(torch.tensor(_COUNTS))[:, None]
    groups = Groups.of(choices.to(device), experts, layer.alignment, grouped=grouped)
    owners = torch.where(groups.tokens >= 0, groups.block_experts().repeat_interleave(layer.alignment), -1).cpu()
    make = CaseOperands(groups.rows, inputs, CPU, reference.cast)

    def values(rows: int, columns: int) -> torch.Tensor:
        # Each block has its own size, so that scales read in the wrong order give a wrong answer.
        down, across = (torch.arange(length) // BLOCK_SIZE for length in (rows, columns))
        return (make.values(rows, columns) * 2.0 ** ((3 * down[:, None] + across) % 4)).to(dtype)

    weight = values(experts * outputs, inputs).to(device)
    x, dy = ((values(groups.rows, width) * (owners >= 0)[:, None]).to(device) for width in (inputs, outputs))
    x, x_t = product.inputs(x, dtype, straight=True, transposed=True, record=False)
    dy, dy_t = product.grads(dy, dtype, straight=True, transposed=True)
    actual = {
        "the forward GEMM": layer.multiply("input", x, weight, groups, dtype),
        "the input gradient": layer.multiply("grad", dy, weight, groups, dtype),
        "the weight gradient": layer.weight_gradient(dy_t, x_t, weight, groups),
    }
    x, x_t, dy, dy_t, stack = _values([x, x_t, dy, dy_t, product.weight(weight, dtype, transposed=False)])
    masks = [(owners == expert)[:, None] for expert in range(experts)]
    pairs = list(zip(masks, stack.chunk(experts), strict=True))
    expected = (
        torch.stack([(x * mask) @ matrix.t() for mask, matrix in pairs]).sum(0),
        torch.stack([(dy * mask) @ matrix for mask, matrix in pairs]).sum(0),
        torch.cat([(dy_t * mask.t()) @ x_t.t() for mask in masks]),
    )
    for (name, result), wanted in zip(actual.items(), expected, strict=True):
        if failure := _difference(result.cpu().float(), wanted, exact=False):
            return f"{name}, {'grouped' if grouped else 'in a loop'}: {failure}"
    return None
