"""The fused producers in plain PyTorch, with the arguments of `producers`.

Each computes its values in FP32 and hands them to the cast. The native kernels find the same values but for the order
of sums and the last bits of exponentials, and round theirs exactly as the cast does.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

from fp8.formats import BLOCK_SIZE, Block, Format, scale_for
from fp8.kernels import striped
from fp8.kernels.arguments import GATED, Activation, Dropout, Norm, Outputs, Rotation
from fp8.kernels.reference import _load, _mix
from fp8.qtensor import QTensor

_MASK = 0xFFFFFFFF
_MOST_HEADROOM, _NEW_HEADROOM = 16, 2  # of a guarded bound over the amax


def _dropped(values: torch.Tensor, dropout: Dropout | None) -> torch.Tensor:
    """`values` after dropout. Each position is hashed in full, because neighbours must be independent."""
    if dropout is None:
        return values
    noise = dropout.noise
    height, width = values.shape
    rows = torch.arange(noise.row, noise.row + height, device=values.device)[:, None]
    columns = torch.arange(noise.column, noise.column + width, device=values.device)
    start = _mix((_mix(rows & _MASK) + (noise.key & _MASK)) & _MASK)
    hashes = _mix((start + (columns & _MASK) * (0x9E3779B9 - (1 << 32))) & _MASK)
    return values * ((hashes >= dropout.threshold).float() * dropout.gain)


def _guarded(bound: torch.Tensor, amax: torch.Tensor, fmt: Format, guard: torch.Tensor) -> torch.Tensor:
    """The bound in effect after the guard's check. The guard is left as the native kernels leave it."""
    unfit = (amax > fmt.largest * scale_for(bound, fmt)) | (amax * _MOST_HEADROOM < bound) | (bound == 0)
    unfit &= amax.isfinite() & (amax > 0)
    repaired = (amax * _NEW_HEADROOM).clamp_max(torch.finfo(torch.float32).max)
    guard.view(3)[1].copy_(repaired.where(unfit, 0))
    guard.view(3)[2].add_(unfit & (bound != 0))
    return repaired.where(unfit, bound)


def _emit(values: torch.Tensor, out: Outputs) -> None:
    if out.bound is not None:
        bound = out.bound.abs().reshape(())
        matrices = [matrix for matrix in (out.target, out.transposed) if matrix is not None]
        if out.guard is not None:
            bound = _guarded(bound, values.abs().amax(), matrices[0].format, out.guard)
        for matrix in matrices:
            if matrix.scale is not None and matrix.block is Block.TENSOR:
                matrix.scale.copy_(scale_for(bound, matrix.format))
    striped.cast(QTensor(values), out.target, out.transposed, out.amax)
    if out.sums is not None:
        out.sums.copy_(F.pad(values, (0, 0, 0, -len(values) % BLOCK_SIZE)).unflatten(0, (-1, BLOCK_SIZE)).sum(1))


@torch.no_grad()
def recast(source: QTensor, out: Outputs, dropout: Dropout | None = None) -> None:
    _emit(_dropped(_load(source), dropout), out)


def _biased(source: QTensor, up: QTensor | None, bias: torch.Tensor | None) -> list[torch.Tensor]:
    inputs = [_load(matrix) for matrix in (source, up) if matrix is not None]
    return inputs if bias is None else [x + part for x, part in zip(inputs, bias.chunk(len(inputs)), strict=True)]


def _function(kind: Activation, x: torch.Tensor) -> torch.Tensor:
    """Of a gated kind, the function of its gate."""
    if kind == "squared_relu":
        return F.relu(x) * x
    return F.silu(x) if kind == "swiglu" else F.gelu(x, approximate="none" if kind == "gelu" else "tanh")


