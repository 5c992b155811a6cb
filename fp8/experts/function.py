"""The routed part of an expert layer, forward and backward: y[t] = sum over j of gates[t, j] * expert[t, j](x[t]).

    forward    [dispatch]  permute  fc1  activation  fc2  weighted sum  [combine]
    backward   [dY out]    permute  fc2's dX  gates  fc2's dW  activation  fc1's dX and dW  sum  [dX back]

The steps in brackets need expert parallelism. Tokens are cast to FP8 once, before they are copied for their k experts,
and E4M3 that arrives over a link is not cast at all.

Two things are saved: the tokens, before that copy, and fc1's output. The activation is computed again. The experts'
outputs are not needed, as a gate's gradient is <dY @ W2, activation>.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fp8 import _torch_private as private
from fp8.experts.exchange import MOST_EXPERTS, Exchange, ExpertLinks
from fp8.experts.forecast import Forecast
from fp8.experts.gemms import ExpertLinear
from fp8.experts.groups import Groups
from fp8.formats import E4M3, Block, Format
from fp8.kernels import routing
from fp8.kernels.arguments import Activation
from fp8.linear.fused_casts import Activated, ActivationGradient, FusedCast, activation_inputs, materialize
from fp8.linear.saving import restore, save
from fp8.parameter.main_grad import add_to_running_sum
from fp8.probes import Role
from fp8.qtensor import QTensor
from fp8.quantization import as_tensor, quantize

Grads = tuple[torch.Tensor | None, ...]


@dataclass(frozen=True)
class ExpertSteps:
    """How the `experts` of one rank compute. With `links`, rank r has the experts from r * `experts` on.

    `activation` names a fused one, or is any function of a matrix that has no parameters and treats each row alone.
    With `compact`, all that is saved is E4M3. `grouped` needs `grouped_obstacle` to have found none.
    """

    experts: int
    fc1: ExpertLinear
    fc2: ExpertLinear
    activation: Activation | Callable[[torch.Tensor], torch.Tensor]
    compact: bool = False
    grouped: bool = False
    links: ExpertLinks | None = None
    sums_in_place: bool = False  # whether dW may go straight into a running sum, and not be returned
    forecast: Forecast | None = None  # of the routing, for tensors that have no values

    def __post_init__(self) -> None:
        if not 1 <= self.experts <= MOST_EXPERTS:
            raise ValueError(f"a rank holds from 1 to {MOST_EXPERTS} experts, not {self.experts}")


def _encoded(tokens: QTensor, fmt: Format | None) -> QTensor:
    """The tokens in 1x128 blocks of `fmt`, unless there is none or they are that already."""
    if fmt is None or tokens.format is fmt:
        return tokens
    target = QTensor.empty(tokens.rows, tokens.columns, fmt, Block.TILE, tokens.device)
    routing.combine(tokens, None, None, target)
    return target


def _permuted(tokens: QTensor, groups: Groups) -> QTensor:
    data = tokens.data.new_empty(groups.rows, tokens.columns)
    scale = None if tokens.scale is None else tokens.scale.new_empty(tokens.scale.shape[1], groups.rows).t()
    target = QTensor(data, scale)  # with scales as tensor cores read them
    routing.permute(tokens, groups.tokens, target)
    return target


def _summed(rows: torch.Tensor, groups: Groups, gates: torch.Tensor | None) -> torch.Tensor:
    total = rows.new_empty(len(groups.places), rows.shape[1])
    routing.combine(QTensor(rows), groups.places, gates, QTensor(total))
    return total


def _observe(layer: ExpertLinear, role: Role, result: torch.Tensor, exact: Callable[[], Any], operand: Any) -> None:
    if layer.probe is not None and len(result):
        layer.probe.multiplied(role, result)
        if layer.probe.wants(role):
            values = exact()
            values = values.dequantize(result.dtype) if isinstance(values, QTensor) else materialize(values)
            layer.probe.rounded(role, values, operand)


def _by_block(matrix: torch.Tensor, groups: Groups) -> torch.Tensor:
    return matrix.view(-1, groups.alignment, matrix.shape[1])


def _biases(bias: torch.Tensor, groups: Groups) -> torch.Tensor:
    """Each block's bias, shaped to broadcast against `_by_block`."""
    return bias.reshape(len(groups.ends), 1, -1)[groups.block_experts()]


def _bias_gradient(dy: torch.Tensor, bias: torch.Tensor, groups: Groups) -> torch.Tensor:
    """Each expert's sum of rows. A GEMM does the adding, as `index_add_` on a GPU would in no fixed order."""
    members = groups.block_experts() == torch.arange(len(groups.ends), device=dy.device)[:, None]
    sums = members.double() @ _by_block(dy, groups).sum(1, dtype=torch.float32).double()
    return sums.to(bias.dtype).view(bias.shape)


