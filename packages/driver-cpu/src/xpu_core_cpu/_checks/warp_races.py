"""Whether a load that races with another warp's write matters.

Triton often has every warp load a small tensor that only one of them goes on to use, and that is no fault. So the
kernel runs again with wrong values from the racing loads. It does so with the warps in both orders, since a load is
only seen to race once the write has happened.
"""

from __future__ import annotations

import numpy

from xpu_core import DeviceAssertError
from xpu_core_cpu._checks.launch import Finding, Launch
from xpu_core_cpu._checks.monitor import EVERY_SITE, NO_SITE
from xpu_core_cpu._checks.operands import Snapshot, restore


def confirmed_race(launch: Launch, before: Snapshot, after: Snapshot) -> Finding | None:
    """The first of the launch's suspects on which a result depends. The caller restores the results."""
    suspects = launch.suspects

    def outcome(is_reversed: bool, corrupted_site: int) -> Snapshot | None:
        restore(before)
        try:
            finding = launch.run(races=True, reverse_warps=is_reversed, corrupted_site=corrupted_site)
        except DeviceAssertError:
            return None
        return None if finding else launch.results()

    for is_reversed in (False, True):
        # Atomics may round differently in the other order, so that has a baseline of its own.
        expected = outcome(True, NO_SITE) if is_reversed else after
        if not _are_same(expected, outcome(is_reversed, EVERY_SITE)):
            guilty = (site for site in suspects if not _are_same(expected, outcome(is_reversed, site)))
            return suspects[next(guilty, min(suspects))]
    return None


def _are_same(first: Snapshot | None, second: Snapshot | None) -> bool:
    if first is None or second is None:
        return False
    return all(numpy.array_equal(data, second[operand]) for operand, data in first.items())
