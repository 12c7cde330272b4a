"""Linear layers for the few rows of a decoding step, fused with what comes before and after them. Inference only."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.activations import ACTIVATIONS, check_activation
from xpu_core_kernels._lib.checks import check_float, check_tensor, check_vector, last_size, number
from xpu_core_kernels._lib.errors import InputError, InputTypeError
from xpu_core_kernels._lib.operator import define, refuse_gradients
from xpu_core_kernels._ops.linears.few_rows import launch
from xpu_core_kernels._ops.linears.few_rows.launch import Projection
from xpu_core_kernels._ops.linears.lora import Adapter
from xpu_core_kernels._ops.linears.tiles import MAX_ROWS
from xpu_core_kernels._ops.linears.weights import Weight4bit
from xpu_core_kernels._ops.norms.rms_norm import Norm

__all__ = [
    "MAX_ROWS",
    "Norm",
    "Projection",
    "Weight4bit",
    "project",
    "project_formula",
    "project_gated",
    "project_gated_formula",
]

_LAYERS_IN_A_LAUNCH = 3


def project(
    x: Tensor, projections: Sequence[Projection], *, norm: Norm | None = None, residual: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Each projection of `x`, up to three in one launch. More than MAX_ROWS rows read the weights again.

    Args:
        x: (..., inputs).
        projections: Their dense weights have the dtype of `x`, or autocast is on.
        norm: First applied to `x`.
        residual: Added to the result of the only projection, whose shape it has.
    """
    op = "project"
    refuse_gradients(op, x, *projections, norm, residual)
    x, norm, layers = _checked(op, x, projections, norm)
    if residual is not None:
        check_float(op, "residual", residual, x)
        if len(layers) != 1 or residual.shape != (*x.shape[:-1], projections[0].weight.shape[0]):
            raise InputError(f"{op}: residual has shape {tuple(residual.shape)}; pass one projection with that result.")
        if residual.dtype != x.dtype:
            return (_project_op(x, None, norm, layers[0], None, None)[0] + residual,)
    results: list[Tensor] = []
    for start in range(0, len(layers), _LAYERS_IN_A_LAUNCH):
        second, third, *_ = *layers[start + 1 :], None, None
        results += _project_op(x, residual, norm, layers[start], second, third)
    return tuple(results)


def project_gated(
    x: Tensor, gate: Projection, up: Projection, activation: str = "silu", *, norm: Norm | None = None
) -> Tensor:
    """`activation(gate(x)) * up(x)` in one launch. The other arguments are those of `project`."""
    op = "project_gated"
    refuse_gradients(op, x, gate, up, norm)
    check_activation(op, activation)
    x, norm, (gate_layer, up_layer) = _checked(op, x, (gate, up), norm)
    if gate.weight.shape[0] != up.weight.shape[0]:
        raise InputError(f"{op}: gate has {gate.weight.shape[0]} outputs and up {up.weight.shape[0]}; pass two alike.")
    return _gated_op(x, norm, gate_layer, up_layer, activation)


def project_formula(
    x: Tensor, projections: Sequence[Projection], *, norm: Norm | None = None, residual: Tensor | None = None
) -> tuple[Tensor, ...]:
    x, results = x if norm is None else norm.formula(x), []
    for weight, bias, adapter in projections:
        y = functional.linear(x, weight if isinstance(weight, Tensor) else weight.dequantized(x.dtype), bias)
        if adapter is not None:
            low = functional.linear(x.to(adapter.down.dtype), adapter.down)
            y = (y + adapter.scale * functional.linear(low, adapter.up)).to(y.dtype)
        results.append(y if residual is None else y + residual)
    return tuple(results)


def project_gated_formula(
    x: Tensor, gate: Projection, up: Projection, activation: str = "silu", *, norm: Norm | None = None
) -> Tensor:
    gates, ups = project_formula(x, (gate, up), norm=norm)
    return ACTIVATIONS[activation].formula(gates) * ups


class _Layer(NamedTuple):
    """A projection as an operator's argument, which must have one type. It has one of the two weights."""

    dense: Tensor | None
    quantized: Weight4bit | None
    bias: Tensor | None
    adapter: Adapter | None

    def projection(self) -> Projection:
        weight = self.quantized or self.dense
        assert weight is not None
        return Projection(weight, self.bias, self.adapter)


def _checked(
    op: str, x: Tensor, projections: Sequence[Projection], norm: Norm | None
) -> tuple[Tensor, Norm | None, list[_Layer]]:
    """The input in the products' dtype, the norm unless it had to be applied for that, and the layers."""
    check_float(op, "x", x)
    last_size(op, "x", x)
    if norm is not None:
        norm = norm.checked(op, x)
        if autocast.is_on(x) or not norm.keeps_dtype(x):
            x, norm = norm.apply(x), None
    x = autocast.operand(x)
    return x, norm, [_checked_layer(op, x, each) for each in projections]


def _checked_layer(op: str, x: Tensor, projection: Projection) -> _Layer:
    weight, bias, adapter = projection
    if isinstance(weight, Weight4bit):
        check_tensor(op, "weight", weight.packed, x)
    else:
        check_float(op, "weight", weight, x)
        weight = autocast.operand(weight)
        if weight.dtype != x.dtype:
            raise InputTypeError(f"{op}: weight is {weight.dtype} but x is {x.dtype}; convert one, or use autocast.")
    shape, depth = tuple(weight.shape), x.shape[-1]
    if len(shape) != 2 or shape[1] != depth:
        raise InputError(
            f"{op}: weight has shape {shape} and x has {tuple(x.shape)}; pass one of shape (outputs, {depth})."
        )
    check_vector(op, "bias", bias, shape[0], x)
    if adapter is not None:
        down, up, scale, dropout = adapter
        check_float(op, "an adapter's matrix", down, x)
        check_float(op, "an adapter's matrix", up, x)
        if down.dim() != 2 or down.shape[1] != depth or up.shape != (shape[0], down.shape[0]) or dropout:
            raise InputError(
                f"{op}: an adapter has shapes {tuple(down.shape)} and {tuple(up.shape)}, and dropout {dropout}; "
                f"pass (rank, {depth}) and ({shape[0]}, rank), with no dropout."
            )
        adapter = Adapter(down, up, number(op, "an adapter's scale", scale), 0.0)
    return (
        _Layer(None, weight, bias, adapter) if isinstance(weight, Weight4bit) else _Layer(weight, None, bias, adapter)
    )


def _allocate(x: Tensor, residual: Tensor | None, norm: Norm | None, *layers: _Layer | None) -> list[Tensor]:
    return [launch.empty_result(x, layer.projection()) for layer in layers if layer]


def _project(
    x: Tensor, residual: Tensor | None, norm: Norm | None, first: _Layer, second: _Layer | None, third: _Layer | None
) -> list[Tensor]:
    return launch.project(x, [layer.projection() for layer in (first, second, third) if layer], norm, residual)


def _allocate_gated(x: Tensor, norm: Norm | None, gate: _Layer, up: _Layer, activation: str) -> Tensor:
    return launch.empty_result(x, gate.projection())


def _gated(x: Tensor, norm: Norm | None, gate: _Layer, up: _Layer, activation: str) -> Tensor:
    return launch.project_gated(x, gate.projection(), up.projection(), activation, norm)


_project_op = define("project", _project, _allocate)
_gated_op = define("project_gated", _gated, _allocate_gated)
