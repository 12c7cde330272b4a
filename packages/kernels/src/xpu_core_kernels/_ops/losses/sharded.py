"""Losses of DTensors. Ranks that share a token's classes exchange a few numbers for it, and never logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.sharding import Shards, has_dtensor, replicated
from xpu_core_kernels._ops.losses.options import LossOptions


def sharded_loss(op: str, function: Callable[..., Tensor], options: LossOptions, *inputs: tuple[Any, str]) -> Tensor:
    """`function(*local tensors, options)` over all ranks. The last input is the target."""
    first = next(value for value in (*(each for each, _ in inputs), options.class_weight) if has_dtensor(value))
    if options.z_loss and options.class_weight is not None and options.reduction == "mean":
        # The two terms are divided by different counts, so each rank takes all tokens.
        inputs = tuple([(value, "." * (getattr(value, "ndim", 0) - len(last)) + last) for value, last in inputs])
    shards = Shards(op, *inputs, (replicated(options.class_weight, first), "."))
    *local, target, class_weight = shards.local
    options = options._replace(class_weight=class_weight, vocabulary=shards.vocabulary)
    if options.reduction == "none":
        return shards.join(function(*local, target, options), "")
    if options.reduction != "mean" or shards.token_ranks == 1:
        return shards.total(function(*local, target, options))
    total = function(*local, target, options._replace(reduction="sum", float32=True))
    dtype = torch.float32 if options.float32 or autocast.is_on(total) else local[0].dtype
    return shards.mean(total, _shares(target, options), dtype)


def _shares(target: Tensor, options: LossOptions) -> Tensor:
    """What each token counts for in a mean."""
    if target.is_floating_point():
        return target.new_ones(target.shape[:-1], dtype=torch.float32)
    counted, weight = target != options.ignore_index, options.class_weight
    return counted if weight is None else weight.float()[target.long().clamp(0, len(weight) - 1)] * counted
