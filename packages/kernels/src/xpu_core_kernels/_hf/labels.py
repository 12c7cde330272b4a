"""Raises an error for a label out of range, without making every step wait for the GPU.

Each loss copies its smallest and largest label to the host asynchronously. Results that have arrived are checked in the
model's next loss and before its optimizer's step. Only saving the model waits for them. Until the error is raised the
loss is NaN, and the bad label is left out of the gradients, because other ranks do not know of it and may write a
checkpoint.
"""

import collections
import functools
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from xpu_core_kernels._hf.wrappers import replaces
from xpu_core_kernels._lib.capture import is_capturing
from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._lib.origins import at_trace_time


class _LabelCheck(NamedTuple):
    """The label range of one batch, on its way to the host."""

    #: The least and the greatest label that is not ignored, once `copied` has happened.
    extremes: Tensor
    copied: Any
    classes: int
    ignore_index: int

    def bad_label(self) -> int | None:
        return next((label for label in self.extremes.tolist() if not 0 <= label < self.classes), None)

    def refuse_bad(self) -> None:
        if (label := self.bad_label()) is not None:
            raise InputError(
                f"A batch has the label {label}, but the model has {self.classes} classes and ignores only "
                f"{self.ignore_index}; mend the data, or resize the model's embeddings to fit the tokenizer."
            )


class _LabelChecks:
    """One model's label checks that have not been read yet, oldest first."""

    def __init__(self, model: nn.Module) -> None:
        self.number, self.model = next(_numbers), weakref.ref(model)
        self.pending: collections.deque[_LabelCheck] = collections.deque()

    def has_bad(self, *, wait: bool) -> bool:
        """Discard the checks that have passed. Returns True if the first one left has failed."""
        while self.pending and (wait or self.pending[0].copied.query()):
            self.pending[0].copied.synchronize()
            if self.pending[0].bad_label() is not None:
                return True
            self.pending.popleft()
        return False


class _Running(threading.local):
    def __init__(self) -> None:
        self.model = 0
        """The number of the model whose `forward` this thread is in."""


_numbers, _running = itertools.count(1), _Running()
_by_id: dict[int, _LabelChecks] = {}
_by_number: weakref.WeakValueDictionary[int, _LabelChecks] = weakref.WeakValueDictionary()


def track_labels(model: nn.Module) -> None:
    """Keep a queue of label checks for `model`, for as long as it lives."""
    if id(model) not in _by_id:
        checks = _by_id[id(model)] = _LabelChecks(model)
        _by_number[checks.number] = checks
        weakref.finalize(model, _by_id.pop, id(model))


@functools.cache
def with_label_tracking(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `forward`, so that the losses that it computes queue their label checks on its model."""

    @replaces(forward)
    def owning(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        outer, _running.model = _running.model, _number_of(id(self))
        try:
            return forward(self, *args, **kwargs)
        finally:
            _running.model = outer

    return owning


@at_trace_time
def _number_of(identity: int) -> int:
    """A model's serial number. Unlike `id`, it is the same in every run, so compiled graphs stay cached."""
    return _by_id[identity].number if identity in _by_id else 0


def checked_labels(labels: Tensor, classes: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The labels with any bad one ignored, and a term for the loss: NaN if there was one, or else 0."""
    return _checked_labels(labels, classes, ignore_index, _running.model)  # type: ignore[no-any-return]


@torch.library.custom_op("xpu_core_kernels::checked_labels", mutates_args=())
def _checked_labels(labels: Tensor, classes: int, ignore_index: int, model: int) -> tuple[Tensor, Tensor]:
    counted = labels.where(labels != ignore_index, 0)
    is_bad = counted != counted.clamp(0, classes - 1)
    if labels.numel() and not is_capturing(labels):
        check = _LabelCheck(torch.stack(counted.aminmax()), None, classes, ignore_index)
        if _is_on_host(labels) or model not in _by_number:  # Outside a model, nothing would look later.
            check.refuse_bad()
        else:
            _check_later(check, _by_number[model])
    return labels.masked_fill(is_bad, ignore_index), torch.where(is_bad.any(), math.nan, 0.0).float()


@_checked_labels.register_fake
def _(labels: Tensor, classes: int, ignore_index: int, model: int) -> tuple[Tensor, Tensor]:
    return torch.empty_like(labels), labels.new_empty((), dtype=torch.float32)


def _is_on_host(labels: Tensor) -> bool:
    return labels.is_cpu


def _check_later(check: _LabelCheck, checks: _LabelChecks) -> None:
    _watch_optimizers()
    if checks.has_bad(wait=False):
        checks.pending.popleft().refuse_bad()
    device = check.extremes.device
    module = torch.get_device_module(device)
    on_host, copied = check.extremes.to("cpu", non_blocking=True), module.Event()
    copied.record(module.current_stream(device))
    checks.pending.append(check._replace(extremes=on_host, copied=copied))


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    os.register_at_fork(after_in_child=_forget)


def _forget() -> None:
    for checks in _by_id.values():
        checks.pending.clear()


def _before_step(optimizer: Any, *arguments: object) -> None:
    for checks in list(_by_id.values()):
        if checks.has_bad(wait=False) and (model := checks.model()) is not None:
            trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
            if not trained.isdisjoint(map(id, model.parameters())):
                checks.pending.popleft().refuse_bad()


def raise_label_errors(model: nn.Module) -> None:
    """Wait for all the model's label checks, and raise if one has failed."""
    if (checks := _by_id.get(id(model))) and checks.has_bad(wait=True):
        checks.pending.popleft().refuse_bad()
