"""What comes between a new token's projections and its attention, in one launch. Inference only."""

from typing import NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.checks import check_float
from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._lib.layout import dense, empty_dense, next_power_of_2, with_dense_rows
from xpu_core_kernels._lib.operator import define, refuse_gradients
from xpu_core_kernels._lib.public import FORMULAS
from xpu_core_kernels._lib.tiles import LANES, Tile
from xpu_core_kernels._ops.attention.append.kernels import cache_append
from xpu_core_kernels._ops.attention.cache import check_cache, position_argument
from xpu_core_kernels._ops.norms.rms_norm import Norm


def append_to_cache(
    q: Tensor | None,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    *,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
) -> Tensor:
    """Normalise and rotate each head of `q` and `k`, write `k` and `v` to the cache, and return `q` in its own dtype.

    Args:
        q: (batch, heads, 1, head size). None stands for no heads.
        k: (batch, cache heads, 1, head size).
        v: The same, with the head size of `values`.
        keys: The cache, as `attention` takes it. Only the slot `position % capacity` changes.
        values: Likewise.
        position: Integers: the new token's position, for all sequences or for each.
        cos: (batch or 1, 1, an even size up to the head's), as for `rope`. None leaves the rotation out.
        sin: Like `cos`.
        interleaved: As for `rope`.
        q_norm: An RMS norm of each head, before the rotation.
        k_norm: Likewise.
    """
    op = "append_to_cache"
    check_float(op, "k", k)
    check_float(op, "v", v, k)
    check_cache(op, keys, values, position, k)
    batch, cache_heads, _, size = keys.shape
    if k.shape != (batch, cache_heads, 1, size) or v.shape != (batch, cache_heads, 1, values.shape[3]):
        raise InputError(
            f"{op}: k and v have shapes {tuple(k.shape)} and {tuple(v.shape)}; pass one slot of the cache."
        )
    q = k[:, :0] if q is None else q
    check_float(op, "q", q, k)
    if q.dim() != 4 or (q.shape[0], q.shape[2], q.shape[3]) != (batch, 1, size):
        raise InputError(f"{op}: q has shape {tuple(q.shape)}; pass ({batch}, heads, 1, {size}).")
    if any(cache.stride(3) != 1 and cache.shape[3] > 1 for cache in (keys, values)):
        raise InputError(f"{op}: the cache's last dimension has gaps; allocate it with each head's elements together.")
    tables = None if cos is None and sin is None else _checked_tables(op, cos, sin, bool(interleaved), k)
    q_norm, k_norm = q_norm and q_norm.checked(op, q), k_norm and k_norm.checked(op, k)
    refuse_gradients(op, q, k, v, keys, values, tables, q_norm, k_norm)
    return _append_op(q, k, v, keys, values, position, tables, q_norm, k_norm)


def append_formula(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    *,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
) -> Tensor:
    dtype = q.dtype
    q, k = q if q_norm is None else q_norm.formula(q), k if k_norm is None else k_norm.formula(k)
    if cos is not None:
        q, k = FORMULAS["rope"](q, k, cos, sin, interleaved=interleaved)
    sequences, slots = torch.arange(len(k), device=k.device), position.long().reshape(-1) % keys.shape[2]
    keys[sequences, :, slots], values[sequences, :, slots] = k[:, :, 0].to(keys.dtype), v[:, :, 0].to(values.dtype)
    return q.to(dtype)


class _Tables(NamedTuple):
    cos: Tensor
    sin: Tensor
    interleaved: bool


def _checked_tables(op: str, cos: Tensor | None, sin: Tensor | None, interleaved: bool, k: Tensor) -> _Tables:
    if cos is None or sin is None:
        raise InputError(f"{op}: only one of cos and sin is given; pass both or neither.")
    check_float(op, "cos", cos, k)
    check_float(op, "sin", sin, k)
    batch, _, _, size = k.shape
    shape = cos.shape
    if sin.shape != shape or shape[:-1] not in ((1, 1), (batch, 1)) or shape[-1] % 2 or not 0 < shape[-1] <= size:
        raise InputError(
            f"{op}: cos and sin have shapes {tuple(shape)} and {tuple(sin.shape)}; "
            f"pass both as ({batch} or 1, 1, an even size up to {size})."
        )
    return _Tables(cos, sin, interleaved)


def _allocate(q: Tensor, *rest: object) -> Tensor:
    return empty_dense(q, q.dtype)


def _append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    tables: _Tables | None,
    q_norm: Norm | None,
    k_norm: Norm | None,
) -> Tensor:
    q_out, (batch, cache_heads, capacity, size), heads = _allocate(q), keys.shape, q.shape[1]
    if not batch:
        return q_out
    cos, sin, interleaved = tables or (None, None, False)
    rotated = 0 if cos is None else cos.shape[-1]
    table_stride = rotated if cos is not None and len(cos) > 1 else 0
    q, k, v = with_dense_rows(q), with_dense_rows(k), with_dense_rows(v)
    position, position_stride = position_argument(position)
    norms = (norm and norm.as_argument() for norm in (q_norm, k_norm))
    strides = [each.stride(dim) for each in (q, k, v) for dim in (0, 1)] + [*keys.stride()[:-1], *values.stride()[:-1]]
    columns = max(next_power_of_2(max(size, values.shape[3])), LANES)
    device_of(k).launch(
        cache_append,
        batch * (heads + cache_heads),
        Tile(1, columns, min(max(columns // (2 * LANES), 1), 16), whole_rows=True),
        (q, k, v, dense(cos), dense(sin), *norms, position, q_out, keys, values),
        (heads, cache_heads, capacity, position_stride, table_stride, *strides),
        (size, values.shape[3], rotated, interleaved, columns),
    )
    return q_out


_append_op = define("append_to_cache", _append, _allocate, mutates=("keys", "values"))
