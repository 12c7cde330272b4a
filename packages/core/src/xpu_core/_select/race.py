"""Finds the fastest of a kernel's configs: a brief timing of each as it is built, then longer ones of the best."""

from __future__ import annotations

from xpu_core._triton.autotune import Round, Timing, milliseconds

_BRIEF_MS, _FINAL_MS = 8, 40
#: So many of the fastest get a longer timing, if they are within this factor of the first.
_FINALISTS, _CLOSE = 4, 1.1
#: The samples of an undisturbed timing lie within this factor, from the fastest fifth to the slowest.
_STEADY = 1.05


class Race:
    """A kernel that has a `do_bench` of its own gets one call of it for each config, as in Triton."""

    def __init__(self, round_: Round) -> None:
        self._round = round_
        self._times: dict[int, Timing] = {}
        self._disturbed: list[int] = []

    def enter(self, index: int, *, during_builds: bool) -> None:
        if self._round.timer:
            self._times[index] = self._round.time(index)
            return
        self._times[index] = _, fast, slow = self._round.time_for(index, _BRIEF_MS)
        # A building thread can hold Python's lock between a start event and its launch. One sample shows no spread.
        if during_builds and not fast < slow <= fast * _STEADY:
            self._disturbed.append(index)

    def finish(self) -> dict[int, Timing]:
        """The timing of each config by its index, once all builds have ended."""
        if self._round.timer:
            return self._times
        self._time([index for index in self._disturbed if self._time_ms(index) < float("inf")], _BRIEF_MS)
        leaders = sorted(self._times, key=self._time_ms)[:_FINALISTS]
        waiting = [index for index in leaders if self._time_ms(index) < self._time_ms(leaders[0]) * _CLOSE]
        finalists: set[int] = set()
        while waiting:  # a longer run can be slower, as the GPU heats up, so a brief timing must not win against one
            self._time(waiting, _FINAL_MS)
            finalists.update(waiting)
            waiting = list({min(self._times, key=self._time_ms)} - finalists)
        return self._times

    def _time(self, indices: list[int], duration_ms: int) -> None:
        self._times |= {index: self._round.time_for(index, duration_ms) for index in indices}

    def _time_ms(self, index: int) -> float:
        return milliseconds(self._times[index])
