"""Stacks of experts that bitsandbytes' `replace_parameter_4bit` has quantized, with or without PEFT's adapters.

Reading such a parameter dequantizes it, and autograd would keep that copy until the backward pass. Here it keeps the
way to make the copy again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_compiling

from xpu_core_kernels._hf.memory.offload import Held
from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.operator import saved_tensor_hooks

_QUANTIZER, _ADAPTER = "bitsandbytes.nn.parametrize", "peft.tuners.lora.layer"


def has_4bit_parameters(module: nn.Module) -> bool:
    stages: Any = module._modules.get("parametrizations")
    return stages is not None and any(map(_is_repeatable, stages.values()))


def _is_repeatable(stages: Any) -> bool:
    """Whether a parametrization dequantizes and at most adds adapters. Any other may draw random numbers."""
    first, *rest = (type(stage).__module__ for stage in stages)
    return first == _QUANTIZER and all(each == _ADAPTER for each in rest)


class _View(NamedTuple):
    """What autograd holds in place of a view of a dequantized weight."""

    make: Callable[[], Tensor]
    geometry: tuple[Any, ...]


@contextlib.contextmanager
def transient_weights(module: Any, names: Sequence[str]) -> Iterator[list[Tensor]]:
    """Give the module's weights of those names. Ops inside the block do not save the 4-bit ones."""
    weights = [getattr(module, name) for name in names]
    if is_compiling() or not (torch.is_grad_enabled() and has_4bit_parameters(module)):
        yield weights
        return
    weights, makers = [autocast.operand(weight) for weight in weights], {}
    for name, weight in zip(names, weights, strict=True):
        if name in module.parametrizations and _is_repeatable(stages := module.parametrizations[name]):
            make = functools.partial(_weight, stages.original, list(stages), weight.dtype, _autocast_of(weight))
            makers[weight.untyped_storage().data_ptr()] = make
    # Only the innermost hooks run, so pass all else on to those of a checkpoint.
    outer_pack, outer_unpack = saved_tensor_hooks() or (Held, Held.get)

    def pack(tensor: Tensor) -> Any:
        make = makers.get(tensor.untyped_storage().data_ptr())
        return _View(make, (tensor.shape, tensor.stride(), tensor.storage_offset())) if make else outer_pack(tensor)

    def unpack(saved: Any) -> Any:
        return saved.make().as_strided(*saved.geometry) if isinstance(saved, _View) else outer_unpack(saved)

    with saved_tensors_hooks(pack, unpack):
        yield weights


def _autocast_of(x: Tensor) -> tuple[str, torch.dtype, bool]:
    return x.device.type, torch.get_autocast_dtype(x.device.type), autocast.is_on(x)


def _weight(packed: Tensor, stages: Sequence[nn.Module], dtype: torch.dtype, casting: tuple[Any, ...]) -> Tensor:
    with torch.no_grad(), torch.autocast(*casting):
        return functools.reduce(lambda weight, stage: stage(weight), stages, packed).to(dtype)