@dataclass(frozen=True, eq=False)
class _Local:
    """The two passes over the tokens that are on this rank. `parameters` are fc1's and fc2's weights, then biases."""

    steps: ExpertSteps
    groups: Groups
    dtype: torch.dtype

    def forward(self, arrived: QTensor, parameters: Sequence[Any], *, training: bool) -> tuple[torch.Tensor, Any]:
        """The experts' outputs, row by row, and what `backward` takes as `saved`."""
        steps, groups, dtype = self.steps, self.groups, self.dtype
        weight1, weight2, bias1, bias2 = parameters
        compact = steps.compact and training
        tokens = _encoded(arrived, steps.fc1.operand_format("input"))
        x: Any = _permuted(tokens, groups)
        x, _ = steps.fc1.product.inputs(x, dtype, straight=True, transposed=False, record=training)
        hidden = steps.fc1.multiply("input", x, weight1, groups, dtype)
        _observe(steps.fc1, "input", hidden, lambda: _permuted(arrived, groups), x)
        del x
        if bias1 is not None:
            _by_block(hidden, groups).add_(_biases(bias1, groups))

        activated: Any
        if isinstance(steps.activation, str):
            activated = Activated(steps.activation, activation_inputs(steps.activation, hidden), None, dtype, compact)
            kept = activated.saved
        else:
            activated = steps.activation(hidden.clone())  # which may work in place
            kept = [quantize(hidden, E4M3) if compact else QTensor(hidden)]
        x, _ = steps.fc2.product.inputs(activated, dtype, straight=True, transposed=False, record=training)
        outputs = steps.fc2.multiply("input", x, weight2, groups, dtype)
        _observe(steps.fc2, "input", outputs, lambda: activated, x)
        if bias2 is not None:
            _by_block(outputs, groups).add_(_biases(bias2, groups))
        return outputs, (_encoded(tokens, E4M3) if compact and tokens.data.itemsize > 1 else tokens, kept)

    def _activation(
        self, kept: Sequence[QTensor]
    ) -> tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor | FusedCast]]:
        """The activation's values again, and the function from their gradient to that of fc1's output."""
        function = self.steps.activation
        if isinstance(function, str):
            values = Activated(function, kept, None, self.dtype).plain()
            return values, lambda grad: ActivationGradient(function, kept, None, grad, summed=False)
        hidden = as_tensor(kept[0], self.dtype).detach().requires_grad_()
        with torch.enable_grad():
            result = function(hidden.clone())
        values = result.detach().to(self.dtype, memory_format=torch.contiguous_format, copy=True)
        return values, lambda grad: torch.autograd.grad(result, hidden, grad)[0]

    def _weight_gradient(self, layer: ExpertLinear, dy_t: Any, x: Any, weight: torch.Tensor) -> torch.Tensor | None:
        _, x_t = layer.product.inputs(x, self.dtype, straight=False, transposed=True, record=False)
        dw = layer.weight_gradient(dy_t, x_t, weight, self.groups)
        return add_to_running_sum(weight, dw) if self.steps.sums_in_place else dw

    def backward(
        self, arrived: QTensor, gates: torch.Tensor, saved: Any, parameters: Sequence[Any], needed: Sequence[bool]
    ) -> tuple[torch.Tensor, torch.Tensor, Grads]:
        """Given the tokens' dY: dX row by row, the gates' gradient, and those of the parameters that are `needed`."""
        steps, groups, dtype = self.steps, self.groups, self.dtype
        weight1, weight2, bias1, bias2 = parameters
        tokens, kept = saved
        grads: list[torch.Tensor | None] = [None] * 4
        row_gates = groups.of_rows(gates)

        rows = _permuted(_encoded(arrived, steps.fc2.operand_format("grad")), groups)
        dy, dy_t = steps.fc2.product.grads(rows, dtype, straight=True, transposed=needed[1])
        grad: Any = steps.fc2.multiply("grad", dy, weight2, groups, dtype)
        _observe(steps.fc2, "grad", grad, lambda: _permuted(arrived, groups), dy)
        del rows, dy
        values, through_activation = self._activation(kept)
        dgates = torch.empty_like(row_gates)
        routing.gate_backward(grad, values, row_gates, dgates)
        if bias2 is not None:
            exact = _permuted(arrived, groups).dequantize()
            dgates += (_by_block(exact, groups) * _biases(bias2, groups)).sum(2).view(-1)
            grads[3] = _bias_gradient(exact.mul_(row_gates[:, None]), bias2, groups) if needed[3] else None
            del exact
        if needed[1]:
            grads[1] = self._weight_gradient(steps.fc2, dy_t, values, weight2)
        del dy_t, values

        hidden: Any = through_activation(grad)
        if bias1 is not None and needed[2]:
            hidden = materialize(hidden)
            grads[2] = _bias_gradient(hidden, bias1, groups)
        dy, dy_t = steps.fc1.product.grads(hidden, dtype, straight=True, transposed=needed[0])
        dx = steps.fc1.multiply("grad", dy, weight1, groups, dtype)
        _observe(steps.fc1, "grad", dx, lambda: hidden, dy)
        hidden = dy = grad = None
        if needed[0]:
            grads[0] = self._weight_gradient(steps.fc1, dy_t, _permuted(tokens, groups), weight1)
        return dx, groups.of_choices(dgates), tuple(grads)


