"""For generated kernels, what reaches Intel's driver is what the CPU device computed the right answer with.

Each kernel writes down the bits of its arguments, its grid and a sum that needs local memory. Both devices get the same
host memory, so even the addresses must be equal.
"""

import ctypes
import dataclasses
import math
import random
import runpy
import struct

import pytest
import torch

import xpu_core
from l0.harness.machine import BMG, PVC
from l0.harness.remote import on
from l0.harness.spy import Spy
from l0.harness.trace import Trace
from xpu_core_l0 import Buffer, CommandList

INTEGERS = [f"{sign}{bits}" for sign in "iu" for bits in (8, 16, 32, 64)]
KINDS = ["*fp32", "*i8", "i1", *INTEGERS, "fp32", "fp64", "constexpr"]
FLOATS = [0.0, -0.0, 1.5, -1e-3, 1e-40, 3e38, 1e300, math.inf]
BITS = {"*": "{}.to(tl.int64)", "fp32": "{}.to(tl.int32, bitcast=True)", "fp64": "{}.to(tl.int64, bitcast=True)"}
SUMMED = 512


def write_kernel(folder, kinds):
    names = [f"a{n}: tl.constexpr" if kind == "constexpr" else f"a{n}" for n, kind in enumerate(kinds)]
    lines = [
        "import triton",
        "import triton.language as tl",
        "@triton.jit",
        f"def generated(out, {', '.join(names)}):",
        f"    # {folder}",  # SPIR-V names its source file, so no other folder's may come from the cache
        "    tl.store(out, out.to(tl.int64))",
        *(
            f"    tl.store(out + {1 + n}, {BITS.get(kind, BITS.get(kind[0], '{}')).format(f'a{n}')}.to(tl.int64))"
            for n, kind in enumerate(kinds)
            if kind != "constexpr"
        ),
        *(f"    tl.store(out + {100 + axis}, tl.num_programs({axis}))" for axis in range(3)),
        f"    tl.store(out + 103, tl.sum(tl.load(out + {SUMMED} + tl.arange(0, {SUMMED}))))",
    ]
    (folder / "generated.py").write_text("\n".join(lines) + "\n")
    return runpy.run_path(str(folder / "generated.py"))["generated"]


def draw(kind, rng, memory):
    if kind[0] == "*":
        return rng.choice([None, memory.data_ptr() + 4 * rng.randrange(64)])
    if kind in ("fp32", "fp64"):
        return rng.choice([*FLOATS, rng.uniform(-9, 9)])
    if kind in ("i1", "constexpr"):
        return kind == "constexpr" or rng.random() < 0.5
    bits = int(kind[1:])
    low = -(2 ** (bits - 1)) * (kind[0] == "i")
    return rng.choice([low, low + 2**bits - 1, 0, rng.randrange(low, low + 2**bits)])


def expected_bits(kind, value):
    if kind in ("fp32", "fp64"):
        return torch.tensor(value, dtype=torch.float32 if kind == "fp32" else torch.float64).numpy().tobytes()
    size = 8 if kind[0] == "*" else max(int(kind[1:]) // 8, 1)
    return (int(value or 0) % 256**size).to_bytes(size, "little")


def check_signature(xpu, folder, seed):
    from triton.compiler import ASTSource, compiler

    rng = random.Random(seed)
    kinds = rng.sample(KINDS, len(KINDS)) if seed == 0 else rng.choices(KINDS, k=rng.randrange(1, 40))
    types = {"out": "*i64"} | {f"a{n}": kind for n, kind in enumerate(kinds)}
    source = ASTSource(write_kernel(folder, kinds), types, {name: True for name in types if types[name] == "constexpr"})
    options = {"num_warps": rng.choice([1, 2, 4, 8]), "threads_per_warp": rng.choice([16, 32])}
    live = [(n, kind) for n, kind in enumerate(kinds) if kind != "constexpr"]
    on_cpu, on_gpu = Spy(), Spy()
    with Buffer(16 * SUMMED, host=True) as memory, CommandList() as commands, Trace() as trace:
        out = torch.frombuffer((ctypes.c_char * memory.nbytes).from_address(memory.data_ptr()), dtype=torch.int64)
        with xpu_core.activate(device="cpu", target="pvc", plugins=[on_cpu]):
            cpu_kernel = compiler.compile(source, options=options)
        with xpu_core.activate(plugins=[on_gpu]):
            gpu_kernel = compiler.compile(source, options=options)
        program, gpus = (spy.loads[0][0].program for spy in (on_cpu, on_gpu))
        if b"SPV_INTEL_predicated_io" in gpus.spirv:  # the CPU device gets plain accesses in place of those
            gpus = dataclasses.replace(gpus, spirv=program.spirv)
        assert program == gpus  # the SPIR-V too
        scratch = tuple(8 for param in program.params if param.type == "null")
        for _ in range(8):
            grid, values = tuple(rng.randrange(1, 4) for _ in range(3)), [draw(kind, rng, memory) for kind in kinds]
            out.copy_(torch.arange(2 * SUMMED))
            cpu_kernel[grid](out, *values)
            bits = {n: expected_bits(kind, values[n]) for n, kind in live}
            seen = [struct.pack("<q", out[0]), *(struct.pack("<q", out[1 + n])[: len(bits[n])] for n in bits)]
            assert seen == [struct.pack("<Q", memory.data_ptr()), *bits.values()]
            assert out[100:104].tolist() == [*grid, sum(range(SUMMED, 2 * SUMMED))]

            for stream in (None, commands.stream):
                gpu_kernel[grid](memory, *values, stream=stream)
                launch = trace.launches[-1]
                visible, hidden = launch.arguments[: len(seen)], launch.arguments[len(seen) :]
                assert [bytes(value) for value in visible] == seen  # a null pointer is a size: that many zeros
                assert hidden == scratch + ((program.local_memory_bytes,) if program.local_memory_bytes else ())
                assert launch.group == (options["num_warps"] * options["threads_per_warp"], 1, 1)
                assert launch.grid == grid
        assert (len(trace.launches), trace.failures) == (16, [])


@on(BMG, PVC)
@pytest.mark.parametrize("seed", range(4))
def test_generated_signatures(xpu, tmp_path, seed):
    check_signature(xpu, tmp_path, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4, 44))
def test_more_generated_signatures(xpu, tmp_path, seed):
    check_signature(xpu, tmp_path, seed)