def _function_backward(kind: Activation, x: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    if kind == "squared_relu":
        return 2 * x.where(x > 0, 0) * grad
    if kind == "swiglu":
        return torch.ops.aten.silu_backward(grad, x)
    return torch.ops.aten.gelu_backward(grad, x, approximate="none" if kind == "gelu" else "tanh")


@torch.no_grad()
def activate(
    kind: Activation,
    source: QTensor,
    up: QTensor | None,
    bias: torch.Tensor | None,
    out: Outputs,
    saved: QTensor | None = None,
    saved_up: QTensor | None = None,
) -> None:
    x = _biased(source, up, bias)
    for values, copy in zip(x, (saved, saved_up), strict=False):
        if copy is not None:
            _emit(values, Outputs(copy))
    y = _function(kind, x[0])
    _emit(y * x[1] if kind in GATED else y, out)


@torch.no_grad()
def activate_backward(
    kind: Activation, source: QTensor, up: QTensor | None, bias: torch.Tensor | None, grad: torch.Tensor, out: Outputs
) -> None:
    x, g = _biased(source, up, bias), grad.float()
    if kind in GATED:
        _emit(torch.cat([_function_backward(kind, x[0], x[1]) * g, _function(kind, x[0]) * g], 1), out)
    else:
        _emit(_function_backward(kind, x[0], g), out)


def _standardized(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    return (x - norm.statistics[:, :1]) * norm.statistics[:, 1:]


def _normalized(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    y = _standardized(x, norm) * (norm.gain.float() + norm.offset)
    return y if norm.bias is None else y + norm.bias


@torch.no_grad()
def add_norm(
    source: torch.Tensor,
    addend: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    dropout: Dropout | None = None,
    total: torch.Tensor | None = None,
    norm: Norm | None = None,
    target: QTensor | None = None,
    amax: torch.Tensor | None = None,
    bound: torch.Tensor | None = None,
    saved: QTensor | None = None,
    guard: torch.Tensor | None = None,
) -> None:
    if addend is not None and total is not None:
        source = total.copy_(_dropped(addend.float() if bias is None else addend.float() + bias, dropout) + source)
    if norm is None:
        return
    x = source.float()
    if saved is not None:
        _emit(x, Outputs(saved))
    mean = x.mean(1, keepdim=True) if norm.centred else x.new_zeros(len(x), 1)
    norm.statistics.copy_(torch.cat([mean, ((x - mean).square().mean(1, keepdim=True) + norm.eps).rsqrt()], 1))
    _emit(_normalized(x, norm), Outputs(target, amax=amax, bound=bound, guard=guard))


@torch.no_grad()
def renormalize(source: QTensor, norm: Norm, out: Outputs) -> None:
    _emit(_normalized(_load(source), norm), out)


@torch.no_grad()
def norm_backward(
    grad: torch.Tensor,
    source: QTensor,
    norm: Norm,
    residual: torch.Tensor | None,
    total: torch.Tensor,
    sums: torch.Tensor,
    dropout: Dropout | None = None,
    target: QTensor | None = None,
    amax: torch.Tensor | None = None,
    bound: torch.Tensor | None = None,
    guard: torch.Tensor | None = None,
) -> None:
    x, dy = _standardized(_load(source), norm), grad.float()
    g = dy * (norm.gain.float() + norm.offset)
    dx = (g - g.mean(1, keepdim=True) if norm.centred else g) - x * (g * x).mean(1, keepdim=True)
    dx = dx * norm.statistics[:, 1:] if residual is None else dx * norm.statistics[:, 1:] + residual
    total.copy_(dx)
    dropped = _dropped(dx, dropout)
    _emit(dropped, Outputs(target, amax=amax, bound=bound, guard=guard))
    planes, groups = sums.shape[:2]
    starts = torch.arange(groups + 1, device=x.device)[:, None] * len(x) // groups
    members = starts[:-1] + torch.arange(-(-len(x) // groups), device=x.device)  # one too many in the shorter groups
    for plane, terms in enumerate([dy * x, dy, dropped][:planes]):
        sums[plane] = terms[members.clamp_max(len(x) - 1)].where((members < starts[1:])[..., None], 0).sum(1)


def _turned(heads: torch.Tensor, rotation: Rotation, direction: int) -> torch.Tensor:
    x = heads.float()
    if rotation.cos is None or rotation.sin is None:
        return x
    cos, sin = rotation.cos[: len(x), None, None], direction * rotation.sin[: len(x), None, None]
    low, high, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)


@torch.no_grad()
def rotate(packed: torch.Tensor, rotation: Rotation) -> None:
    positions, batch, groups, channels = rotation.keys.shape
    grouped = packed.unflatten(0, (positions, batch)).unflatten(2, (groups, -1, channels))
    rotation.queries.copy_(_turned(grouped[:, :, :, :-2].flatten(2, 3), rotation, 1))
    rotation.keys.copy_(_turned(grouped[:, :, :, -2], rotation, 1))
    if rotation.values is not None:
        rotation.values.copy_(grouped[:, :, :, -1])


@torch.no_grad()
def rotate_heads(source: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(_turned(source.reshape(target.shape), Rotation(target, target, None, cos, sin), 1))


@torch.no_grad()
def rotate_backward(grads: Rotation, out: Outputs) -> None:
    assert grads.values is not None
    parts = _turned(grads.queries, grads, -1), _turned(grads.keys, grads, -1), grads.values.float()
    grouped = torch.cat([part.unflatten(2, (grads.keys.shape[2], -1)) for part in parts], 3)
    _emit(grouped.flatten(2).flatten(0, 1), out)
