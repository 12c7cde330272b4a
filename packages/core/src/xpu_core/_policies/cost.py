"""A model of how costly a config is on a GPU. Its figure has no unit and only orders the configs of one kernel.

The rates are those of an Xe2 vector engine for each clock, to the nearest power of two.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from xpu_core import Product, Target, Workload

_LANES = 16
#: The smallest tile that one matrix instruction gives, as rows and columns.
_MATRIX_ROWS, _MATRIX_COLUMNS = 8, 16
#: Bytes of operands that a matrix engine multiplies and adds in a clock.
_MATRIX_BYTES = 256
#: Bytes in a clock: from a core's cache or local memory to one of its engines, and from memory to a core.
_ENGINE_BYTES, _CORE_BYTES = 32, 32
_CACHE_LINE_BYTES, _WIDEST_BYTES = 64, 16
#: Clocks that a warp spends on a message to memory, on a turn of a loop, on a barrier, and on starting.
_MESSAGE, _TURN, _BARRIER, _START = 8, 16, 32, 128
#: Clocks for which a warp waits for memory, and the most bytes for which it can wait at once.
_LATENCY, _BYTES_IN_FLIGHT = 512, 1024
#: The share of the register file that is left for data, beside addresses and temporaries.
_USABLE = 0.75


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What a config's machine code is like: predicted from its workload, or read from its build."""

    num_warps: int
    registers: int
    spill_bytes: int
    spills_in_loop: bool
    occupancy: float
    uses_matrix_engine: bool
    uses_block_io: bool
    #: The most bytes that a lane moves in one message.
    access_bytes: int = _WIDEST_BYTES


def predict(workload: Workload, num_warps: int, grf_mode: str, target: Target) -> Machine:
    """It takes the smallest register mode that the data fits, as the policies do."""
    need = needed_bytes(workload, num_warps) / _USABLE
    modes = [mode for mode in target.grf_modes if num_warps <= target.max_warps(mode, _LANES)] or target.grf_modes[:1]
    sizes = [int(mode) for mode in ([grf_mode] if grf_mode.isdecimal() else modes)]
    registers = next((size for size in sizes if need <= size * target.register_bytes), sizes[-1])
    spill_bytes = max(int(need) - registers * target.register_bytes, 0) * target.is_gpu
    return Machine(
        num_warps=num_warps,
        registers=registers,
        spill_bytes=spill_bytes,
        spills_in_loop=bool(spill_bytes and workload.turns),
        occupancy=target.occupancy(registers, num_warps, 0),
        uses_matrix_engine=has_matrix_engine(target) and any(each.suits_matrix_engine for each in workload.products),
        uses_block_io="block_io" in target.features and any(each.is_block for each in workload.accesses),
    )


def has_matrix_engine(target: Target) -> bool:
    return "dpas" in target.features or target.modes_are_caps


def needed_bytes(workload: Workload, num_warps: int) -> float:
    """A warp's share of the live data. Several warps need the same rows or columns of a product's operands."""

    def repeated(product: Product) -> float:
        once = (product.rows + product.columns) * product.depth * product.item_bytes / num_warps
        return _operand_bytes(product, num_warps) - once

    return workload.live_bytes / num_warps + max(map(repeated, workload.products), default=0)


def cost(workload: Workload, programs: int, machine: Machine, target: Target) -> float:
    """The engines' work, plus the traffic to memory, plus the waiting that other programs cannot fill."""
    engines = target.cores * target.engines_per_core
    threads = max(machine.occupancy * engines * target.threads_by_registers[0][1], machine.num_warps)
    warps = programs * machine.num_warps
    work = warps * _warp_clocks(workload, machine) / max(min(engines, warps), 1)
    traffic = programs * moved_bytes(workload) / (_CORE_BYTES * max(min(target.cores, programs), 1))
    waits = max(workload.turns + 1, moved_bytes(workload) / machine.num_warps / _BYTES_IN_FLIGHT)
    waiting = max(warps / threads, 1) * waits * _LATENCY
    return work + traffic + waiting


def moved_bytes(workload: Workload) -> float:
    """A short row still moves a whole cache line. A vector beside larger tiles is taken to come from the cache."""
    largest = max((each.size_bytes for each in workload.accesses), default=0)
    tiles = [each for each in workload.accesses if each.size_bytes > each.row_bytes or each.size_bytes * 2 > largest]
    return sum(each.size_bytes * max(_CACHE_LINE_BYTES / each.row_bytes, 1) * each.times for each in tiles)


def operations(workload: Workload) -> float:
    products = sum(2 * each.rows * each.columns * each.depth * each.times for each in workload.products)
    return products + workload.float_operations


def _warp_clocks(workload: Workload, machine: Machine) -> float:
    warps = machine.num_warps
    clocks = _START + workload.turns * _TURN + workload.float_operations / warps / _LANES
    for product in workload.products:
        on_engine = machine.uses_matrix_engine and product.suits_matrix_engine
        rate = _MATRIX_BYTES / product.item_bytes if on_engine else _LANES
        multiplying = math.prod(_warp_tile(product, warps)) * product.depth / rate
        clocks += (multiplying + _operand_bytes(product, warps) / _ENGINE_BYTES) * product.times
    for access in workload.accesses:
        width = _WIDEST_BYTES * 4 if access.is_block and machine.uses_block_io else machine.access_bytes
        clocks += max(access.size_bytes / (warps * _LANES * width), 1) * _MESSAGE * access.times
    for reduction in workload.reductions:
        rows = max(reduction.rows / warps, 1)
        # Several warps exchange the result through local memory, and before that the parts of a row that they share.
        barriers = 2 * (warps > 1) + 2 * (warps > reduction.rows)
        steps = math.log2(min(reduction.length, 2 * _LANES))
        clocks += (rows * steps * 2 + barriers * _BARRIER) * reduction.times
    # What is spilled is written and read again, and a warp waits for it.
    times = max(workload.turns, 1) if machine.spills_in_loop else 1
    return clocks + machine.spill_bytes / _CACHE_LINE_BYTES * 2 * _MESSAGE * times


def _warp_tile(product: Product, num_warps: int) -> tuple[float, float]:
    """The rows and columns of the result that one warp computes. Warps beyond those that it can feed repeat work."""
    area = max(product.rows * product.columns / num_warps, _MATRIX_ROWS * _MATRIX_COLUMNS)
    columns = min(max(math.sqrt(area), area / product.rows, _MATRIX_COLUMNS), product.columns)
    return area / columns, columns


def _operand_bytes(product: Product, num_warps: int) -> float:
    return sum(_warp_tile(product, num_warps)) * product.depth * product.item_bytes
