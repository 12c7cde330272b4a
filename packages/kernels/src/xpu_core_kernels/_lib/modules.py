"""Tests of whether an op may use a module's parameters directly, without calling the module."""

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as every_module

from xpu_core_kernels._lib.origins import home_of, is_pytorchs


def has_own_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_backward_pre_hooks
        or every_module._global_backward_hooks
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs a hook: its own, or one that is registered for all modules."""
    return has_own_hooks(module) or has_global_hooks()


def is_untouched(module: nn.Module) -> bool:
    """Whether calling the module runs the `forward` that its class was written with, and nothing else."""
    return (
        "forward" not in module.__dict__
        and not has_hooks(module)
        and home_of(type(module).forward) == type(module).__module__
    )


def has_linear_forward(layer: nn.Module) -> bool:
    """Whether the layer's `forward` is PyTorch's own, unpatched, `nn.Linear.forward`."""
    forward = type(layer).forward
    return forward is nn.Linear.forward and is_pytorchs(forward) and is_pytorchs(functional.linear)


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether the layer is only its weight and bias: no adapter, quantiser, hook or sharding of its own."""
    return (
        type(layer) is nn.Linear
        and type(layer.weight) in (nn.Parameter, Tensor)
        and is_untouched(layer)
        and is_pytorchs(functional.linear)
    )
