"""Stacks of experts that bitsandbytes' `replace_parameter_4bit` has quantized, with or without PEFT's adapters.

Reading such a parameter dequantizes it, and autograd would keep that copy until the backward pass. Here it keeps the
way to make the copy again. Large stacks without adapters are never dequantized whole, but a few experts at a time.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint

from xpu_core_kernels._hf.leaves import tracing
from xpu_core_kernels._hf.memory.offload import Held
from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.modules import has_hooks
from xpu_core_kernels._lib.operator import saved_tensor_hooks

_QUANTIZER, _ADAPTER = "bitsandbytes.nn.parametrize", "peft.tuners.lora.layer"
_PART_BYTES = 256 * 2**20
"""About the most that is dequantized at a time. Each part costs a pass over the tokens' results."""


def has_4bit_parameters(module: nn.Module) -> bool:
    stages: Any = module._modules.get("parametrizations")
    return stages is not None and any(map(_is_repeatable, stages.values()))


def _is_repeatable(stages: Any) -> bool:
    """Whether a parametrization dequantizes and at most adds adapters. Any other may draw random numbers."""
    first, *rest = (type(stage).__module__ for stage in stages)
    return first == _QUANTIZER and all(each == _ADAPTER for each in rest)


class Stack(NamedTuple):
    """A stack of experts that is only 4 bits, with no adapter or hook."""

    packed: Tensor
    state: Any

    @property
    def expert_size(self) -> int:
        return math.prod(self.state.shape[1:])

    def dequantized(self, first: int, count: int) -> Tensor:
        library, state = sys.modules["bitsandbytes.functional"], self.state
        scales = (
            library.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        )
        start, end = first * self.expert_size, (first + count) * self.expert_size
        scales = scales[start // state.blocksize : end // state.blocksize].float()
        shape = torch.Size((count, *state.shape[1:]))
        part = library.QuantState(scales, shape, state.code, state.blocksize, state.quant_type, state.dtype)
        return library.dequantize_4bit(self.packed[start // 2 : end // 2], part)  # type: ignore[no-any-return]


def stack_of(module: Any, name: str) -> Stack | None:
    """None also where experts do not begin with a block of their own, and where a graph is being made."""
    if is_compiling() or tracing.is_on or name not in module._modules.get("parametrizations", ()):
        return None
    first, *rest = stages = module.parametrizations[name]
    if rest or type(first).__module__ != _QUANTIZER or has_hooks(stages) or has_hooks(first):
        return None
    stack = Stack(stages.original, first.quant_state)
    is_usual = stack.packed.dtype == torch.uint8 and stack.packed.shape[1:] == (1,)
    return stack if is_usual and not stack.expert_size % stack.state.blocksize else None


def in_parts(
    module: Any, names: Sequence[str], mix: Callable[..., Tensor], x: Tensor, ids: Tensor, shares: Tensor
) -> Tensor:
    """`mix(x, *weights, ids, shares)`, which is `moe`, for the module's weights of those names."""
    stacks = [stack for name in names if (stack := stack_of(module, name))]
    expert_bytes = sum(stack.expert_size * stack.state.dtype.itemsize for stack in stacks)
    if len(stacks) < len(names) or (total := stacks[0].state.shape[0]) * expert_bytes <= _PART_BYTES:
        with _transient_weights(module, names) as weights:
            return mix(x, *weights, ids, shares)

    def mix_part(first: int, count: int, wide: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        # An id of `count` adds nothing, and one that is out of range stays so.
        own = torch.where((first <= ids) & (ids < first + count), ids - first, count).where(
            (ids >= 0) & (ids <= total), -1
        )
        return mix(wide.to(dtype), *(stack.dequantized(first, count) for stack in stacks), own, shares)

    # The parts and their gradients are added in float32. The backward pass dequantizes each again.
    step, dtype, wide, ids = max(_PART_BYTES // expert_bytes, 1), x.dtype, x.float(), ids.long()
    result = torch.zeros_like(wide)
    for first in range(0, total, step):
        part = first, min(step, total - first), wide, ids, shares
        result = result + checkpoint(mix_part, *part, use_reentrant=False, preserve_rng_state=False)
    return result.to(dtype)


class _View(NamedTuple):
    """What autograd holds in place of a view of a dequantized weight."""

    make: Callable[[], Tensor]
    geometry: tuple[Any, ...]


@contextlib.contextmanager
def _transient_weights(module: Any, names: Sequence[str]) -> Iterator[list[Tensor]]:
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
