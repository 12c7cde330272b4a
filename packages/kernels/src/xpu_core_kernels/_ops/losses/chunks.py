"""How the fused heads avoid holding all the logits: the memory plan, and the backward pass that follows it.

The backward pass goes through the classes in chunks. Each row of the weight's gradient then comes from a single matrix
product, as in PyTorch, and only the far smaller gradient of the input is summed over chunks, in float32.

That pass needs each chunk's logits again, so the forward pass stashes as many as it may. The first chunks wait in the
memory that will become the weight's gradient ("borrowed"), and the next in a buffer of limited size ("kept"). The rest
are computed a second time.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.operator import is_plain
from xpu_core_kernels._ops.losses.head import Head

CHUNK_CLASSES = 8192
"""Wide enough for matrix products to run at full speed, and narrow enough to be one piece of a summary."""
KEPT_BYTES = 768 * 2**20
_KEPT_HALF_WEIGHTS = 3
"""The time that a kept logit saves grows with the hidden size, so the limit also follows the weight's size."""
_FROZEN_KEPT_BYTES, _FROZEN_KEPT_INPUTS = 256 * 2**20, 16
"""Under a frozen head, a long batch keeps about what one layer saves. More would be the peak of a checkpointed step."""


class StashPlan(NamedTuple):
    keep: int
    """The most logits that the kept buffer may hold."""
    borrow: bool


class Stash(NamedTuple):
    """The memory in which logits wait for the backward pass. Either tensor may be empty."""

    borrowed: Tensor
    kept: Tensor


def plan_stash(head: Head, training: bool, low_memory: bool) -> StashPlan:
    x, weight, _ = head
    most = min(KEPT_BYTES // x.itemsize, _KEPT_HALF_WEIGHTS * weight.numel() // 2)
    if is_plain(*head) and not weight.requires_grad:
        most = min(most, max(_FROZEN_KEPT_BYTES // x.itemsize, _FROZEN_KEPT_INPUTS * x.numel()))
    keep = most if training and not low_memory else 0
    # A compiled graph may not reuse a saved tensor as an output, so only eager mode borrows.
    borrow = training and is_plain(*head) and weight.requires_grad and x.shape[0] * weight.shape[0] > keep
    return StashPlan(keep, borrow)


def new_stash(x: Tensor, weight: Tensor, plan: StashPlan) -> Stash:
    kept = x.new_empty(torch.sym_min(x.shape[0] * weight.shape[0], plan.keep))
    return Stash(x.new_empty(weight.shape if plan.borrow else 0), kept)


def clear_gap(stash: Stash, chunk_size: int) -> None:
    """Zero the end of the kept buffer, which whole chunks may not reach. An operator's outputs have to repeat."""
    stash.kept[max(len(stash.kept) - chunk_size, 0) :].zero_()


def hold_borrowed(ctx: Any, borrowed: Tensor, plan: StashPlan) -> None:
    """Keep the borrowed memory on `ctx`. It is not a saved tensor, since the backward pass overwrites it."""
    ctx.has_borrowed, ctx.borrowed = plan.borrow, borrowed if plan.borrow else None


def take_stash(ctx: Any, kept: Tensor, *incoming: Tensor | None) -> tuple[Stash, bool]:
    """The stash for a backward pass with those incoming gradients, and whether it has the borrowed memory.

    If it has, the caller must bypass the registered operator, which may not write to its inputs.
    """
    borrowed, ctx.borrowed = ctx.borrowed, None
    if borrowed is not None and is_plain(*incoming):
        return Stash(borrowed, kept), True
    # After borrowing, `kept` holds other chunks than it would alone, so a second backward pass computes all again.
    return Stash(kept.new_empty(0), kept[:0] if ctx.has_borrowed else kept), False


def class_chunks(head: Head, step: int, stash: Stash) -> Iterator[tuple[slice, Tensor | None]]:
    """Each chunk's classes, and its matrix in the stash, or None if it has no room there."""
    (height, hidden), classes = head.x.shape, len(head.weight)
    # At this pitch a chunk's logits never start before its own rows of the weight's gradient, so writing those rows in
    # order destroys only logits that have been used.
    pitch = max(height, hidden)
    borrowed, kept = stash.borrowed.view(-1), stash.kept
    used = 0
    for first in range(0, classes, step):
        width = min(step, classes - first)
        size = height * width
        if first * pitch + size <= borrowed.numel():
            place = borrowed[first * pitch : first * pitch + size].view(height, width)
        elif used + size <= kept.numel():
            place = kept[used : used + size].view(height, width)
            used += size
        else:
            place = None
        yield slice(first, first + width), place


def empty_gradients(x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> tuple[Tensor, ...]:
    """Uninitialised gradients of x, weight and bias. An operator cannot return None, so an unwanted one is empty."""
    shapes = (x.shape, weight.shape, weight.shape[:1])
    return tuple(x.new_empty(shape if want else 0) for shape, want in zip(shapes, wanted, strict=True))


def head_gradients(
    head: Head,
    chunks: Iterable[tuple[slice, Tensor]],
    stash: Stash,
    wanted: Sequence[bool],
    row_factors: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, weight and bias, in the dtype of x. Each is empty unless it is wanted.

    Args:
        head: With its parameters in the dtype of x.
        chunks: Each chunk's classes and the gradient of its logits, in order.
        stash: Its borrowed memory becomes the weight's gradient.
        wanted: Which of the three to compute.
        row_factors: Multiply each token's share of the weight's and the bias's gradient.
    """
    x, weight, _ = head
    want_x, want_weight, want_bias = wanted
    dx = x.new_zeros(x.shape if want_x else 0, dtype=torch.float32)
    dweight = stash.borrowed if stash.borrowed.numel() else x.new_empty(weight.shape if want_weight else 0)
    dbias = x.new_empty(len(weight) if want_bias else 0)
    if any(wanted):
        scaled_x = scale_rows(x, row_factors) if want_weight else x
        for classes, dlogits in chunks:
            if want_x:
                accumulate_product(dx, dlogits, weight[classes])
            if want_weight:
                torch.mm(dlogits.t(), scaled_x, out=dweight[classes])
            if want_bias:
                torch.sum(scale_rows(dlogits, row_factors), 0, out=dbias[classes])
        del dlogits, scaled_x  # Makes room for the rounded copy of dx.
    return dx.to(x.dtype), dweight, dbias


def scale_rows(matrix: Tensor, factors: Tensor | None) -> Tensor:
    """Each row times its float32 factor, rounded once."""
    return matrix if factors is None else torch.mul(matrix, factors[:, None], out=torch.empty_like(matrix))


def accumulate_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b`, for a float32 total."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
        return
    if not a.is_cpu and hasattr(torch.ops.aten.addmm, "dtype_out"):
        with contextlib.suppress(NotImplementedError):  # `out_dtype` came to xpu later than to CUDA
            torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
            return
    # Each term is rounded relative to its own size, so the error does not grow with their number.
    total += torch.mm(a, b, out=a.new_empty(total.shape))