class _RoutedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        steps: ExpertSteps,
        training: bool,
        choices: torch.Tensor,
        x: torch.Tensor,
        gates: torch.Tensor,
        *parameters: Any,
    ) -> torch.Tensor:
        exchange = None
        if steps.links is not None and steps.links.link.size > 1:
            exchange, choices = Exchange.of(steps.links, choices, steps.experts, steps.forecast)
            arrived, choices, gates = exchange.dispatch(x, choices, gates)
        else:
            arrived = QTensor.of(x)
        alignment = max(steps.fc1.alignment, steps.fc2.alignment)
        counts = None if exchange is None else exchange.counts
        groups = Groups.of(
            choices, steps.experts, alignment, grouped=steps.grouped, counts=counts, forecast=steps.forecast
        )
        local = _Local(steps, groups, x.dtype)
        outputs, saved = local.forward(arrived, parameters, training=training)
        save(ctx, gates, saved, parameters)
        ctx.local = local
        ctx.exchange = exchange
        return _summed(outputs, groups, gates) if exchange is None else exchange.combine(outputs, groups.places, gates)

    @staticmethod
    @private.disable_dynamo
    def backward(ctx: Any, dy: torch.Tensor) -> Grads:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "there is no second derivative (create_graph=True) of experts: exclude them in fp8.initialize"
            )
        gates, saved, parameters = restore(ctx)
        local, exchange = ctx.local, ctx.exchange
        arrived = QTensor.of(dy) if exchange is None else exchange.combine_grad(dy)
        dx, dgates, grads = local.backward(arrived, gates, saved, parameters, ctx.needs_input_grad[5:])
        if exchange is None:
            return None, None, None, _summed(dx, local.groups, None), dgates, *grads
        return None, None, None, *exchange.dispatch_grad(dx, local.groups.places, dgates), *grads


def _check_shapes(x: torch.Tensor, choices: torch.Tensor, gates: torch.Tensor) -> None:
    if x.dim() != 2 or choices.dim() != 2 or len(choices) != len(x) or not choices.shape[1]:
        raise ValueError(f"tokens {tuple(x.shape)} and choices {tuple(choices.shape)} must be [T, hidden] and [T, k]")
    if gates.shape != choices.shape or choices.is_floating_point():
        raise ValueError(f"choices must be integers, with a gate each: {choices.dtype}, gates {tuple(gates.shape)}")


def _check_stack(name: str, layer: ExpertLinear, experts: int, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    pitch, left_over = divmod(weight.shape[:-1].numel(), experts)
    if left_over or (weight.shape[-1] != layer.outputs if layer.transposed else pitch < layer.outputs):
        raise ValueError(f"{name}'s weight {tuple(weight.shape)} is not {experts} experts of {layer.outputs} outputs")
    if bias is not None and bias.numel() != experts * layer.outputs:
        raise ValueError(f"{name}'s bias {tuple(bias.shape)} is not {experts} experts of {layer.outputs} outputs")


def routed_experts(
    x: torch.Tensor,
    choices: torch.Tensor,
    gates: torch.Tensor,
    fc1_weight: torch.Tensor,
    fc2_weight: torch.Tensor,
    steps: ExpertSteps,
    fc1_bias: torch.Tensor | None = None,
    fc2_bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each row of `x`, the sum of its chosen experts' outputs times their gates, in the dtype of `x`.

    `choices` and `gates` are [tokens, k]. A choice that names no expert, such as -1, is dropped. With links, every rank
    must make this call and its backward pass, even one that has no tokens.
    """
    _check_shapes(x, choices, gates)
    _check_stack("fc1", steps.fc1, steps.experts, fc1_weight, fc1_bias)
    _check_stack("fc2", steps.fc2, steps.experts, fc2_weight, fc2_bias)
    parameters = fc1_weight, fc2_weight, fc1_bias, fc2_bias
    training = torch.is_grad_enabled()
    return _RoutedExperts.apply(steps, training, choices, x, gates.float().contiguous(), *parameters)
