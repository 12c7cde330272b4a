"""The launches behind log-probabilities and divergences. Logits are a matrix from `new_logits`, or its first rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.device import Device, device_of
from xpu_core_kernels._lib.layout import ceil_div, padded_width
from xpu_core_kernels._lib.sharding import gathered
from xpu_core_kernels._lib.tiles import LANES, LONG_ROW, Budget, Tile, Tiling
from xpu_core_kernels._ops.losses.distributions import kernels

_SCAN = Tiling(cuda=lambda gpu: [Budget(32, 2, 2)], intel=lambda gpu: gpu.single_rows(2, 8))
_PAIRS = Tiling(cuda=lambda gpu: [Budget(16, 4, 4)], intel=lambda gpu: gpu.single_rows(2, 8))
_MERGE = Tile(1, LANES, warps=1, whole_rows=False)
FIELDS = 8
PEAK, TOTAL, MOMENT, PICKED, SQUARES, PLAIN, _, PREDICTED = range(FIELDS)


class Softmax(NamedTuple):
    """How a head's logits become a distribution."""

    sharpness: float
    """1 / temperature."""
    softcap: float
    """0 if the logits are not capped."""


class Objective(NamedTuple):
    """What is computed, apart from the tensors."""

    classes: int
    ignore_index: int
    student: Softmax
    teacher: Softmax | None
    """None for the target's log-probability."""
    beta: float
    first_class: int
    """The first of the classes that this rank's heads have."""
    group: str
    """The process group whose ranks share the classes, if any does."""

    @property
    def weights(self) -> tuple[float, float]:
        """The weights of KL(student || mixture) and of KL(teacher || mixture) in the divergence."""
        return (1.0 - self.beta, self.beta) if 0.0 < self.beta < 1.0 else (self.beta, 1.0 - self.beta)


class Rows(NamedTuple):
    """What the kernels know of each token."""

    target: Tensor
    summary: Tensor
    teacher_summary: Tensor
    terms: Tensor
    """KL(student || mixture) and KL(teacher || mixture). Like the teacher's summary, it may have no columns."""

    def part(self, rows: slice) -> "Rows":
        return Rows(*(each[rows] for each in self))


def new_logits(x: Tensor, height: int, width: int) -> Tensor:
    """An uninitialised matrix with rows padded to whole vectors. That also speeds up an odd vocabulary's products."""
    return x.new_empty((height, padded_width(width)))[:, :width]


def _blocks(tiling: Tiling, logits: Tensor) -> tuple[Device, Tile, int]:
    device = device_of(logits)
    tile = device.tile(tiling, LONG_ROW, logits.itemsize)
    return device, tile, ceil_div(logits.shape[1], tile.columns)


def _pair(objective: Objective) -> tuple[tuple[float, ...], tuple[int, ...]]:
    """The last scalars and the first constants of the kernels that see both heads."""
    student, teacher, beta = objective.student, objective.teacher, objective.beta
    kind = {0.0: kernels.FORWARD_KL, 1.0: kernels.REVERSE_KL}.get(beta, kernels.JSD) if teacher else kernels.LOGPROB
    teacher = teacher or Softmax(1.0, 0.0)
    return (*student, *teacher, beta, objective.weights[0]), (kind.value, student.softcap > 0, teacher.softcap > 0)


def scan(logits: Tensor, target: Tensor, objective: Objective, softmax: Softmax, moments: bool, out: Tensor) -> None:
    """Fill `out` with each row's summary."""
    height, width = logits.shape
    device, tile, blocks = _blocks(_SCAN, logits)
    pieces = out.new_empty((height, blocks, FIELDS))
    device.launch(
        kernels.distribution_scan,
        height * blocks,
        tile,
        (logits, target, pieces),
        (width, logits.stride(0), objective.first_class, objective.ignore_index, *softmax),
        (softmax.softcap > 0, moments, tile.columns),
    )
    _merge(pieces, softmax, out)
    if objective.group:
        _merge(gathered(out, objective.group).transpose(0, 1).contiguous(), softmax, out)


def _merge(pieces: Tensor, softmax: Softmax, out: Tensor) -> None:
    """Fill `out` from summaries of shape (rows, pieces, FIELDS)."""
    scalars = (pieces.shape[1], softmax.sharpness)
    device_of(out).launch(kernels.distribution_merge, len(out), _MERGE, (pieces, out), scalars, (_MERGE.columns,))


def compare(logits: Tensor, teacher_logits: Tensor, rows: Rows, objective: Objective) -> None:
    """Fill `rows.terms`, given both summaries."""
    height, width = logits.shape
    device, tile, blocks = _blocks(_PAIRS, logits)
    pieces = rows.terms.new_empty((height, blocks, 2))
    scalars, constants = _pair(objective)
    device.launch(
        kernels.divergence_scan,
        height * blocks,
        tile,
        (logits, teacher_logits, rows.target, rows.summary, rows.teacher_summary, pieces),
        (width, logits.stride(0), objective.ignore_index, *scalars),
        (*constants, tile.columns),
    )
    torch.sum(pieces, 1, out=rows.terms)
    if objective.group:
        torch.sum(gathered(rows.terms, objective.group), 0, out=rows.terms)


def gradient(
    logits: Tensor,
    teacher_logits: Tensor | None,
    rows: Rows,
    objective: Objective,
    first_class: int,
    dvalue: Tensor,
    dentropy: Tensor | None = None,
) -> None:
    """Replace `logits` by their gradient."""
    height, width = logits.shape
    device, tile, blocks = _blocks(_PAIRS, logits)
    scalars, constants = _pair(objective)
    first_class += objective.first_class
    known = (rows.target, rows.summary, None, None) if teacher_logits is None else rows
    device.launch(
        kernels.distribution_backward,
        height * blocks,
        tile,
        (logits, teacher_logits, *known, dvalue, dentropy),
        (width, logits.stride(0), first_class, objective.classes, objective.ignore_index, *scalars),
        (*constants, tile.columns),
    )
