"""The `measure` policy's machinery, on the CPU device."""

import dataclasses

import pytest
import torch
import triton
import triton.language as tl

import xpu_core
from support.kernels import add
from xpu_core._policies.measure import fastest_beyond_noise


@triton.jit
def accumulate(x, alias, total, launches, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at)
    tl.store(alias + at, values * 2)
    tl.atomic_add(total, tl.sum(values))
    tl.atomic_add(launches, 1)


def measured(cache_dir, **settings):
    whole, total, launches = torch.arange(1100.0), torch.zeros(1), torch.zeros(1, dtype=torch.int32)
    with xpu_core.activate(policy="measure", cache_dir=cache_dir, **settings) as runtime:
        kernel = accumulate.warmup(whole, whole, total, launches, 256, grid=(4,))
        accumulate[(0,)](whole[4:], whole[4:], total, launches, 256)
        accumulate[(4,)](whole[4:], whole[4:], total, launches, 256)
    assert whole.tolist() == [number * (2 if 4 <= number < 1028 else 1) for number in range(1100)]
    assert (total.item(), launches.item()) == (sum(range(4, 1028)), 4)
    (record,) = runtime.report().kernels
    assert kernel.metadata.num_warps == record.num_warps
    return record


def test_writes_and_atomics_happen_once_and_the_winner_is_remembered(tmp_path):
    first = measured(tmp_path)
    times = {trial.num_warps: trial.time_ms for trial in first.trials}
    assert sorted(times) == [2, 4, 8]
    assert 0 < times[first.num_warps] <= times[4]
    second = measured(tmp_path)
    assert (second.builds, second.trials, second.num_warps) == (0, first.trials, first.num_warps)


def test_a_slow_variant_loses(tmp_path):
    class SlowAtFourWarps:
        @xpu_core.hookimpl(wrapper=True)
        def xpu_launch(self, build):
            launcher = yield
            if launcher is None or build.num_warps != 4:
                return launcher

            def slow(x, *args):
                sum(range(1_000_000))
                launcher(x, *args)

            slow.close = launcher.close
            return slow

    assert measured(tmp_path, plugins=[SlowAtFourWarps()]).num_warps != 4


@pytest.mark.parametrize(
    ("others", "winner"),
    [
        ([[0.5, 0.5, 0.6, 0.6], [0.3, 0.3, 0.4, 0.4]], 2),
        ([[0.6, 0.7, 0.9, 1.4]], 0),
        ([[0.99, 0.99, 0.99, 0.99]], 0),
        ([[0.1, 0.1, 0.1, 9.0], [0.5, 0.5, 0.6, 0.6]], 2),
    ],
)
def test_only_a_gain_beyond_the_noise_counts(others, winner):
    assert fastest_beyond_noise([[1.0, 1.0, 1.1, 1.1], *others]) == winner


@triton.jit
def increment_through(pointers):
    place = tl.load(pointers).to(tl.pointer_type(tl.float32))
    tl.store(place, tl.load(place) + 1)


def test_memory_that_cannot_be_copied_is_not_timed(tmp_path):
    x = torch.ones(16)
    with xpu_core.activate(policy="measure", cache_dir=tmp_path) as runtime:
        increment_through[(1,)](torch.tensor([x.data_ptr()]))
        add.warmup(x, x, x, 16, 16, grid=(1,))[(1,)](x.data_ptr(), x, x.data_ptr(), 16, 16)
    assert x.tolist() == [4] + [2] * 15
    first, second = (kernel.reason for kernel in runtime.report().kernels)
    assert first.startswith("not timed, as it follows pointers")
    assert second.startswith("not timed, as a pointer argument is not a tensor")


def test_an_absent_target_is_refused():
    with pytest.raises(xpu_core.ConfigError, match=r"pvc is not here\. Use the fit policy"):
        xpu_core.activate(policy="measure", target="pvc")
    x = torch.ones(16)
    with xpu_core.activate(target="pvc", kernels={"add": {"policy": "measure"}}):  # noqa: SIM117
        with pytest.raises(xpu_core.ConfigError, match="pvc is not here"):
            add[(1,)](x, x, x, 16, 16)


def test_a_simulated_device_is_refused():
    with xpu_core.activate() as runtime:
        simulated = dataclasses.replace(runtime.device, driver="stand-in", simulated=True)

    class StandInDriver:
        @xpu_core.hookimpl
        def xpu_devices(self):
            return [simulated]

    with pytest.raises(xpu_core.ConfigError, match="simulated device"):
        xpu_core.activate(policy="measure", plugins=[StandInDriver()])
    assert xpu_core.active() is None
