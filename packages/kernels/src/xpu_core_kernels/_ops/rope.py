"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

from .._checks import check_float, common_shape
from .._device import device_of
from .._errors import InputError
from .._layout import ceil_div, vector_size
from .._operator import define
from .._triton.rope import rope_rotate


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


def _empty(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Room for a result, in the order of `like` if that has a token's heads side by side, as projections give them."""
    batch, heads, length, size = like.shape
    _, head_stride, position_stride, _ = like.stride()
    if head_stride < position_stride:
        strides = (length * heads * size, size, heads * size, 1)
    else:
        strides = (length * heads * size, length * size, size, 1)
    return torch.empty_strided((batch, heads, length, size), strides, dtype=dtype, device=like.device)


def _allocate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_dtype: torch.dtype, k_dtype: torch.dtype, inverse: bool
) -> tuple[Tensor, Tensor]:
    return _empty(q, q_dtype), _empty(k, k_dtype)


def _forward(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_dtype: torch.dtype, k_dtype: torch.dtype, inverse: bool
) -> tuple[Tensor, Tensor]:
    q_out, k_out = _empty(q, q_dtype), _empty(k, k_dtype)
    batch, q_heads, length, size = q.shape
    k_heads = k.shape[1]
    if not batch * (q_heads + k_heads) * length * size:
        return q_out, k_out
    if q.stride(3) != 1 or k.stride(3) != 1:
        q, k = q.contiguous(), k.contiguous()
    if cos.stride(2) != 1 or cos.stride() != sin.stride():
        cos, sin = (table.clone(memory_format=torch.contiguous_format) for table in (cos, sin))
    table_strides = (cos.stride(0) if cos.shape[0] > 1 else 0, cos.stride(1))
    strides = q.stride()[:3] + k.stride()[:3] + q_out.stride()[:3] + k_out.stride()[:3] + table_strides
    half = (size + 1) // 2
    sizes = half | size
    for stride in strides:
        sizes |= stride
    device = device_of(q)
    tile = device.tile("rope", half, q.itemsize)
    tiles = ceil_div(q_heads, tile.rows) + ceil_div(k_heads, tile.rows)
    device.launch(
        rope_rotate,
        batch * length * tiles * ceil_div(half, tile.columns),
        tile.warps,
        (q, k, cos, sin, q_out, k_out),
        (length, size, q_heads, k_heads, *strides),
        (inverse, size % 2 == 1, tile.rows, tile.columns, vector_size(sizes)),
    )
    return q_out, k_out


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, cos, sin, _, _, inverse = inputs
    if cos.requires_grad or sin.requires_grad:
        ctx.save_for_backward(cos, sin, q, k)
    else:
        ctx.save_for_backward(cos, sin)
        for x, rotated in zip((q, k), output, strict=True):
            if not x.requires_grad:
                ctx.mark_non_differentiable(rotated)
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
