"""Rotary position embedding."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from xpu_core_kernels._lib.checks import check_float, common_shape
from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._lib.layout import ceil_div, vector_size
from xpu_core_kernels._lib.operator import define
from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._lib.tiles import Budget, Tiling
from xpu_core_kernels._ops.embeddings.rope.kernels import rope_rotate

_ROPE = Tiling(
    cuda=lambda gpu: [Budget(8, 1, 1)], intel=lambda gpu: gpu.stacked_rows(2), cpu=Budget(4, 1, 1, min_columns=32)
)


@public
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for `q` and for `k`, as Hugging Face's `apply_rotary_pos_emb` computes it.

    Args:
        q: (batch, heads, sequence, head size).
        k: The same, with its own number of heads.
        cos: (batch, sequence, head size), where sizes of 1 broadcast.
        sin: Like `cos`.
    """
    check_float("rope", "q", q)
    check_float("rope", "k", k, q)
    check_float("rope", "cos", cos, q)
    check_float("rope", "sin", sin, q)
    q_shape, k_shape, table = q.shape, k.shape, cos.shape
    if len(q_shape) != 4 or len(k_shape) != 4 or len(table) != 3 or sin.dim() != 3:
        raise InputError(
            f"rope: q, k, cos and sin have shapes {[tuple(each.shape) for each in (q, k, cos, sin)]}; pass q and k as "
            "(batch, heads, sequence, head size), and cos and sin as (batch or 1, sequence, head size)."
        )
    batch, _, length, size = q_shape
    if (
        (k_shape[0], k_shape[2], k_shape[3]) == (batch, length, size)
        and sin.shape == table
        and (table[0] == 1 or table[0] == batch)
        and (table[1], table[2]) == (length, size)
    ):
        return _rope_op(q, k, cos, sin, _result_dtype(q, cos, sin), _result_dtype(k, cos, sin), False)
    return _rotate_broadcast("q", q, cos, sin), _rotate_broadcast("k", k, cos, sin)


@public
class RoPE(nn.Module):
    """`rope`."""

    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rope(q, k, cos, sin)


@formula_of("rope")
def _rope_formula(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        half = x.shape[-1] // 2
        return x * cos[:, None] + torch.cat((-x[..., half:], x[..., :half]), -1) * sin[:, None]

    return rotate(q), rotate(k)


def _result_dtype(x: Tensor, cos: Tensor, sin: Tensor) -> torch.dtype:
    return x.dtype if x.dtype == cos.dtype == sin.dtype else torch.float32


def _rotate_broadcast(name: str, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate `x` alone, after broadcasting it and the tables against each other."""
    shape = common_shape("rope", f"{name}, cos and sin", x.shape, cos.unsqueeze(1).shape, sin.unsqueeze(1).shape)
    if shape[3] != x.shape[3]:
        raise InputError(f"rope: {name} has head size {x.shape[3]} but the tables have {shape[3]}; make them equal.")
    table = (shape[0], shape[2], shape[3])
    dtype = _result_dtype(x, cos, sin)
    x = x.expand(shape)
    return _rope_op(x, x.detach()[:, :0], cos.expand(table), sin.expand(table), dtype, dtype, False)[0]


def _result_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Dense, and with a token's heads side by side if the input has them so, as projections give them."""
    _, heads, length, size = shape
    if strides[1] < strides[2]:
        return length * heads * size, size, heads * size, 1
    return length * heads * size, length * size, size, 1


def _allocate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_dtype: torch.dtype, k_dtype: torch.dtype, inverse: bool
) -> tuple[Tensor, Tensor]:
    q, k = (x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format) for x in (q, k))
    return (
        q.new_empty_strided(q.shape, _result_strides(q.shape, q.stride()), dtype=q_dtype),
        k.new_empty_strided(k.shape, _result_strides(k.shape, k.stride()), dtype=k_dtype),
    )


