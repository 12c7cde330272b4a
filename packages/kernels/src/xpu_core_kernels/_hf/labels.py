"""A label out of range in a patched model ends in an error, though no good step waits for the GPU to tell.

The GPU copies its finding to the host in its own time. That is looked at in the next loss and before an optimizer's
step, and waited for only by `state_dict`. Meanwhile the loss is NaN, and the label is left out of the gradients: other
ranks know nothing of it, and may write a checkpoint.
"""

import collections
import functools
import math
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from xpu_core_kernels._lib.errors import InputError


class _Finding(NamedTuple):
    #: The least and the greatest label that is not ignored, once `copied` has happened.
    extremes: Tensor
    copied: Any
    classes: int
    ignore_index: int


_pending: collections.deque[_Finding] = collections.deque()


@torch.library.custom_op("xpu_core_kernels::checked_labels", mutates_args=())
def checked_labels(labels: Tensor, classes: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The labels with any bad one ignored, and a term for the loss: NaN if there was one, or else 0."""
    counted = labels.where(labels != ignore_index, 0)
    is_bad = counted != counted.clamp(0, classes - 1)
    if labels.numel():
        extremes = torch.stack(counted.aminmax())
        if labels.is_cpu:
            _refuse_bad(_Finding(extremes, None, classes, ignore_index))
        elif not getattr(torch.get_device_module(labels.device), "is_current_stream_capturing", bool)():
            _look_later(extremes, classes, ignore_index)
    return labels.masked_fill(is_bad, ignore_index), torch.where(is_bad.any(), math.nan, 0.0).float()


@checked_labels.register_fake
def _(labels: Tensor, classes: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    return torch.empty_like(labels), labels.new_empty((), dtype=torch.float32)


def _look_later(extremes: Tensor, classes: int, ignore_index: int) -> None:
    _watch_optimizers()
    raise_findings(wait=False)
    module = torch.get_device_module(extremes.device)
    on_host, copied = extremes.to("cpu", non_blocking=True), module.Event()
    copied.record(module.current_stream(extremes.device))
    _pending.append(_Finding(on_host, copied, classes, ignore_index))


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(lambda *step: raise_findings(wait=False))
    os.register_at_fork(after_in_child=_pending.clear)


def raise_findings(*, wait: bool) -> None:
    while _pending and (wait or _pending[0].copied.query()):
        finding = _pending.popleft()
        finding.copied.synchronize()
        _refuse_bad(finding)


def _refuse_bad(finding: _Finding) -> None:
    for label in finding.extremes.tolist():
        if not 0 <= label < finding.classes:
            raise InputError(
                f"A batch has the label {label}, but the model has {finding.classes} classes and ignores only "
                f"{finding.ignore_index}; mend the data, or resize the model's embeddings to fit the tokenizer."
            )
