"""Operators for which a GPU keeps other tensors than the CPU does, or which the CPU lacks."""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from xpu_core_cpu._emulation import autocast
from xpu_core_cpu._emulation.memory import allocator
from xpu_core_cpu._emulation.places import GPU, is_wrapper, put

#: Matrix products. With `out_dtype`, they exist only on GPUs.
_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm"})
_HALVES = (torch.float16, torch.bfloat16)
#: The CPU lacks 16-bit kernels for some layers that have them on a GPU.
_LACKS_HALVES = re.compile(r"^\w*(pool|_pad|grid_sampler|upsample|conv).*not implemented for '?(Half|BFloat16)")
#: With fewer rows, converting a weight to float32 takes longer than the product.
_MIN_ROWS = 4
_ATTENTION_NOTE = (
    "The peak memory assumes fused attention. In training, PyTorch on an Intel GPU may store the attention scores "
    "instead: with a mask, in float32, or on chips other than Battlemage and Max. To see that peak, run the model "
    "under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
)


def run(op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> Any:
    """Compute an operator for the GPU."""
    if name in _PRODUCTS:
        return _product(op, args, kwargs, tensors)
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        if not _LACKS_HALVES.search(f"{name} {error}") or op._schema.is_mutable:
            raise
    dtype = next(each.dtype for each in tensors if each.dtype in _HALVES)
    wide = tree_map_only(Tensor, lambda each: each.float() if each.dtype == dtype else each, args)
    return tree_map_only(Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, op(*wide, **kwargs))


def _product(op: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> Any:
    """Multiply 16-bit matrices in float32 and round once, as a GPU does. Most CPUs are many times faster that way."""
    operands = [each for each in args if isinstance(each, Tensor)]
    left, right = operands[-2:]
    has_dtype, out = isinstance(args[-1], torch.dtype), kwargs.get("out")
    dtype = args[-1] if has_dtype else left.dtype
    is_usual = left.dtype == right.dtype and all(
        each.layout is torch.strided and not is_wrapper(each) for each in tensors
    )
    if not has_dtype:
        is_usual = is_usual and dtype in _HALVES and all(each.dtype == dtype for each in tensors)
        is_usual = is_usual and left.dim() > 1 and left.shape[-2] >= _MIN_ROWS
    if not is_usual or dtype not in (left.dtype, torch.float32) or left.dtype not in (*_HALVES, torch.float32):
        return op(*args, **kwargs)
    scales = {name: value for name, value in kwargs.items() if name != "out"}
    result = op.overloadpacket.default(*(each.float() for each in operands), **scales)
    return result.to(dtype) if out is None else out.resize_(result.shape).copy_(result)


class _Fused(torch.autograd.Function):
    """A formula that is one kernel on a GPU. It keeps no intermediate results, so backward computes them again."""

    @staticmethod
    def forward(ctx: Any, formula: Callable[..., Tensor], keeps_result: bool, *inputs: Tensor | None) -> Tensor:
        ctx.formula, ctx.count, ctx.random_state = formula, len(inputs), torch.default_generator.get_state()
        with torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
            result = formula(*inputs)
        put(result, GPU)
        ctx.save_for_backward(*inputs, *[result] * keeps_result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs, is_nested = ctx.saved_tensors[: ctx.count], ctx.needs_input_grad[2:], torch.is_grad_enabled()
        state = torch.default_generator.get_state()
        with torch._C.DisableTorchFunction():
            with (
                torch._C._DisableTorchDispatch(),
                torch._C._DisableAutocast(),
                torch.enable_grad(),
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda each: each),  # and not the program's
            ):
                inputs = [each if each is None else each.view_as(each) for each in saved]  # one may be given twice
                torch.default_generator.set_state(ctx.random_state)
                result = ctx.formula(*inputs)
                torch.default_generator.set_state(state)
                wanted: list[Any] = [each for each, need in zip(inputs, needs, strict=True) if need]
                found = list(torch.autograd.grad(result, wanted, gradient, create_graph=is_nested))
            for each in found:
                put(each, GPU)
        return None, None, *(found.pop(0) if need else None for need in needs)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """A GPU keeps a mask of bytes, where the CPU keeps one in the input's type."""
    if not training or inplace or not 0 < p < 1 or not input.numel():
        return NotImplemented
    return torch.native_dropout(input, p, True)[0]


def _rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: Any = None) -> Any:
    input, weight = autocast.cast_as_for("rms_norm", [input, weight])
    return _Fused.apply(lambda x, scale: torch.rms_norm(x, normalized_shape, scale, eps), False, input, weight)  # type: ignore[no-untyped-call]


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **options: Any
) -> Any:
    """A GPU's fused kernels never store the scores. The CPU's do with dropout, or with a mask that needs a gradient."""
    query, key, value, mask = autocast.cast_as_for("scaled_dot_product_attention", [query, key, value, attn_mask])
    dtype, flags = query.dtype, torch.backends.cuda  # these flags are for all devices
    is_enabled = flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled() or flags.cudnn_sdp_enabled()
    is_regular = all(each.dim() == 4 and each.dtype == dtype and not each.is_nested for each in (query, key, value))
    if not is_enabled or not is_regular or (mask is not None and mask.dtype not in (torch.bool, torch.float32, dtype)):
        return NotImplemented
    attend: Any = functional.scaled_dot_product_attention
    if dtype not in _HALVES and (dtype != torch.float32 or query.shape[1] != key.shape[1]):
        with sdpa_kernel(SDPBackend.MATH):  # no fused kernel takes float64, or grouped heads in float32
            return attend(query, key, value, mask, *args, **options)
    card = allocator.cards[-1]
    has_flash = card.properties["has_subgroup_2d_block_io"] and not card.properties["is_integrated_gpu"]
    is_training = torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))
    if is_training and not (has_flash and mask is None and dtype in _HALVES):
        card.note(_ATTENTION_NOTE)
    may_ask = dtype == torch.float32 and flags.math_sdp_enabled()  # with no kernel to choose, it raises
    if may_ask and torch._fused_sdp_choice(query, key, value, mask, *args, **options) != SDPBackend.MATH.value:
        return NotImplemented  # the CPU's fused kernel keeps the same tensors
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)

    def formula(*inputs: Tensor | None) -> Tensor:
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            result = attend(*(each if each is None else each.float() for each in inputs), *args, **options)
        return torch.empty_permuted(result.shape, (0, 2, 1, 3), dtype=dtype, device="cpu").copy_(result)

    return _Fused.apply(formula, True, query, key, value, mask)  # type: ignore[no-untyped-call]


@functools.cache
def with_inner_calls_visible(function: Any) -> Any:
    """A copy of a function of `torch.nn.functional` that runs its body under a function mode, and does not ask it."""
    names = {**function.__globals__, "has_torch_function": lambda values: False}
    return types.FunctionType(function.__code__, names, function.__name__, function.__defaults__)


#: What runs in place of a function whose tensors are all on the GPU. It may decline with `NotImplemented`.
AS_ON_A_GPU: dict[object, Callable[..., Any]] = {
    functional.dropout: _dropout,
    torch.dropout: lambda input, p, train: _dropout(input, p, train),
    functional.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
    functional.scaled_dot_product_attention: _attention,
}
