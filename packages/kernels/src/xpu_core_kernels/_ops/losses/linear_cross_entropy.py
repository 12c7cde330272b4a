"""A linear layer and cross entropy, without holding all the logits.

The work is cut by classes, not by tokens. Each row of the weight's gradient then comes from a single matrix product, as
in PyTorch, and only the far smaller gradient of the input is summed over chunks, in float32. Gradients are computed in
the backward pass from the true incoming gradient, so loss scaling and `reduction="none"` need nothing special.

The backward pass needs each chunk's logits again. The first chunks wait in the memory that will become the weight's
gradient ("borrowed"), the next in a buffer of limited size ("kept"), and the rest are computed a second time.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.checks import check_float, check_vector, last_size
from xpu_core_kernels._lib.errors import InputError, InputTypeError
from xpu_core_kernels._lib.layout import ceil_div
from xpu_core_kernels._lib.operator import define, is_plain
from xpu_core_kernels._lib.public import FORMULAS, formula_of, public
from xpu_core_kernels._lib.sharding import CLASSES, has_dtensor
from xpu_core_kernels._ops.losses import launch
from xpu_core_kernels._ops.losses.launch import Labels
from xpu_core_kernels._ops.losses.options import LossModule, LossOptions, Reduction, checked_labels
from xpu_core_kernels._ops.losses.sharded import sharded_loss

CHUNK_CLASSES = 8192
"""Wide enough for matrix products to run at full speed, and narrow enough to be one piece of a summary."""
_LEAN_CHUNK_CLASSES = 384, 4096
"""With `low_memory`. Between these limits, a chunk's logits are about six times the size of the input."""
_MOST_PIECES = 32
"""A summary that has so many is merged into one before it takes more."""
KEPT_BYTES = 768 * 2**20
_KEPT_HALF_WEIGHTS = 3
"""The time that a kept logit saves grows with the hidden size, and so does this limit."""


