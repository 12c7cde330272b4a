"""The policies on an NVIDIA GPU, where they choose warps and the register cap."""

import pytest
import torch
import triton
import triton.language as tl

import xpu_core
from support.kernels import add


@triton.jit
def scale_rows(x, launches, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(x + at)
    tl.store(x + at, values * 2 / tl.max(values) + values)
    tl.atomic_add(launches, 1)


def decide(policy, tmp_path, **options):
    x, launches = torch.rand(256, 32768, device="cuda"), torch.zeros(1, dtype=torch.int32, device="cuda")
    expected = x * 2 / x.amax(1, keepdim=True) + x
    with xpu_core.activate(device="cuda", policy=policy, cache_dir=tmp_path) as runtime:
        kernel = scale_rows[(256,)](x, launches, 32768, **options)
    torch.testing.assert_close(x, expected)
    assert launches.item() == 256
    (record,) = runtime.report().kernels
    assert (kernel.metadata.num_warps, kernel.n_regs) == (record.num_warps, record.grf)
    return record


@pytest.mark.gpu("cuda")
def test_fit_removes_the_spill(tmp_path):
    record = decide("fit", tmp_path)
    assert record.default_spill_bytes > record.spill_bytes == 0


@pytest.mark.gpu("cuda")
def test_the_kernels_own_cap_stays(tmp_path):
    record = decide("fit", tmp_path, maxnreg=48)
    assert record.grf <= 48
    assert record.spill_bytes < record.default_spill_bytes


@pytest.mark.gpu("cuda")
def test_measure_times_on_copies_and_remembers(tmp_path):
    first, second = decide("measure", tmp_path), decide("measure", tmp_path)
    assert sum(trial.time_ms is not None for trial in first.trials) > 1
    assert (second.builds, second.trials) == (0, first.trials)


@triton.jit
def square(x, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(out + at, tl.dot(tl.load(x + at), tl.load(x + at)))


@pytest.mark.gpu("cuda")
def test_a_cap_that_ptxas_refuses_is_a_quiet_error(capfd):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper's matrix instructions need that many registers at once")
    x = torch.ones(128, 128, device="cuda", dtype=torch.float16)
    with xpu_core.activate(device="cuda"), pytest.raises(xpu_core.BuildError, match=r"square.*Insufficient registers"):
        square[(1,)](x, torch.empty_like(x), 128, maxnreg=32)
    assert capfd.readouterr() == ("", "")


def test_cuda_is_refused_where_there_is_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(xpu_core.MissingComponentError, match="no NVIDIA GPU"):
        xpu_core.activate(device="cuda")


@triton.jit
def read_then_count(state, new_state, out):
    columns = tl.arange(0, 512)
    old = tl.load(state + columns)
    tl.store(out + tl.arange(0, 32)[:, None] * 512 + columns[None, :], old[None, :])
    tl.store(new_state + columns, old + 1)


@pytest.mark.gpu("cuda")
def test_other_warps_come_with_barriers(tmp_path):
    state, out = torch.zeros(512, device="cuda"), torch.ones(32, 512, device="cuda")
    with xpu_core.activate(device="cuda", kernels={"*": {"num_warps": 32}}, cache_dir=tmp_path):
        kernel = read_then_count[(1,)](state, state, out)
    assert "barrier" in kernel.asm["ttir"]
    assert (kernel.metadata.num_warps, out.sum().item(), state.sum().item()) == (32, 0, 512)


@triton.jit
def affine(x, pair, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) * pair[0] + pair[1], at < n)


class Spy:
    """Builds nothing of its own, but sees each build, and stands between Triton and each launch."""

    def __init__(self):
        self.programs, self.launches = [], []

    @xpu_core.hookimpl
    def xpu_rewrite_ir(self, ir):
        return ir.replace("arith.addf", "arith.subf")

    @xpu_core.hookimpl
    def xpu_compile(self, program):
        self.programs.append(program)

    @xpu_core.hookimpl(wrapper=True)
    def xpu_launch(self):
        if (launcher := (yield)) is None:
            return None

        def launch(*args):
            self.launches.append(args[5:])
            launcher(*args)

        launch.close = launcher.close
        return launch


@pytest.mark.gpu("cuda")
def test_kernels_go_through_the_hooks_as_on_other_devices(tmp_path):
    x, spy = torch.ones(16, device="cuda"), Spy()
    with xpu_core.activate(device="cuda", plugins=[spy], cache_dir=tmp_path):
        for _ in range(3):
            affine[(1,)](x, (3.0, 1.0), 10, 16)
    assert x.tolist() == [14] * 10 + [1] * 6
    assert spy.launches == [(3.0, 1.0, 10)] * 3
    assert ".entry affine" in spy.programs[0].ptx


@pytest.mark.gpu("cuda")
@pytest.mark.parametrize("autotune", [None, "best"])
def test_an_autotuned_kernels_winner_is_kept(tmp_path, autotune):
    configs = [triton.Config({"BLOCK": size}, num_stages=stages) for size in (128, 1024) for stages in (2, 3)]
    x = torch.randn(1 << 20, device="cuda")
    for is_cached in (False, True):
        out = torch.zeros_like(x)
        with xpu_core.activate(device="cuda", cache_dir=tmp_path, autotune=autotune) as runtime:
            triton.autotune(configs, ["n"])(add)[lambda meta: (len(x) // meta["BLOCK"],)](x, x, out, len(x))
        (table,) = runtime.report().autotuned
        assert torch.equal(out, 2 * x)
        assert (table.cached, table.timed_on_target) == (is_cached, not autotune)
        assert len(runtime.report().kernels) == (1 if is_cached or autotune else 4)
        assert sum(row.same_as is not None for row in table.configs) == (0 if autotune else 2)
