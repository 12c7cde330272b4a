"""The launches behind both cross entropies. Logits are a matrix: all classes, or a chunk from `first_class` on."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import access, as_rows, bulk_width, ceil_div, dense, empty, vector_size
from xpu_core_kernels._lib.sharding import gathered
from xpu_core_kernels._lib.tiles import Budget, Tile, Tiling
from xpu_core_kernels._ops.losses.kernels import loss_backward, loss_merge, loss_scan

_LOSS_SCAN = Tiling(
    cuda=lambda gpu: [
        *gpu.short_rows(4),
        gpu.blocks(7, 4, 8),
        Budget(32, 2, 2, prefetch_bytes=gpu.room, warps_per_core=16, max_stages=3),
    ],
    intel=lambda gpu: gpu.single_rows(1, 8),
)
# A maximum across warps would spill on dg2.
_LOSS_SCAN_SMOOTH = Tiling(cuda=lambda gpu: [Budget(16, 4, 4)], intel=lambda gpu: gpu.single_rows(4, 1))
_LOSS_MERGE = Tiling(
    cuda=lambda gpu: [Budget(4, 8, 8, min_columns=1)],
    intel=lambda gpu: Budget(1, 16, 16, min_columns=1, lanes=16),
    cpu=Budget(4, 1, 1, min_columns=1),
)
_LOSS_BACKWARD = Tiling(
    cuda=lambda gpu: [*gpu.rows(), Budget(32, 1, 1)],
    intel=lambda gpu: gpu.single_rows(2, 8),
)
_PIECES_AT_ONCE = 8
PIECE_CLASSES = 16384
"""The most classes that one program scans. Short programs keep all cores busy to the end."""


class Labels(NamedTuple):
    """Everything about a loss except its logits."""

    target: Tensor
    class_weight: Tensor | None
    """A vector. Or a matrix of class probabilities, with smoothing and weights in it, in place of the labels."""
    classes: int
    ignore_index: int
    smoothing: float
    softcap: float
    """0 if the logits are not capped."""
    z_loss: float
    reduction: str
    dtype: torch.dtype
    """The loss's dtype."""
    first_class: int
    """The first of the classes that this rank has logits for."""
    group: str
    """The process group whose ranks share the classes, if any does."""


class _Blend(NamedTuple):
    """How a row's loss is made of its label's term and of every class's."""

    on_label: float
    label_weight: Tensor | None
    per_class: float
    weight: Tensor | None
    weight_stride: int


_PLAIN = _Blend(1.0, None, 0.0, None, 0)


def _blend(labels: Labels) -> _Blend:
    weight, smoothing = labels.class_weight, labels.smoothing
    if weight is None and not smoothing:
        return _PLAIN
    weight = dense(weight)
    if weight is not None and weight.dim() == 2:
        return _Blend(0.0, None, 1.0, weight, labels.classes)
    return _Blend(1.0 - smoothing, weight, smoothing / labels.classes, weight if smoothing else None, 0)


def _access(weight: Tensor | None, first_class: int, width: int, *strides: int) -> tuple[int, bool]:
    """VEC and ENDS. Class weights are not aligned with the bulk of rows that have ends, so they rule those out."""
    vector, ends = access(width, *strides)
    return (1, False) if weight is not None and (ends or vector_size(first_class) < vector) else (vector, ends)


def _blocks(tile: Tile, width: int, ends: bool) -> int:
    """The constant BLOCKS, for a chunk of the classes that the tile was chosen for."""
    return ceil_div(bulk_width(width, ends), tile.columns) if tile.whole_rows else 0


def pieces_in(width: int) -> int:
    """How many pieces of a summary a chunk of `width` classes fills."""
    return ceil_div(width, PIECE_CLASSES)


def _piece_size(labels: Labels) -> int:
    weight = labels.class_weight
    smooth = labels.smoothing > 0 or (weight is not None and weight.dim() == 2)
    return labels.target.shape[0] * (5 if smooth else 3)


def new_summary(labels: Labels, pieces: int) -> Tensor:
    """Room for what `scan` finds, with a row for each piece."""
    return empty(labels.target, (pieces, _piece_size(labels)), torch.float32)


def new_results(labels: Labels) -> tuple[Tensor, Tensor]:
    """Room for the loss, and for the statistics that its gradient needs. They start with a piece of a summary."""
    target = labels.target
    loss = empty(target, target.shape if labels.reduction == "none" else (), labels.dtype)
    return loss, empty(target, [_piece_size(labels) + 2], torch.float32)


