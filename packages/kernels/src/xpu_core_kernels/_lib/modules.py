"""When an op may take a module's parameters, and not call the module."""

from torch import Tensor, nn


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether it is only its weight and bias: no adapter, quantiser, hook or sharding of its own."""
    return (
        type(layer) is nn.Linear
        and type(layer.weight) in (nn.Parameter, Tensor)
        and "forward" not in layer.__dict__
        and not has_hooks(layer)
    )
