"""The accounts of the emulated GPU's allocator. The memory itself is the host's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

#: PyTorch's caching allocator rounds each tensor up to a block, and takes memory from the driver in segments.
_BLOCK_BYTES, _SEGMENT_BYTES = 512, 2 << 20
#: Larger tensors count to the large pool.
_SMALL_BYTES = 1 << 20
_POOLS = ("all", "small_pool", "large_pool")


@dataclass(slots=True)
class Statistic:
    """One entry of `memory_stats`, with PyTorch's names."""

    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def add(self, amount: int) -> None:
        self.current += amount
        if amount < 0:
            self.freed -= amount
        else:
            self.allocated += amount
            if self.current > self.peak:
                self.peak = self.current


@dataclass
class Card:
    """The GPU of one activation."""

    #: As `get_device_properties` gives them.
    properties: dict[str, Any]
    #: Told each new peak in bytes, and whether an allocation has failed.
    report: Callable[[int, bool], None]
    #: Adds a sentence to the report.
    note: Callable[[str], None]
    peak_bytes: int = 0
    #: The share of the memory that `set_per_process_memory_fraction` allows.
    fraction: float = 1.0

    @property
    def total_bytes(self) -> int:
        return int(self.properties["total_memory"])


class Allocator:
    """Counts the bytes of the GPU's tensors. Any free byte can serve any tensor: there is no fragmentation.

    It takes no lock, as the garbage collector may free a tensor in the middle of any of its methods.
    """

    def __init__(self) -> None:
        #: One for each activation that emulates a GPU. The program sees the last.
        self.cards: list[Card] = []
        self.allocated, self.requested, self.reserved = ({pool: Statistic() for pool in _POOLS} for _ in range(3))

    def room(self) -> int:
        """The bytes that can still be allocated."""
        card = self.cards[-1]
        return int(card.total_bytes * card.fraction) - self.allocated["all"].current

    def require(self, size_bytes: int) -> None:
        """Raise PyTorch's own error if so many more bytes do not fit."""
        if not size_bytes or size_bytes <= self.room():
            return
        card, used = self.cards[-1], self.allocated["all"].current
        card.report(card.peak_bytes, True)
        allowed = f", and this process may use {_size(card.total_bytes * card.fraction)}" if card.fraction < 1 else ""
        raise torch.OutOfMemoryError(
            f"XPU out of memory. Tried to allocate {_size(size_bytes)}. The emulated {card.properties['name']} has "
            f"{_size(card.total_bytes)}{allowed}. Tensors already take {_size(used)}. Use a smaller batch or model, "
            "or name a larger card as the target"
        )

    def allocate(self, size_bytes: int) -> None:
        if self.cards:  # a storage may be resized after the emulation has ended
            self.require(size_bytes)
        pool = self._count(size_bytes, 1)
        if (lacking := self.allocated[pool].current - self.reserved[pool].current) > 0:
            self._reserve(pool, _round_up(lacking, _SEGMENT_BYTES))
        used = self.allocated["all"].current
        for card in self.cards:
            if used > card.peak_bytes:
                card.peak_bytes = used
                card.report(used, False)

    def free(self, size_bytes: int) -> None:
        self._count(size_bytes, -1)

    def empty_cache(self) -> None:
        for pool in _POOLS[1:]:
            self._reserve(pool, _round_up(self.allocated[pool].current, _SEGMENT_BYTES) - self.reserved[pool].current)

    def reset_peaks(self) -> None:
        for statistic in self._statistics():
            statistic.peak = statistic.current

    def reset_totals(self) -> None:
        for statistic in self._statistics():
            statistic.allocated = statistic.freed = 0

    def free_and_total(self) -> tuple[int, int]:
        """As the driver sees it, for which reserved memory is taken."""
        total = self.cards[-1].total_bytes
        return max(total - self.reserved["all"].current, 0), total

    def nested_statistics(self) -> dict[str, Any]:
        kinds = {
            "active_bytes": self.allocated,
            "allocated_bytes": self.allocated,
            "requested_bytes": self.requested,
            "reserved_bytes": self.reserved,
        }
        return {
            kind: {pool: {name: getattr(each, name) for name in each.__slots__} for pool, each in pools.items()}
            for kind, pools in kinds.items()
        }

    def flat_statistics(self) -> dict[str, int]:
        nested = self.nested_statistics()
        return {
            f"{kind}.{pool}.{name}": value
            for kind, pools in nested.items()
            for pool, values in sorted(pools.items())
            for name, value in sorted(values.items())
        }

    def _count(self, size_bytes: int, sign: int) -> str:
        """Returns the pool."""
        pool = "small_pool" if size_bytes <= _SMALL_BYTES else "large_pool"
        rounded = sign * _round_up(size_bytes, _BLOCK_BYTES)
        for name in ("all", pool):
            self.allocated[name].add(rounded)
            self.requested[name].add(sign * size_bytes)
        return pool

    def _reserve(self, pool: str, change: int) -> None:
        self.reserved["all"].add(change)
        self.reserved[pool].add(change)

    def _statistics(self) -> list[Statistic]:
        return [*self.allocated.values(), *self.requested.values(), *self.reserved.values()]


def _round_up(size_bytes: int, unit: int) -> int:
    return -(-size_bytes // unit) * unit


def _size(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.2f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.2f} MiB"


#: There is one for the process, as tensors outlive activations.
allocator = Allocator()
