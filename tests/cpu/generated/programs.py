"""Runs a kernel of random statements and its twin in NumPy, which must give the same bits."""

import random
import runpy

import numpy
import pytest
import torch

import xpu_core
from cpu.generated.statements import Writer
from cpu.generated.twin import FLOATS, NUMPY, Pointer, cast
from support.stand_ins import StandInCompiler

_TRITON = """
import triton
from triton.language import *
from triton.language import atomic_add, atomic_max, atomic_xor, cast, max, min, sum

{fences}
@triton.jit"""
_FENCES = """
@triton.jit
def store(pointer, value, mask=None):
    debug_barrier()
    triton.language.store(pointer, value, mask)
    debug_barrier()
"""


def check(seed, folder, *, fenced=False, **fixed):
    """Under the active runtime. With several warps, the statements may race unless their stores are `fenced`.

    A wrong answer then passes only if the race check finds that race, and the fenced kernel is right. The check is
    not asked where LLVM has split a loop by lane, as the lanes of one warp may then race too.
    """
    rng, values = random.Random(seed), numpy.random.default_rng(seed)
    (writer := Writer(rng)).write()
    (path := folder / f"kernel_{seed}_{fenced}.py").write_text(
        _TRITON.format(fences=_FENCES * fenced) + writer.source("@triton.jit")
    )
    kernel, twin = runpy.run_path(str(path))["kernel"], dict(NUMPY)
    exec(writer.source(""), twin)

    size, dtype, programs = writer.size, getattr(torch, writer.dtype), rng.choice((1, 3))
    options = {"num_warps": rng.choice((1, 1, 2, 4, 8, 16)), "warp_size": rng.choice((16, 32))} | fixed
    largest, width = 1 if writer.dtype in FLOATS else 99, size - rng.choice((0, size // 3))
    x, state = cast(values.integers(-largest, largest + 1, (2, 12 * size)), writer.dtype)
    inputs = [x, values.integers(-2, 3, writer.columns**2), values.integers(1, 9, size)]
    types = [dtype, torch.int32, torch.int64, dtype, torch.int32, torch.int32, dtype]
    for rows, shift in ((2, 6 * size), (3, 0), (5, size // 2)):  # T lies apart from S, on it, and across it
        blanks = [numpy.zeros(count, "int64") for count in (programs * size, 7, programs * writer.rows)]
        arrays = [*inputs, *blanks, state.copy()]
        tensors = [torch.tensor(array).to(kind) for array, kind in zip(arrays, types, strict=True)]
        compiled = kernel[(programs,)](*tensors, tensors[-1][shift:], rows, width, **options)
        for program in range(programs):
            twin["program_id"] = lambda axis, program=program: program
            with numpy.errstate(over="ignore", divide="ignore"):
                twin["kernel"](*map(Pointer, arrays), Pointer(arrays[-1], shift), rows, width)
        is_right = all((ours.long().numpy() == theirs).all() for ours, theirs in zip(tensors, arrays, strict=True))
        if not (is_right or fenced or fixed) and ".split.us" in compiled.asm["llir"]:
            return check(seed, folder, fenced=True)
        if not (is_right or fenced or fixed) and compiled.metadata.num_warps == options["num_warps"] > 1:
            with xpu_core.activate(check="races"), pytest.raises(xpu_core.CheckError, match="no barrier between"):
                check(seed, folder, **options)
            return check(seed, folder, fenced=True)
        assert is_right, f"seed {seed}, {options}, rows={rows}, width={width}:\n{writer.source('')}"
    return None


def check_under_fit(seed, folder):
    """Intel's compiler finds no spill in kernels so small, so a stand-in reports one up to some number of warps."""
    enough = random.Random(seed).choice((4, 8, 32))
    spilling = StandInCompiler(lambda program, mode: 65536 // program.num_warps * (program.num_warps < enough))
    with xpu_core.activate(device="cpu", target="bmg", policy="fit", plugins=[spilling], cache_dir=folder / "cache"):
        check(seed, folder)
