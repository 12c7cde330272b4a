"""The launches behind both cross entropies. Logits are a matrix: all classes, or a chunk from `first_class` on."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import access, as_rows, bulk_width, ceil_div, dense, vector_size
from xpu_core_kernels._lib.tiles import Budget, Tile, Tiling
from xpu_core_kernels._ops.losses.kernels import loss_backward, loss_merge, loss_scan, loss_total

_LOSS_SCAN = Tiling(
    # One warp loops over a piece, and needs no barrier for its running maximum.
    cuda=lambda gpu: [Budget(16, 1, 1), Budget(32, 1, 1, prefetch_bytes=gpu.room)],
    intel=lambda gpu: gpu.single_rows(1, 8),
)
# A maximum across warps would spill on dg2.
_LOSS_SCAN_SMOOTH = Tiling(cuda=lambda gpu: [Budget(16, 4, 4)], intel=lambda gpu: gpu.single_rows(4, 1))
_LOSS_TOTAL = Tiling(
    cuda=lambda gpu: [Budget(16, 8, 8, min_columns=4)],
    intel=lambda gpu: Budget(4, 8, 8, min_columns=4),
    cpu=Budget(8, 1, 1, min_columns=4),
)
_LOSS_BACKWARD = Tiling(
    cuda=lambda gpu: [Budget(16, 1, 1) if gpu.ragged else Budget(16, 4, 4, max_columns=256), Budget(32, 1, 1)],
    intel=lambda gpu: gpu.single_rows(2, 8),
)
_MERGE_ONE, _MERGE_MANY = Tile(256, 1, warps=8, whole_rows=True), Tile(8, 4, warps=1, whole_rows=False)
"""The tiles of `loss_merge`, for rows of one piece and of more. Each lane has one element."""
PIECE_CLASSES = 16384
"""The most classes that one program scans. Short programs keep all cores busy to the end."""


class Labels(NamedTuple):
    """Everything about a loss except its logits, in the order in which the operators take it."""

    target: Tensor
    class_weight: Tensor | None
    """A vector. Or a matrix of class probabilities, with smoothing and weights in it, in place of the labels."""
    classes: int
    ignore_index: int
    smoothing: float
    softcap: float
    """0 for none."""
    z_loss: float
    reduction: str
    dtype: torch.dtype
    """Of the loss."""


def _blend(labels: Labels) -> tuple[float, float, Tensor | None, int]:
    """The factor of the label's term and of every class's, and the latter's weights with their row stride."""
    weight = labels.class_weight
    if weight is not None and weight.dim() == 2:
        return 0.0, 1.0, weight.contiguous(), labels.classes
    return 1.0 - labels.smoothing, labels.smoothing / labels.classes, dense(weight) if labels.smoothing else None, 0


def _access(weight: Tensor | None, first_class: int, width: int, *strides: int) -> tuple[int, bool]:
    """Weights are not aligned with the bulk of rows that have ends."""
    vector, ends = access(width, *strides)
    return (1, False) if weight is not None and (ends or vector_size(first_class) < vector) else (vector, ends)


def pieces_in(width: int) -> int:
    """How many rows of a summary a chunk of `width` classes fills."""
    return ceil_div(width, PIECE_CLASSES)


def new_summary(target: Tensor, pieces: int) -> Tensor:
    """Room for what `scan` finds."""
    return target.new_empty((pieces, target.shape[0], 5), dtype=torch.float32)


def new_results(labels: Labels) -> tuple[Tensor, Tensor]:
    """Room for the loss, and for the statistics that its gradient needs."""
    target = labels.target
    loss = target.new_empty(target.shape if labels.reduction == "none" else (), dtype=labels.dtype)
    return loss, target.new_empty((target.shape[0] + 1, 5), dtype=torch.float32)


def scan(logits: Tensor, labels: Labels, summary: Tensor, first_piece: int = 0, first_class: int = 0) -> None:
    """Fill `summary` from `first_piece` on."""
    height, width = logits.shape
    if not height:
        return
    device = device_of(logits)
    _, per_class, weight, weight_stride = _blend(labels)
    smooth = per_class > 0
    logits, stride = as_rows(logits, width)
    vector, ends = _access(weight, first_class, width, stride)
    tile = device.tile(_LOSS_SCAN_SMOOTH if smooth else _LOSS_SCAN, labels.classes, logits.itemsize, vector, ends)
    device.launch(
        loss_scan,
        ceil_div(height, tile.rows) * pieces_in(width),
        tile,
        (logits, labels.target.contiguous(), weight, summary),
        (height, width, stride, weight_stride, first_class, first_piece, PIECE_CLASSES // tile.columns, labels.softcap),
        (labels.softcap > 0, smooth, tile.rows, tile.columns, tile.stages, vector, ends),
    )


def merge(summary: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    """The loss and the statistics, from a filled summary."""
    pieces, height, _ = summary.shape
    loss, statistics = new_results(labels)
    mean = labels.reduction == "mean"
    if not height:
        return loss.fill_(math.nan if mean else 0.0), statistics.zero_()
    device = device_of(summary)
    on_label, per_class, _, per_row = _blend(labels)
    weight = None if per_row else dense(labels.class_weight)
    tile = _MERGE_ONE if pieces == 1 else _MERGE_MANY
    programs = ceil_div(height, tile.rows)
    losses, subtotals = (loss, None) if labels.reduction == "none" else (None, summary.new_empty(programs * 4))
    device.launch(
        loss_merge,
        programs,
        tile,
        (summary, labels.target.contiguous(), weight, statistics, losses, subtotals),
        (height, labels.classes, pieces, labels.ignore_index, on_label, per_class, labels.z_loss),
        (per_class > 0, tile.rows, tile.columns),
    )
    if subtotals is not None:
        tile = device.tile(_LOSS_TOTAL, 4, subtotals.itemsize)
        device.launch(loss_total, 1, tile, (subtotals, statistics, loss), (height, programs, int(mean)), (tile.rows,))
    return loss, statistics


def gradient(
    logits: Tensor, labels: Labels, statistics: Tensor, dloss: Tensor, out: Tensor, first_class: int = 0
) -> None:
    """Fill the contiguous `out`, which may be `logits` itself, with the gradient of the logits."""
    height, width = logits.shape
    if not height:
        return
    device = device_of(logits)
    logits, stride = as_rows(logits, width)
    _, per_class, weight, weight_stride = _blend(labels)
    vector, ends = _access(weight, first_class, width, width, stride)
    tile = device.tile(_LOSS_BACKWARD, labels.classes, logits.itemsize, vector, ends)
    dloss_stride = dloss.stride(0) if dloss.dim() else 0
    device.launch(
        loss_backward,
        ceil_div(height, tile.rows) * ceil_div(bulk_width(width, ends), tile.columns),
        tile,
        (logits, labels.target.contiguous(), weight, statistics.contiguous(), dloss, out),
        (
            height,
            width,
            stride,
            weight_stride,
            dloss_stride,
            first_class,
            labels.ignore_index,
            per_class,
            labels.softcap,
        ),
        (labels.softcap > 0, per_class > 0, tile.rows, tile.columns, vector, ends),
    )