def piece_of(statistics: Tensor) -> Tensor:
    """All the classes behind `statistics`, as one piece of a summary."""
    return statistics[:-2]


def scan(logits: Tensor, labels: Labels, summary: Tensor, first_piece: int = 0, first_class: int = 0) -> None:
    """Fill `summary` from `first_piece` on."""
    height, width = logits.shape
    if not height:
        return
    device, first_class = device_of(logits), labels.first_class + first_class
    _, _, per_class, weight, weight_stride = _blend(labels)
    smooth = per_class > 0
    logits, stride = as_rows(logits, width)
    vector, ends = _access(weight, first_class, width, stride)
    tile = device.tile(_LOSS_SCAN_SMOOTH if smooth else _LOSS_SCAN, labels.classes, logits.itemsize, vector, ends)
    blocks = _blocks(tile, width, ends) if width <= PIECE_CLASSES and not smooth else 0
    device.launch(
        loss_scan,
        ceil_div(height, tile.rows) * pieces_in(width),
        tile,
        (logits, labels.target.contiguous(), weight, summary),
        (height, width, stride, weight_stride, first_class, first_piece, PIECE_CLASSES // tile.columns, labels.softcap),
        (labels.softcap > 0, smooth, tile.rows, tile.columns, blocks, tile.stages, vector, ends),
    )


def merge(summary: Tensor | None, labels: Labels, loss: Tensor, statistics: Tensor) -> None:
    """Fill the loss and the statistics from a summary. None means that `scan` has put its one piece in the latter."""
    target, mean = labels.target.contiguous(), labels.reduction == "mean"
    height = target.shape[0]
    if not height:
        loss.fill_(math.nan if mean else 0.0)
        statistics.zero_()
        return
    device = device_of(target)
    on_label, weight, per_class, _, _ = _blend(labels)
    pieces = 1 if summary is None else summary.shape[0]
    tile = device.tile(_LOSS_MERGE, 1 if summary is None else _PIECES_AT_ONCE, 4)
    programs = ceil_div(height, tile.rows)
    # A lone program leaves no subtotals, so any tensor of their dtype will do.
    subtotals = None
    if labels.reduction != "none":
        subtotals = empty(statistics, [programs * 4], torch.float32) if programs > 1 else statistics
    tensors = summary, target, weight, statistics, loss, subtotals
    sizes = height, labels.classes, pieces, labels.ignore_index, int(mean)
    factors, constants = (on_label, per_class, labels.z_loss), (per_class > 0, tile.rows, tile.columns)
    device.launch(loss_merge, programs, tile, tensors, (*sizes, 0, *factors), constants)
    if subtotals is not None and programs > 1:
        device.launch(loss_merge, 1, tile, tensors, (*sizes, programs, *factors), constants)


def merge_ranks(labels: Labels, loss: Tensor, statistics: Tensor) -> None:
    """If other ranks have some of the classes, merge their statistics in. Call it after `merge`."""
    if labels.group:
        merge(gathered(piece_of(statistics), labels.group), labels, loss, statistics)


def gradient(
    logits: Tensor, labels: Labels, statistics: Tensor, dloss: Tensor, out: Tensor, first_class: int = 0
) -> None:
    """Fill the contiguous `out`, which may be `logits` itself, with the gradient of the logits."""
    height, width = logits.shape
    if not height:
        return
    device, first_class = device_of(logits), labels.first_class + first_class
    logits, stride = as_rows(logits, width)
    on_label, label_weight, per_class, weight, weight_stride = _blend(labels)
    vector, ends = _access(weight, first_class, width, width, stride)
    tile = device.tile(_LOSS_BACKWARD, labels.classes, logits.itemsize, vector, ends)
    blocks = _blocks(tile, width, ends)
    sizes = height, width, stride, weight_stride, dloss.stride(0) if dloss.dim() else 0, labels.classes, first_class
    device.launch(
        loss_backward,
        ceil_div(height, tile.rows) * (1 if blocks else ceil_div(bulk_width(width, ends), tile.columns)),
        tile,
        (logits, labels.target.contiguous(), label_weight, weight, statistics.contiguous(), dloss, out),
        (*sizes, labels.ignore_index, on_label, per_class, labels.softcap, labels.z_loss),
        (labels.softcap > 0, per_class > 0, labels.z_loss != 0, tile.rows, tile.columns, blocks, vector, ends),
    )
