"""Turns a function that launches kernels into a PyTorch operator."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._errors import UnsupportedError

_Run = TypeVar("_Run", bound=Callable[..., Any])
_PLAIN = (Tensor, torch.nn.Parameter)


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors in ordinary eager mode, where nothing needs to see an operator call."""
    if torch.compiler.is_compiling():
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_meta or tensor.is_neg()):
            return False
    return not (
        torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    )


def define(
    name: str,
    run: _Run,
    allocate: Callable[..., Any],
    tensors: int,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> _Run:
    """Register `run` as `torch.ops.xpu_core_kernels.<name>`, and return a function that calls it by the shortest way.

    The dispatcher costs several times a small kernel's launch, so plain eager calls go around it. Both ways share
    `run`, `save` and `backward`.

    Args:
        name: The operator's name.
        run: Computes the outputs. Its annotations give the schema.
        allocate: Takes the same arguments and returns the outputs uninitialised.
        tensors: How many of the leading arguments are tensors or None.
        save: `save(ctx, inputs, output)` keeps what `backward` needs.
        backward: `backward(ctx, *grads)` returns the gradients of the leading arguments.
    """
    definition = torch.library.custom_op(f"xpu_core_kernels::{name}", run, mutates_args=())
    definition.register_fake(allocate)
    registered = getattr(torch.ops.xpu_core_kernels, name).default
    recorded: Callable[..., Any] = run

    if save is not None and backward is not None:

        def differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            if torch.is_grad_enabled():
                raise UnsupportedError(
                    f"{name} has first derivatives only; use its PyTorch formula where you need create_graph=True."
                )
            leading = backward(ctx, *grads)
            return (*leading, *[None] * (len(ctx.needs_input_grad) - len(leading)))

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = run(*inputs)
            save(ctx, inputs, output)
            return output

        definition.register_autograd(differentiate, setup_context=save)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
        function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
        # `Function.apply` only adds Python for functorch, whose calls take the registered way.
        recorded = super(torch.autograd.Function, function).apply  # type: ignore[attr-defined]

    def call(*inputs: Any) -> Any:
        leading = inputs[:tensors]
        if not is_plain(*leading):
            return registered(*inputs)
        # Forward-mode tangents would be dropped silently by `run`; autograd refuses them aloud.
        if forward_ad._current_level >= 0:
            return recorded(*inputs)
        if torch.is_grad_enabled():
            for tensor in leading:
                if tensor is not None and tensor.requires_grad:
                    return recorded(*inputs)
        return run(*inputs)

    return cast("_Run", call)