@functools.lru_cache(maxsize=64)
def _geometry(
    q_shape: torch.Size, k_shape: torch.Size, q_in: tuple[int, ...], k_in: tuple[int, ...], table: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], int]:
    """The strides of both results, the kernel's scalars and its vector size. Every layer of a model asks the same."""
    _, q_heads, length, size = q_shape
    q_out, k_out = _result_strides(q_shape, q_in), _result_strides(k_shape, k_in)
    strides = q_in[:3] + k_in[:3] + q_out[:3] + k_out[:3] + table
    sizes = functools.reduce(operator.or_, strides, size | size // 2)
    return q_out, k_out, (length, size, q_heads, k_shape[1], *strides), vector_size(sizes)


def _forward(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_dtype: torch.dtype, k_dtype: torch.dtype, inverse: bool
) -> tuple[Tensor, Tensor]:
    q_shape, k_shape, q_in, k_in, table = q.shape, k.shape, q.stride(), k.stride(), cos.stride()
    batch, q_heads, length, size = q_shape
    if not batch * (q_heads + k_shape[1]) * length * size:
        return _allocate(q, k, cos, sin, q_dtype, k_dtype, inverse)
    if q_in[3] != 1 or k_in[3] != 1:
        q, k = (x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format) for x in (q, k))
        q_in, k_in = q.stride(), k.stride()
    if table[2] != 1 or table != sin.stride():
        cos, sin = (each.clone(memory_format=torch.contiguous_format) for each in (cos, sin))
        table = cos.stride()
    table = (table[0] if cos.size(0) > 1 else 0, table[1])
    q_strides, k_strides, scalars, vector = _geometry(q_shape, k_shape, q_in, k_in, table)
    q_out, k_out = _empty(q, q_in, q_strides, q_dtype), _empty(k, k_in, k_strides, k_dtype)
    half = (size + 1) // 2
    device = device_of(q)
    tile = device.tile(_ROPE, half, q.itemsize, vector)
    tiles = ceil_div(q_heads, tile.rows) + ceil_div(k_shape[1], tile.rows)
    device.launch(
        rope_rotate,
        batch * length * tiles * ceil_div(half, tile.columns),
        tile,
        (q, k, cos, sin, q_out, k_out),
        scalars,
        (inverse, size % 2 == 1, tile.rows, tile.columns, vector),
    )
    return q_out, k_out


def _empty(like: Tensor, like_strides: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if strides == like_strides and dtype is like.dtype:
        return torch.empty_like(like)  # The same, in half the time.
    return like.new_empty_strided(like.shape, strides, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, cos, sin, _, _, inverse = inputs
    if cos.requires_grad or sin.requires_grad:
        ctx.save_for_backward(cos, sin, q, k)
    else:
        ctx.save_for_backward(cos, sin)
        if not (q.requires_grad and k.requires_grad):
            ctx.mark_non_differentiable(output[1] if q.requires_grad else output[0])
    ctx.options = (q.dtype, k.dtype, inverse)


def _backward(ctx: Any, dq_out: Tensor, dk_out: Tensor) -> tuple[Tensor | None, ...]:
    cos, sin, *inputs = ctx.saved_tensors
    q_dtype, k_dtype, inverse = ctx.options
    dq, dk = _rope_op(dq_out, dk_out, cos, sin, q_dtype, k_dtype, not inverse)
    if not inputs:
        return dq, dk
    # Learnt tables are rare, so PyTorch's own ops give their gradients.
    dcos = dsin = torch.zeros_like(cos, dtype=torch.float32)
    for x, grad in zip(inputs, (dq_out, dk_out), strict=True):
        x, grad = (grad.float(), x.float()) if inverse else (x.float(), grad.float())
        half = x.shape[-1] // 2
        dcos = dcos + (grad * x).sum(1).sum_to_size(cos.shape)
        dsin = dsin + (grad * torch.cat((-x[..., half:], x[..., :half]), -1)).sum(1).sum_to_size(cos.shape)
    return dq, dk, dcos.to(cos.dtype), dsin.to(sin.dtype)


_rope_op = define("rope", _forward, _allocate, 4, _save, _backward)
