"""Triton's language on the CPU device, against PyTorch."""

import collections
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from triton.language.extra import libdevice

import xpu_core
from support.kernels import add

INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
def test_tensors_of_each_type_with_a_masked_tail(dtype):
    x, y = (torch.rand(2, 1000) * 50).to(dtype)
    out = torch.zeros(1024, dtype=dtype)
    add[(4,)](x, y, out, 1000, BLOCK=256)
    assert torch.equal(out[:1000], x + y)
    assert not out[1000:].any()


@triton.jit
def store_scalar(out, value):
    tl.store(out, value)


@pytest.mark.parametrize(
    ("kind", "dtype", "value"),
    [
        ("i1", torch.bool, True),
        ("i8", torch.int8, -128),
        ("i16", torch.int16, -32768),
        ("i32", torch.int32, -(2**31)),
        ("i64", torch.int64, -(2**63)),
        ("u8", torch.uint8, 255),
        ("u16", torch.uint16, 65535),
        ("u32", torch.uint32, 2**32 - 1),
        ("u64", torch.uint64, 2**64 - 1),
        ("fp16", torch.float16, 0.1),
        ("bf16", torch.bfloat16, 0.1),
        ("fp32", torch.float32, 0.1),
        ("fp64", torch.float64, 0.1),
    ],
)
def test_scalars_of_each_type(kind, dtype, value):
    pointer = "*i8" if kind == "i1" else f"*{kind}"
    kernel = triton.compile(triton.compiler.ASTSource(store_scalar, {"out": pointer, "value": kind}))
    out = torch.zeros(1, dtype=dtype)
    kernel[(1,)](out, value)
    assert out.item() == torch.tensor(value, dtype=dtype).item()


@triton.jit
def nested(out, pair, missing, one):
    total = tl.load(pair[0]) * pair[1][0] + pair[1][1] + one
    if missing is None:
        total += 100
    tl.store(out, total)


def test_tuples_none_and_ones():
    out = torch.zeros(1)
    nested[(1,)](out, (torch.tensor([3.0]), (5, 0.5)), None, 1)
    assert out.item() == 116.5
    Pair = collections.namedtuple("Pair", "tensor numbers")
    nested[(1,)](out, Pair(torch.tensor([3.0]), (1, 0.5)), out, 2)
    assert out.item() == 5.5


@triton.jit
def program_ids(out):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    tl.store(out + (x * tl.num_programs(1) + y) * tl.num_programs(2) + z, x * 100 + y * 10 + z + 1)


def test_grids_of_three_dimensions():
    out = torch.zeros(2, 3, 4, dtype=torch.int32)
    program_ids[(2, 3, 4)](out)
    assert out.flatten().tolist() == [x * 100 + y * 10 + z + 1 for x in range(2) for y in range(3) for z in range(4)]


@pytest.mark.parametrize("grid", [(0,), (2, 0), (2, 3, 0)])
def test_an_empty_grid_runs_nothing(grid):
    out = torch.zeros(24, dtype=torch.int32)
    program_ids[grid](out)
    assert not out.any()


@triton.jit
def collectives(x, sums, largest, running, ordered, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + at)
    tl.store(sums + tl.arange(0, COLUMNS), tl.sum(values, 0))
    tl.store(largest + tl.arange(0, ROWS), tl.argmax(values, 1))
    tl.store(running + at, tl.cumsum(values, 1))
    tl.store(ordered + at, tl.sort(values))


@pytest.mark.parametrize(("num_warps", "lanes"), [(1, 32), (4, 32), (4, 16), (64, 16)])
def test_reductions_scans_and_sorts(num_warps, lanes):
    x = torch.randperm(8 * 64).reshape(8, 64).float()
    sums, largest, running, ordered = torch.zeros(64), torch.zeros(8, dtype=torch.int64), x * 0, x * 0
    kernel = collectives[(1,)](x, sums, largest, running, ordered, 8, 64, num_warps=num_warps, warp_size=lanes)
    assert kernel.metadata.threads_per_warp == lanes
    assert torch.equal(sums, x.sum(0))
    assert torch.equal(largest, x.argmax(1))
    assert torch.equal(running, x.cumsum(1))
    assert torch.equal(ordered, x.sort().values)


