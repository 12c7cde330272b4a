"""Runs a generated matrix product on ragged, padded and misaligned matrices, against NumPy.

The factors are -1, 0 and 1, so every sum is exact in every type. Between the rows and around each matrix lies another
number, which shows in the result if it is read, and must still be there afterwards.
"""

import random
import runpy

import numpy
import torch

from cpu.generated.matrix_kernels import MatrixKernel
from support.stand_ins import without_native_builds

_TORCH_NAMES = {"float8e5": "float8_e5m2", "float8e4nv": "float8_e4m3fn"}
_FILLER, _MARGIN, _LINE = 96, 256, 64
#: Shapes that are arguments cost no new build, so such a kernel gets more launches.
_LAUNCHES = 4


def _dtype(name):
    return getattr(torch, _TORCH_NAMES.get(name, name))


def _round_up(number, multiple):
    return -(-number // multiple) * multiple


def _sizes(kernel, habits, rng):
    """The kernel's integer arguments. `habits` decides which are multiples of 16, and so which build serves them.

    Constants may be anything. Arguments keep to the hardware's rules wherever Triton will use 2D blocks on trust: rows
    have at least a cache line, and those that start inside a line have room for it in their pitch.
    """
    sizes = {}
    for axis, tile in kernel.tile.items():
        along = [each for each in kernel.matrices if axis in each.axes]
        multiple = tile if any(each.must_be_whole_tiles for each in along) else habits.choice((1, 16, 16))
        rows = [_LINE // _dtype(each.dtype).itemsize for each in along if each.has_surface and each.axes[1] == axis]
        least = 1 if kernel.has_constant_shapes else max([2, *rows])
        length = _round_up(rng.randint(least, max(least, tile * 5 // 2)), multiple)
        if multiple == 1:
            length = _round_up(length, rng.choice((1, 2, 4, 8))) if kernel.has_constant_shapes else length | 1
        sizes[axis] = length
    for matrix in kernel.matrices:
        line, (rows, columns) = _LINE // _dtype(matrix.dtype).itemsize, (sizes[axis] for axis in matrix.axes)
        # A descriptor's base and strides must be multiples of 16 bytes.
        units = (line // 4, line) if matrix.way.startswith("descriptor") else (1, 2, line // 4, line, line, line)
        unit, skips = habits.choice(units), habits.random() < 0.3
        if not kernel.has_constant_shapes:
            unit = max(unit, 16) if unit > 2 else 1
        skip = unit * rng.choice((1, 3)) * skips
        is_roomy = skip % line and (not kernel.has_constant_shapes or not matrix.has_surface or rng.random() < 0.5)
        pitch = _round_up(columns + 2 * line * bool(is_roomy) + rng.choice((0, 0, 5, 40)), unit)
        pitch |= unit == 1 and not kernel.has_constant_shapes
        stride = _round_up(rows * pitch + rng.randrange(2), line)
        sizes |= {f"{matrix.name}_pitch": pitch, f"{matrix.name}_stride": stride, f"{matrix.name}_skip": skip}
    return sizes


def _in_memory(matrix, values, sizes):
    """The whole allocation, in the matrix's own type."""
    pitch, stride, skip = (sizes[f"{matrix.name}_{what}"] for what in ("pitch", "stride", "skip"))
    memory = torch.full((2 * _MARGIN + skip + len(values) * stride,), float(_FILLER))
    strides = (stride, 1, pitch) if matrix.is_column_major else (stride, pitch, 1)
    memory.as_strided(values.shape, strides, _MARGIN + skip).copy_(torch.from_numpy(values))
    return memory.to(_dtype(matrix.dtype))


def _expected(kernel, a, b, c, extra):
    total, width = a @ b, kernel.tile["N"]
    if "bias" in kernel.epilogue:
        return total + extra[: total.shape[2]]
    if kernel.epilogue == "add":
        return total + c
    for start in range(0, total.shape[2], width):  # these work on each tile by itself
        tile = total[:, :, start : start + width]
        if kernel.epilogue == "row sums":
            tile += tile.sum(2, keepdims=True)
        elif kernel.epilogue == "second product":
            tile[:] = tile @ extra[: width * width].reshape(width, width)[: tile.shape[2], : tile.shape[2]]
    return total


def check(seed, folder, **settings):
    """Builds one kernel under these settings, and returns how often it was launched."""
    rng, numbers = random.Random(seed), numpy.random.default_rng(seed)
    kernel, target = MatrixKernel(rng), rng.choice(("bmg", "bmg", "bmg", "pvc", "lnl", "dg2"))
    (path := folder / f"matrices_{seed}.py").write_text(kernel.source())
    launches = 1 if kernel.has_constant_shapes else _LAUNCHES
    with without_native_builds(target, has_old_driver=seed % 8 == 7, **settings):
        function = runpy.run_path(str(path))["kernel"]
        for _ in range(launches):
            sizes, batch = _sizes(kernel, random.Random(seed), rng), rng.choice((1, 2, 3))
            values = [
                numbers.integers(-1, 2, (batch, sizes[each.rows], sizes[each.columns])) for each in kernel.matrices
            ]
            extra = numbers.integers(-1, 2, 4096)
            tensors = [_in_memory(*each, sizes) for each in zip(kernel.matrices, values, strict=True)]
            grid = (*(-(-sizes[axis] // kernel.tile[axis]) for axis in "MN"), batch)
            arguments = [*(each[_MARGIN:] for each in tensors), torch.from_numpy(extra).to(_dtype(kernel.c.dtype))]
            function[grid](*arguments, **sizes, **kernel.options)
            wrong = tensors[2] != _in_memory(kernel.c, _expected(kernel, *values, extra), sizes)
            case = f"seed {seed} on {target}, batch {batch}, {sizes}, {kernel.options}"
            assert not wrong.any(), f"{wrong.sum()} elements are wrong with {case}:\n{kernel.source()}"
    return launches
