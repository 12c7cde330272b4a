"""Rotary position embedding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from xpu_core_kernels._lib.checks import check_float, common_shape
from xpu_core_kernels._lib.errors import InputError, InputTypeError
from xpu_core_kernels._lib.holders import is_private_gradient
from xpu_core_kernels._lib.operator import define, is_plain, refuse_second_derivative
from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._lib.sharding import has_dtensor, on_shards
from xpu_core_kernels._lib.shortcuts import with_shortcuts
from xpu_core_kernels._ops.embeddings.rope import launch
from xpu_core_kernels._ops.embeddings.rope.launch import Rotation


@public
def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    sections: Sequence[int] | None = None,
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for `q` and for `k`, as Hugging Face's `apply_rotary_pos_emb` computes it.

    Args:
        q: (batch, heads, sequence, head size).
        k: The same, with its own number of heads, which may be 0.
        cos: (batch, sequence, size), where sizes of 1 broadcast. The first `size` elements of a head are rotated, and
            the rest stay as they are.
        sin: Like `cos`.
        interleaved: Pair the elements 2i and 2i + 1, instead of those that are half of `size` apart.
        sections: Three lengths that add up to half of `size`. `cos` and `sin` are then (3, batch, sequence, size), and
            each of their halves takes one section from each of the three in turn, as in Qwen2-VL.
        in_place: Let it overwrite `q` and `k`, and the backward pass their incoming gradients, which nothing else may
            then need. With narrow tables, that saves copying the rest of each head.
    """
    return _rope(q, k, cos, sin, interleaved, sections, _RopeInPlace if in_place else None)


def rope_of_private(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> tuple[Tensor, Tensor]:
    """`rope` for `q` and `k` that nothing else can see. Their gradients are overwritten only if that holds of them too.

    The results are laid out as `rope`'s are, since a checkpoint may get one from each in its two runs.
    """
    is_alike = launch.has_layout_of_result(q) and launch.has_layout_of_result(k)
    return _rope(q, k, cos, sin, interleaved, None, _RopeOfPrivate if is_alike else None)


@with_shortcuts(tensors=4)
def _rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, sections: Sequence[int] | None, in_place: Any
) -> tuple[Tensor, Tensor]:
    """`in_place` is None, or the autograd function that overwrites `q` and `k`."""
    if has_dtensor(q, k, cos, sin):
        return _rotate_shards(q, cos, sin, interleaved, sections), _rotate_shards(k, cos, sin, interleaved, sections)
    check_float("rope", "q", q)
    check_float("rope", "k", k, q)
    check_float("rope", "cos", cos, q)
    check_float("rope", "sin", sin, q)
    q_shape, k_shape, table, rank = q.shape, k.shape, cos.shape, 3 if sections is None else 4
    if len(q_shape) != 4 or len(k_shape) != 4 or len(table) != rank or sin.dim() != rank:
        raise InputError(
            f"rope: q, k, cos and sin have shapes {[tuple(each.shape) for each in (q, k, cos, sin)]}; pass q and k as "
            "(batch, heads, sequence, head size), and cos and sin as (batch or 1, sequence, size), after a dimension "
            "of 3 if there are sections."
        )
    second, third = (0, 0) if sections is None else _section_starts(sections, cos, sin)
    batch, _, length, size = q_shape
    if (
        (k_shape[0], k_shape[2], k_shape[3]) == (batch, length, size)
        and sin.shape == table
        and (table[-3] == 1 or table[-3] == batch)
        and table[-2] == length
        and (table[-1] == size or 1 < table[-1] < size)
        and not (interleaved and table[-1] % 2)
        and (sections is None or not (cos.requires_grad or sin.requires_grad))
    ):
        q_dtype, k_dtype = _result_dtype(q, cos, sin), _result_dtype(k, cos, sin)
        rotation = Rotation(q_dtype, k_dtype, bool(interleaved), second, third)
        if in_place and _can_overwrite(q, k, cos, sin, rotation):
            return in_place.apply(q, k, cos, sin, rotation)[:2]  # type: ignore[no-any-return]
        return _rope_op(q, k, cos, sin, rotation)
    if sections is not None:
        cos, sin = _one_plane(cos, sections), _one_plane(sin, sections)
    return _rotate_broadcast("q", q, cos, sin, interleaved), _rotate_broadcast("k", k, cos, sin, interleaved)