@triton.jit
def matmul(a, b, c, depth, SIZE: tl.constexpr):
    left = tl.make_block_ptr(a, (SIZE, depth), (depth, 1), (0, 0), (SIZE, 16), (1, 0))
    right = tl.make_block_ptr(b, (depth, SIZE), (SIZE, 1), (0, 0), (16, SIZE), (1, 0))
    total = tl.zeros((SIZE, SIZE), tl.float32)
    for _ in range(0, depth, 16):
        total += tl.dot(tl.load(left), tl.load(right))
        left, right = tl.advance(left, (0, 16)), tl.advance(right, (16, 0))
    tl.store(c + tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :], total)


@pytest.mark.parametrize("target", [None, "pvc", "dg2"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_dot_and_block_pointers_also_where_the_target_uses_dpas(target, dtype):
    a, b = torch.randint(-4, 5, (32, 48)).to(dtype), torch.randint(-4, 5, (48, 32)).to(dtype)
    c = torch.zeros(32, 32)
    with xpu_core.activate(target=target):
        matmul[(1,)](a, b, c, 48, 32)
    assert torch.equal(c, a.float() @ b.float())


@triton.jit
def atomics(x, total, largest, count, BLOCK: tl.constexpr):
    values = tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.atomic_add(total + tl.arange(0, BLOCK), values)
    tl.atomic_max(largest, tl.max(values))
    tl.atomic_add(count, 1)


def test_atomics():
    x = torch.randint(0, 1000, (300, 64)).float()
    total, largest, count = torch.zeros(64), torch.zeros(1), torch.zeros(1, dtype=torch.int64)
    atomics[(300,)](x, total, largest, count, 64)
    assert torch.equal(total, x.sum(0))
    assert (largest.item(), count.item()) == (x.max().item(), 300)


@triton.jit
def functions(x, out, noise, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(x + at)
    tl.store(out + at, libdevice.tanh(values) + tl.exp(values) + tl.erf(values) + tl.sqrt(tl.abs(values)))
    tl.store(noise + at, tl.rand(7, at))


def test_library_functions_and_random_numbers():
    x, out, noise = torch.randn(1024), torch.zeros(1024), torch.zeros(1024)
    functions[(1,)](x, out, noise, 1024)
    assert_close(out, x.tanh() + x.exp() + x.erf() + x.abs().sqrt())
    assert 0.45 < noise.mean() < 0.55
    assert noise.unique().numel() > 1000


@triton.jit
def convert(x, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty))


@pytest.mark.parametrize("target", [None, "pvc"])
def test_bfloat16_rounds_as_pytorch_does(target):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    x = torch.cat([halves + low for low in (0, 0x7FFF, 0x8000, 0x8001, 0xFFFF)]).view(torch.float32)
    narrow, wide = torch.zeros_like(x, dtype=torch.bfloat16), torch.zeros_like(x)
    with xpu_core.activate(target=target):
        convert[(len(x) // 512,)](x, narrow, 512)
        convert[(len(x) // 512,)](narrow, wide, 512)
    assert_close(narrow, x.bfloat16(), rtol=0, atol=0, equal_nan=True)
    assert_close(wide, x.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


def test_a_kernel_writes_into_the_tensor_itself():
    whole = torch.zeros(64)
    add[(1,)](torch.ones(16), torch.ones(16), whole[16:32], 16, BLOCK=16)
    assert whole.tolist() == [0] * 16 + [2] * 16 + [0] * 32


def test_autotune_picks_a_config_and_passes_over_one_that_cannot_fit():
    configs = [triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 256}), triton.Config({"BLOCK": 128}, num_warps=64)]
    tuned = triton.autotune(configs, key=["n"])(add)
    x, out = torch.randn(1000), torch.zeros(1000)
    with xpu_core.activate(target="pvc"):
        tuned[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](x, x, out, 1000)
    assert torch.equal(out, 2 * x)
    assert tuned.best_config in configs[:2]
    assert tuned.configs_timings[configs[2]][0] == float("inf")


def test_do_bench_times_launches():
    x, calls = torch.ones(16), []
    times = triton.testing.do_bench(lambda: calls.append(add[(1,)](x, x, x, 0, 16)), 1, 5, return_mode="all")
    assert len(calls) > len(times) > 0
    assert min(times) > 0


def test_launches_from_several_threads_keep_their_own_arguments():
    def work(number):
        x, out = torch.full((777,), float(number)), torch.zeros(777)
        for _ in range(50):
            add[(7,)](x, out, out, 777, BLOCK=128)
        return out.unique().tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[50.0 * number] for number in range(8)]


@triton.jit
def speak(x):
    tl.device_print("value", tl.load(x))


def test_device_print_reaches_standard_output(capfd):
    speak[(1,)](torch.tensor([4711], dtype=torch.int32), num_warps=1)
    assert "4711" in capfd.readouterr().out
