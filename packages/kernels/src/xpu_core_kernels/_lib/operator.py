"""Turns a function that launches kernels into a PyTorch operator."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling, is_dynamo_compiling

from xpu_core_kernels._lib.device import activate_for_graph
from xpu_core_kernels._lib.errors import UnsupportedError

_Inputs = ParamSpec("_Inputs")
_Output = TypeVar("_Output")
_Function = Callable[..., Any]
_PLAIN = (Tensor, torch.nn.Parameter)


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors in ordinary eager mode, where nothing needs to see an operator call."""
    if is_compiling():
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_meta or tensor.is_neg()):
            return False
    return not (_len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing())


def refuse_second_derivative(name: str) -> None:
    """For the start of a backward pass."""
    if torch.is_grad_enabled():
        raise UnsupportedError(
            f"{name} has first derivatives only; use its PyTorch formula where you need create_graph=True."
        )


@overload
def define(
    name: str, run: Callable[_Inputs, _Output], allocate: _Function, tensors: int, *gradient: _Function
) -> Callable[_Inputs, _Output]: ...
@overload
def define(
    name: str, run: Callable[_Inputs, Any], allocate: _Function, tensors: int, *gradient: _Function, first_only: bool
) -> Callable[_Inputs, Tensor]: ...
def define(
    name: str,
    run: _Function,
    allocate: _Function,
    tensors: int,
    *gradient: _Function,
    first_only: bool = False,
) -> _Function:
    """Register `run` as `torch.ops.xpu_core_kernels.<name>`, and return a function that calls it at the least cost.

    The dispatcher costs several times a small kernel's launch, so plain eager calls go around it. Both paths share
    `run`, `save` and `backward`.

    Args:
        name: The operator's name.
        run: Computes the outputs. Its annotations give the schema.
        allocate: Takes the same arguments and returns the outputs uninitialised.
        tensors: How many of the leading arguments are tensors or None.
        gradient: Nothing, or `save(ctx, inputs, output)` and `backward(ctx, *grads)`, which returns the gradients of
            the leading arguments.
        first_only: The outputs after the first are only for `save`: the caller gets none, and they have no gradients.
    """
    definition = torch.library.custom_op(f"xpu_core_kernels::{name}", run, mutates_args=())
    definition.register_fake(allocate)
    registered = getattr(torch.ops.xpu_core_kernels, name).default
    recorded = _add_gradient(definition, name, run, first_only, *gradient) if gradient else None

    def call(*inputs: Any) -> Any:
        leading = inputs[:tensors]
        if not is_plain(*leading):
            if is_dynamo_compiling():
                activate_for_graph(next(tensor for tensor in leading if tensor is not None).device)
            output = registered(*inputs)
            return output[0] if first_only else output
        if recorded is not None:
            if torch.is_grad_enabled():
                for tensor in leading:
                    if tensor is not None and tensor.requires_grad:
                        return recorded(*inputs)
            # `run` would drop forward-mode tangents silently; autograd refuses them aloud.
            if forward_ad._current_level >= 0:
                return recorded(*inputs)
        if profiler._is_profiler_enabled:  # it counts a kernel's time for the operator that launches it
            with profiler.record_function(f"xpu_core_kernels::{name}"):
                output = run(*inputs)
        else:
            output = run(*inputs)
        return output[0] if first_only else output

    return call


def _add_gradient(
    definition: Any, name: str, run: _Function, first_only: bool, save: _Function, backward: _Function
) -> Any:
    """Give the registered operator its gradient, and return `run` as an autograd function with the same one."""

    def differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative(name)
        grads = grads[:1] if first_only else grads
        leading = backward(ctx, *grads) if any(grad is not None for grad in grads) else ()
        return (*leading, *[None] * (len(ctx.needs_input_grad) - len(leading)))

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        save(ctx, inputs, output)
        if first_only:
            ctx.mark_non_differentiable(*output[1:])
            ctx.set_materialize_grads(False)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = run(*inputs)
        save(ctx, inputs, output)
        return output[0] if first_only else output

    definition.register_autograd(differentiate, setup_context=setup_context)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    # `Function.apply` only adds Python for functorch, whose calls take the registered operator.
    return super(torch.autograd.Function, function).apply