@public
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    low_memory: bool = False,
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias), target, ...)`, with the classes last.

    Args:
        x: (..., hidden).
        weight: (classes, hidden).
        target: Class indices, in the shape of `x` without its last dimension.
        bias: (classes,).
        class_weight: The `weight` of `cross_entropy`, whose other options are the same here.
        low_memory: Compute more logits twice, in smaller chunks. By default, up to 1.5 times the weight's size of
            them, and at most 768 MiB, are kept for the backward pass.
    """
    options = LossOptions(class_weight, ignore_index, reduction, label_smoothing, softcap, z_loss)
    return linear_cross_entropy_with(x, weight, bias, target, options, low_memory)


@public
class LinearCrossEntropyLoss(LossModule):
    """`linear_cross_entropy` with its options fixed. The layer's weight stays the model's, which may tie it."""

    class_weight: Tensor | None

    def __init__(
        self,
        class_weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        low_memory: bool = False,
    ) -> None:
        super().__init__(ignore_index, reduction, label_smoothing, softcap, z_loss)
        self.register_buffer("class_weight", class_weight)
        self.low_memory = low_memory

    def forward(self, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear_cross_entropy(
            x, weight, target, bias=bias, class_weight=self.class_weight, low_memory=self.low_memory, **self._options()
        )


@formula_of("linear_cross_entropy")
def _linear_cross_entropy_formula(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    **options: Any,
) -> Tensor:
    logits = functional.linear(x, weight, bias).reshape(-1, weight.shape[0])
    loss: Tensor = FORMULAS["cross_entropy"](logits, target.reshape(-1), weight=class_weight, **options)
    return loss.reshape(target.shape) if loss.dim() else loss


def linear_cross_entropy_with(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LossOptions, low_memory: bool
) -> Tensor:
    """`linear_cross_entropy` with its options in a bundle."""
    op = "linear_cross_entropy"
    if has_dtensor(x, weight, bias, target, options.class_weight):
        local = partial(_weight_first, low_memory=low_memory)
        return sharded_loss(op, local, options, (weight, CLASSES + "."), (bias, CLASSES), (x, "."), (target, ""))
    check_float(op, "x", x)
    check_float(op, "weight", weight, x)
    hidden = last_size(op, "x", x)
    if weight.dim() != 2 or weight.shape[1] != hidden:
        raise InputError(
            f"{op}: weight has shape {tuple(weight.shape)} and x has {tuple(x.shape)}; "
            f"pass x first, then a weight of shape (classes, {hidden})."
        )
    classes = weight.shape[0]
    check_vector(op, "bias", bias, classes, x)
    labels = checked_labels(op, target, x.shape[:-1], classes, options, x)
    x, weight, bias = autocast.operands(x, weight, bias)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype != x.dtype:
            raise InputTypeError(f"{op}: {name} is {tensor.dtype} but x is {x.dtype}; convert one, or use autocast.")

    height = target.numel()
    x = x.reshape(height, hidden).contiguous()  # cuBLAS reads out of bounds when rows lie 2**30 elements apart.
    training = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, weight, bias))
    keep = most_kept(x, weight) if training and not low_memory else 0
    fewest, most = _LEAN_CHUNK_CLASSES
    step = min(CHUNK_CLASSES, max(hidden // 64, 1) * fewest, most) if low_memory else CHUNK_CLASSES
    # A compiled graph may not reuse a saved tensor as an output, so only eager mode borrows.
    borrow = training and is_plain(x, weight, bias) and weight.requires_grad and height * classes > keep
    loss = _linear_cross_entropy_op(x, weight, bias, *labels, step, keep, borrow)
    return loss.view(target.shape) if options.reduction == "none" else loss


def most_kept(x: Tensor, weight: Tensor) -> int:
    """How many logits may wait for the backward pass in a buffer of their own."""
    return min(KEPT_BYTES // x.itemsize, _KEPT_HALF_WEIGHTS * weight.numel() // 2)


def _weight_first(
    weight: Tensor, bias: Tensor | None, x: Tensor, target: Tensor, options: LossOptions, low_memory: bool
) -> Tensor:
    """In this order, a sharded head stays where it is, and sharded tokens come to it."""
    return linear_cross_entropy_with(x, weight, bias, target, options, low_memory)


def _chunks(
    x: Tensor, classes: int, step: int, borrowed: Tensor, kept: Tensor
) -> Iterator[tuple[slice, Tensor | None]]:
    """Each chunk's classes, and where its logits wait between the passes, if anywhere."""
    height, hidden = x.shape
    # At this pitch a chunk's logits never start before its own rows of the weight's gradient, so writing those rows in
    # order destroys only logits that have been used.
    pitch = max(height, hidden)
    borrowed = borrowed.view(-1)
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


def _project(x: Tensor, weight: Tensor, bias: Tensor | None, chunk: slice, out: Tensor) -> Tensor:
    if bias is None:
        return torch.mm(x, weight[chunk].t(), out=out)
    return torch.addmm(bias[chunk], x, weight[chunk].t(), out=out)


def _matrix(workspace: Tensor, height: int, chunk: slice) -> Tensor:
    width = chunk.stop - chunk.start
    return workspace[: height * width].view(height, width)


def _stores(x: Tensor, weight: Tensor, keep: int, borrow: bool) -> tuple[Tensor, Tensor]:
    borrowed = weight.new_empty(weight.shape if borrow else 0)
    return borrowed, x.new_empty(torch.sym_min(x.shape[0] * weight.shape[0], keep))


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    return (*launch.new_results(Labels(*rest[:-3])), *_stores(x, weight, *rest[-2:]))


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    classes: int,
    ignore_index: int,
    smoothing: float,
    softcap: float,
    z_loss: float,
    reduction: str,
    dtype: torch.dtype,
    first_class: int,
    group: str,
    step: int,
    keep: int,
    borrow: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    terms = smoothing, softcap, z_loss
    labels = Labels(target, class_weight, classes, ignore_index, *terms, reduction, dtype, first_class, group)
    classes = len(weight)
    borrowed, kept = _stores(x, weight, keep, borrow)
    loss, statistics = launch.new_results(labels)
    summary, filled = launch.new_summary(labels, min(ceil_div(classes, step), _MOST_PIECES)), 0
    workspace = x.new_empty(len(x) * min(step, classes))
    # Whole chunks may leave a gap at the end, and an operator's outputs have to repeat.
    kept[max(len(kept) - len(workspace), 0) :].zero_()
    for chunk, place in _chunks(x, classes, step, borrowed, kept):
        if filled == len(summary):
            launch.merge(summary, labels, loss, statistics)
            summary[0], filled = launch.piece_of(statistics), 1
        logits = _project(x, weight, bias, chunk, _matrix(workspace, len(x), chunk) if place is None else place)
        launch.scan(logits, labels, summary, filled, chunk.start)
        filled += 1
    launch.merge(summary[:filled], labels, loss, statistics)
    launch.merge_ranks(labels, loss, statistics)
    return loss, statistics, borrowed, kept


def _allocate_gradients(
    dloss: Tensor,
    statistics: Tensor,
    kept: Tensor,
    x: Tensor,
    weight: Tensor,
    *rest: Any,
) -> tuple[Tensor, ...]:
    shapes = (x.shape, weight.shape, weight.shape[:1])
    return tuple(x.new_empty(shape if wanted else 0) for shape, wanted in zip(shapes, rest[-1], strict=True))


def _gradients(
    dloss: Tensor,
    statistics: Tensor,
    kept: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    classes: int,
    ignore_index: int,
    smoothing: float,
    softcap: float,
    z_loss: float,
    reduction: str,
    dtype: torch.dtype,
    first_class: int,
    group: str,
    step: int,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    terms = smoothing, softcap, z_loss
    labels = Labels(target, class_weight, classes, ignore_index, *terms, reduction, dtype, first_class, group)
    return _fill(dloss, statistics, x.new_empty(0), kept, x, weight, bias, labels, step, wanted)


def _fill(
    dloss: Tensor,
    statistics: Tensor,
    borrowed: Tensor,
    kept: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Labels,
    step: int,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, weight and bias, each empty unless it is wanted. Uses up `borrowed`."""
    want_x, want_weight, want_bias = wanted
    dx = x.new_zeros(x.shape if want_x else 0, dtype=torch.float32)
    dweight = borrowed if borrowed.numel() else weight.new_empty(weight.shape if want_weight else 0)
    dbias = weight.new_empty(len(weight) if want_bias else 0)
    workspace = x.new_empty(len(x) * min(step, len(weight)))
    for chunk, place in _chunks(x, len(weight), step, borrowed, kept):
        dlogits = _matrix(workspace, len(x), chunk)
        logits = _project(x, weight, bias, chunk, dlogits) if place is None else place
        launch.gradient(logits, labels, statistics, dloss, dlogits, chunk.start)
        if want_x:
            _accumulate(dx, dlogits, weight[chunk])
        if want_weight:
            torch.mm(dlogits.t(), x, out=dweight[chunk])
        if want_bias:
            torch.sum(dlogits, 0, out=dbias[chunk])
    del workspace, dlogits, logits  # Makes room for the rounded copy of dx.
    return dx.to(x.dtype), dweight, dbias


def _accumulate(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b`, for a float32 total."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
        return
    if not a.is_cpu and hasattr(torch.ops.aten.addmm, "dtype_out"):
        with contextlib.suppress(NotImplementedError):  # it came to xpu later than to CUDA
            torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
            return
    # Each term is rounded relative to its own size, so the error does not grow with their number.
    total += torch.mm(a, b, out=a.new_empty(total.shape))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    statistics, borrowed, kept = output[1:]
    ctx.save_for_backward(statistics, kept, *inputs[:5])
    ctx.options, ctx.step = inputs[5:-3], inputs[-3]
    ctx.has_borrowed = inputs[-1]
    ctx.borrowed = borrowed if ctx.has_borrowed else None


def _backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
    statistics, kept, x, weight, bias, target, class_weight = ctx.saved_tensors
    labels = Labels(target, class_weight, *ctx.options)
    wanted = list(ctx.needs_input_grad[:3])
    borrowed, ctx.borrowed = ctx.borrowed, None
    if borrowed is not None and is_plain(dloss):
        grads = _fill(dloss, statistics, borrowed, kept, x, weight, bias, labels, ctx.step, wanted)
    else:
        # After borrowing, `kept` holds other chunks than it would alone, so a second backward pass starts afresh.
        kept = kept[:0] if ctx.has_borrowed else kept
        grads = _gradients_op(dloss, statistics, kept, x, weight, bias, *labels, ctx.step, wanted)
    return tuple(grad if want else None for grad, want in zip(grads, wanted, strict=True))


_gradients_op = define("linear_cross_entropy_backward", _gradients, _allocate_gradients, 8)
_linear_cross_entropy_op = define("linear_cross_entropy", _forward, _allocate, 5, _save, _backward, first_only=True)
