"""PyTorch's side of a capture: its own kernels would run at once, and its allocator would reuse recorded memory."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from xpu_core import LaunchError


class OnlyTritonLaunches(TorchDispatchMode):
    """Lets through allocations, views and operators that are not PyTorch's own, and puts their tensors in `kept`."""

    def __init__(self, device_type: str, kept: list[object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device_type, self._kept = device_type, kept

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = tree_leaves((args, kwargs))
        if not any(self._is_on_device(value) for value in given):
            return operator(*args, **kwargs)
        with self:  # `contiguous` and `reshape` count as views, and may copy
            result = operator.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if operator.namespace != "aten":
            with self:  # what it calls in turn must be seen too
                keys = torch.DispatchKeySet(getattr(torch.DispatchKey, self._device_type.upper()))
                result = operator.redispatch(keys, *args, **kwargs)
        elif operator.is_view or "empty" in operator.name() or operator is torch.ops.aten._unsafe_view.default:
            result = operator(*args, **kwargs)
        else:
            raise LaunchError(
                f"PyTorch's {operator.name()} cannot be recorded in a command list. Run it outside capture(), and "
                "give the fused ops contiguous tensors of one dtype"
            )
        tensors = (value for value in (*given, *tree_leaves(result)) if isinstance(value, torch.Tensor))
        self._kept += (tensor.untyped_storage() for tensor in tensors)
        return result

    def _is_on_device(self, value: object) -> bool:
        device = value.device if isinstance(value, torch.Tensor) else value
        return isinstance(device, torch.device) and device.type == self._device_type