@public
class RoPE(nn.Module):
    """`rope` as a module."""

    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rope(q, k, cos, sin)


@formula_of("rope")
def _rope_formula(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, sections: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    if sections is not None:
        cos, sin = _one_plane(cos, sections), _one_plane(sin, sections)
    size = max(cos.shape[-1], sin.shape[-1])

    def rotate(x: Tensor) -> Tensor:
        return x * cos[:, None] + _partners(x, interleaved) * sin[:, None]

    def rotate_first(x: Tensor) -> Tensor:
        if size in (1, x.shape[-1]):
            return rotate(x)
        first = rotate(x[..., :size])
        return torch.cat((first, x[..., size:].expand(*first.shape[:-1], -1)), -1)

    return rotate_first(q), rotate_first(k)


def _partners(x: Tensor, interleaved: bool) -> Tensor:
    """Each element's signed partner, which the sine multiplies: Hugging Face's `rotate_half`."""
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def _one_plane(table: Tensor, sections: Sequence[int]) -> Tensor:
    pieces = table.split([*sections, *sections], -1)
    return torch.cat([piece[index % 3] for index, piece in enumerate(pieces)], -1)


def _section_starts(sections: Sequence[int], cos: Tensor, sin: Tensor) -> tuple[int, int]:
    if not isinstance(sections, (list, tuple)) or not all(isinstance(each, int) for each in sections):
        raise InputTypeError(f"rope: sections is {sections!r}; pass a list or a tuple of three ints.")
    if len(sections) != 3 or min(sections) < 0:
        raise InputError(f"rope: sections is {sections!r}; pass three lengths that are not negative.")
    for name, table in (("cos", cos), ("sin", sin)):
        if table.shape[0] != 3 or table.shape[3] != 2 * sum(sections):
            raise InputError(
                f"rope: {name} has shape {tuple(table.shape)}; with the sections {sections!r}, pass one of shape "
                f"(3, batch or 1, sequence, {2 * sum(sections)})."
            )
    return sections[0], sections[0] + sections[1]


def _result_dtype(x: Tensor, cos: Tensor, sin: Tensor) -> torch.dtype:
    return x.dtype if x.dtype == cos.dtype == sin.dtype else torch.float32


def _rotate_shards(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, sections: Sequence[int] | None) -> Tensor:
    """Rotate one DTensor. Queries and keys are taken separately, since they may be sharded differently."""

    def local(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rope(x, x.detach()[:, :0], cos, sin, interleaved=interleaved, sections=sections)[0]

    if not has_dtensor(x, cos, sin):
        return local(x, cos, sin)
    table = "bs." if sections is None else ".bs."
    return on_shards("rope", local, "bhs.", (x, "bhs."), (cos, table), (sin, table))


def _rotate_broadcast(name: str, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate `x` alone, after broadcasting it and the tables against each other."""
    batch, length, rotated = common_shape("rope", "cos and sin", cos.shape, sin.shape)
    shape = common_shape("rope", f"{name} and the tables' rows", x.shape, (batch, 1, length, 1))
    if rotated == 1:
        rotated = shape[3]
    if rotated > shape[3]:
        raise InputError(
            f"rope: {name} has shape {tuple(x.shape)} but the tables have size {rotated}; pass tables that are no "
            "wider than a head."
        )
    if interleaved and rotated % 2:
        raise InputError(f"rope: {rotated} elements of a head cannot be interleaved pairs; rotate an even number.")
    table, dtype = (shape[0], shape[2], rotated), _result_dtype(x, cos, sin)
    x, cos, sin = x.expand(shape), cos.expand(table), sin.expand(table)
    return _rope_op(x, x.detach()[:, :0], cos, sin, Rotation(dtype, dtype, bool(interleaved)))[0]


def _allocate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
    return launch.allocate(q, rotation.q_dtype), launch.allocate(k, rotation.k_dtype)


def _save(
    ctx: Any, output: tuple[Tensor, Tensor], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation
) -> None:
    if cos.requires_grad or sin.requires_grad:
        ctx.save_for_backward(cos, sin, q, k)
    else:
        ctx.save_for_backward(cos, sin)
        if not (q.requires_grad and k.requires_grad):
            ctx.mark_non_differentiable(output[1] if q.requires_grad else output[0])
    ctx.rotation, ctx.dtypes = rotation, (q.dtype, k.dtype)


def _backward(ctx: Any, dq_out: Tensor, dk_out: Tensor) -> tuple[Tensor | None, ...]:
    cos, sin, *inputs = ctx.saved_tensors
    (q_dtype, k_dtype), (_, _, interleaved, second, third, inverse) = ctx.dtypes, ctx.rotation
    dq, dk = _gradient_op(dq_out, dk_out, cos, sin, Rotation(q_dtype, k_dtype, interleaved, second, third, not inverse))
    if not inputs:
        return dq, dk
    # Learnt tables are rare, so PyTorch's own ops give their gradients. They come here as one plane.
    dcos = dsin = torch.zeros_like(cos, dtype=torch.float32)
    for pair in zip(inputs, (dq_out, dk_out), strict=True):
        x, grad = (each[..., : cos.shape[-1]].float() for each in (pair[::-1] if inverse else pair))
        dcos = dcos + (grad * x).sum(1).sum_to_size(cos.shape)
        dsin = dsin + (grad * _partners(x, interleaved)).sum(1).sum_to_size(cos.shape)
    return dq, dk, dcos.to(cos.dtype), dsin.to(sin.dtype)


def _can_overwrite(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation) -> bool:
    """A registered operator cannot return its inputs, so only eager mode works in place."""
    return (
        is_plain(q, k, cos, sin)
        and not (cos.requires_grad or sin.requires_grad)
        and launch.can_overwrite(q, rotation.q_dtype, cos.shape[-1])
        and launch.can_overwrite(k, rotation.k_dtype, cos.shape[-1])
        and q.data_ptr() != k.data_ptr()
    )


class _RopeInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        output = launch.rotate_in_place(q, k, cos, sin, rotation)
        _save(ctx, output, q, k, cos, sin, rotation)
        return output

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients_in_place(ctx, dq, dk, may_overwrite=True)


class _RopeOfPrivate(torch.autograd.Function):
    """Its third output is never used, and serves `is_private_gradient`."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation) -> tuple[Tensor, ...]:
        return *_RopeInPlace.forward(ctx, q, k, cos, sin, rotation), q.new_empty(0)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, control: Tensor) -> tuple[Tensor | None, ...]:
        is_private = is_plain(dq, dk) and is_private_gradient(dq, control) and is_private_gradient(dk, control)
        return _gradients_in_place(ctx, dq, dk, is_private)


def _gradients_in_place(ctx: Any, dq: Tensor, dk: Tensor, may_overwrite: bool) -> tuple[Tensor | None, ...]:
    refuse_second_derivative("rope")
    cos, sin = ctx.saved_tensors
    arguments = dq, dk, cos, sin, ctx.rotation._replace(inverse=True)
    rotate = launch.rotate_in_place if may_overwrite and _can_overwrite(*arguments) else _gradient_op
    return *rotate(*arguments), None, None, None


_rope_op = define("rope", launch.rotate, _allocate, _save, _backward)
_gradient_op = with_shortcuts(tensors=4)(_rope_op)
