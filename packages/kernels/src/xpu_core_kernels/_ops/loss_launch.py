"""The launches behind both cross entropies. Logits are a matrix: all classes, or a chunk from `first_class` on."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._device import device_of
from .._layout import as_rows, ceil_div, dense, vector_size
from .._triton.loss import loss_backward, loss_merge, loss_scan

_MERGE_WARPS = 1
_MERGE_ROWS = 32

RowResults = tuple[Tensor, Tensor, Tensor, Tensor]
"""Per row, in float32: the loss, the log-sum-exp, the share in a mean, and statistics for the backward pass."""


class Labels(NamedTuple):
    """Everything about a loss except its logits."""

    target: Tensor
    class_weight: Tensor | None
    classes: int
    ignore_index: int
    smoothing: float
    softcap: float
    """0 for none."""


def new_summary(target: Tensor, chunks: int) -> Tensor:
    """Room for what `scan` finds in each chunk."""
    return target.new_empty((chunks, target.shape[0], 5), dtype=torch.float32)


def new_results(target: Tensor) -> RowResults:
    loss, lse, share = (target.new_empty(target.shape, dtype=torch.float32) for _ in range(3))
    return loss, lse, share, target.new_empty((target.shape[0], 4), dtype=torch.float32)


def scan(logits: Tensor, labels: Labels, summary: Tensor, chunk: int = 0, first_class: int = 0) -> None:
    """Fill `summary[chunk]`."""
    height, width = logits.shape
    if not height:
        return
    device = device_of(logits)
    smooth = labels.smoothing > 0
    tile = device.tile("loss_scan_smooth" if smooth else "loss_scan", labels.classes, logits.itemsize)
    logits, stride = as_rows(logits, width)
    device.launch(
        loss_scan,
        ceil_div(height, tile.rows),
        tile.warps,
        (logits, labels.target.contiguous(), dense(labels.class_weight) if smooth else None, summary),
        (height, width, stride, first_class, chunk, labels.softcap),
        (labels.softcap > 0, smooth, tile.rows, tile.columns, vector_size(width | stride | first_class)),
    )


def merge(summary: Tensor, labels: Labels) -> RowResults:
    """Join the chunks of a filled summary."""
    chunks, height, _ = summary.shape
    results = new_results(labels.target)
    if height:
        device_of(summary).launch(
            loss_merge,
            ceil_div(height, _MERGE_ROWS),
            _MERGE_WARPS,
            (summary, labels.target.contiguous(), dense(labels.class_weight), *results),
            (height, labels.classes, chunks, labels.ignore_index, labels.smoothing),
            (labels.smoothing > 0, _MERGE_ROWS),
        )
    return results


def gradient(
    logits: Tensor,
    labels: Labels,
    statistics: Tensor,
    dloss: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    first_class: int = 0,
) -> None:
    """Fill the contiguous `out`, which may be `logits` itself, with the gradient of the logits."""
    height, width = logits.shape
    if not height:
        return
    device = device_of(logits)
    tile = device.tile("loss_backward", labels.classes, logits.itemsize)
    logits, stride = as_rows(logits, width)
    smooth = labels.smoothing > 0
    class_weight = dense(labels.class_weight) if smooth else None
    per_class = labels.smoothing / labels.classes
    device.launch(
        loss_backward,
        ceil_div(height, tile.rows) * ceil_div(width, tile.columns),
        tile.warps,
        (logits, labels.target.contiguous(), class_weight, statistics.contiguous(), dloss, dense(dlse), out),
        (height, width, stride, dloss.stride(0), first_class, labels.ignore_index, per_class, labels.softcap),
        (labels.softcap > 0, smooth, tile.rows, tile.columns, vector_size(width | stride | first_class)),
    )
