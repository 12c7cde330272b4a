"""Launches whose tensors share memory. Most do not, so the build that keeps a warp in step for them is made late."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xpu_core._model.locks import ProcessLock
from xpu_core._model.types import Launcher


class OverlapLauncher:
    """Uses the launcher that `load_ordered` gives if the two arguments of any of the `pairs` may overlap."""

    def __init__(self, plain: Launcher, load_ordered: Callable[[], Launcher], pairs: Sequence[tuple[int, int]]) -> None:
        self._plain, self._load_ordered, self._pairs = plain, load_ordered, pairs
        self._places = {place for pair in pairs for place in pair}
        self._ordered: Launcher | None = None
        self._lock = ProcessLock()

    def __call__(self, grid_x: int, grid_y: int, grid_z: int, stream: int, /, *values: Any) -> None:
        launcher = self._plain
        if self._may_overlap(values):
            with self._lock():
                launcher = self._ordered = self._ordered or self._load_ordered()
        launcher(grid_x, grid_y, grid_z, stream, *values)

    def close(self) -> None:
        self._plain.close()
        with self._lock():
            self._ordered = self._ordered or self._plain  # which refuses further launches
            self._ordered.close()

    def _may_overlap(self, values: Sequence[Any]) -> bool:
        try:
            storages = {place: values[place].untyped_storage() for place in self._places}
        except (AttributeError, IndexError, RuntimeError):  # a bare address may lead anywhere
            return True
        spans = {place: (start := each.data_ptr(), start + each.nbytes()) for place, each in storages.items()}
        return any(spans[a][0] < spans[b][1] and spans[b][0] < spans[a][1] for a, b in self._pairs)
