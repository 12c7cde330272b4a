"""Finding GPUs, and reading their limits."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest

import xpu_core
from l0.harness import kernels
from l0.harness.machine import LAYERS, PVC, Machine
from l0.harness.remote import on
from l0.harness.trace import Trace
from support.programs import python
from xpu_core_l0 import _devices
from xpu_core_l0._ze import loader

TWO_CARDS = (
    ("CreateMultipleRootDevices", "2"),
    ("CreateMultipleSubDevices", "2"),
    ("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE"),
)
WORKERS = xpu_core.Workers(1, 120)
CARDS = Machine("two-cards", family="pvc", variables=TWO_CARDS)
ONE_TILE = Machine("one-tile", family="pvc", variables=(*TWO_CARDS, ("ZE_AFFINITY_MASK", "1.1")))


def test_with_no_gpu_the_answer_is_a_reason_and_imports_nothing_heavy():
    code = (
        "import os, sys, glob; before = dict(os.environ); glob.glob = lambda pattern: []\n"
        "from xpu_core_l0 import _plugin\n"
        "print(*_plugin._devices.list_devices(None), 'torch' in sys.modules, os.environ == before, "
        "'libze' in open('/proc/self/maps').read())"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr == ""
    assert done.stdout.startswith("Intel GPU: this machine shows no GPU")
    assert done.stdout.endswith("False True False\n")


def test_a_gpu_with_the_wrong_pytorch_names_the_right_one(monkeypatch):
    import torch

    monkeypatch.setattr(_devices, "_has_device_file", lambda: True)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "xpu", None, raising=False)
    assert "built without torch.xpu. Install PyTorch's xpu build" in str(_devices.list_devices(WORKERS)[0])


def test_an_arc_b580_has_the_same_limits_present_as_absent(xpu):
    present = xpu_core.active().device.target
    with xpu_core.activate(device="cpu", target="Arc B580") as runtime:
        absent = runtime.target
    assert (present.name, present.cores, present.compiler_version) == ("bmg", 20, absent.compiler_version)
    assert dataclasses.replace(present, device_id=0, compiler=absent.compiler, clock_mhz=0) == absent


@on(Machine("nvl-p", family="nvl-p"))
def test_a_gpu_that_is_newer_than_the_table_loses_nothing(xpu):
    target = xpu_core.active().device.target
    assert (target.name, target.local_memory_bytes) == ("35.10.4", 192 << 10)
    assert target.features >= {"dpas", "block_io", "bf16"}
    assert dict(target.threads_by_registers).items() >= {96: 10, 320: 3, 512: 2}.items()
    x = xpu.empty(64)
    with Trace() as trace:
        kernel = kernels.add[(1,)](x, x, x, 64, 64)
    assert (len(trace.launches), trace.failures, kernel.n_regs < 128) == (1, [], True)


@on(PVC)
def test_limits_come_from_the_device(xpu):
    device = xpu_core.active().device
    target = device.target
    assert (device.driver, device.torch_type, device.simulated) == ("l0", "xpu", True)
    assert (target.name, target.device_id, target.cores, target.engines_per_core) == ("pvc", 0x0BD5, 64, 8)
    assert (target.sub_group_sizes, target.local_memory_bytes, target.has_fp64) == ((16, 32), 128 << 10, True)


@on(Machine("dg2", family="dg2"))
def test_another_family_has_its_own_limits_and_launches(xpu):
    target = xpu_core.active().device.target
    assert (target.name, target.cores, target.engines_per_core, target.register_bytes) == ("dg2", 32, 16, 32)
    assert (target.sub_group_sizes, target.local_memory_bytes, target.has_fp64) == ((8, 16, 32), 64 << 10, False)
    x = xpu.empty(64)
    with Trace() as trace:
        kernels.add[(1,)](x, x, x, 64, 64)
    assert (len(trace.launches), trace.failures) == (1, [])


@on(CARDS)
def test_each_device_loads_its_own_copy_of_one_build(xpu, tmp_path):
    assert ["2 tiles" in device.description for device in _devices.list_devices(WORKERS)] == [True, True]
    with xpu_core.activate(cache_dir=tmp_path) as runtime, Trace() as trace:
        for xpu.index in (0, 1, 0):
            x = xpu.empty(64)
            kernels.add[(1,)](x, x, x, 64, 64)
            assert runtime.device.index == xpu.index
    assert [module.device for module in trace.modules] == [_devices.placement(index).gpu.handle for index in (0, 1)]
    assert sum(kernel.builds for kernel in runtime.report().kernels) == 1
    assert (len(trace.launches), trace.failures) == (3, [])


@on(CARDS)
def test_a_stream_of_another_device_is_refused(xpu):
    x = xpu.empty(64)
    kernel = kernels.add[(1,)](x, x, x, 64, 64)
    with pytest.raises(xpu_core.LaunchError, match="another device"):
        kernel[(1, 1, 1)](x, x, x, 64, 64, stream=xpu.current[1].sycl_queue)
    with pytest.raises(xpu_core.MissingComponentError, match="no xpu:2"):
        _devices.placement(2)


@on(ONE_TILE)
def test_the_affinity_mask_selects_a_tile(xpu, tmp_path):
    (device,) = _devices.list_devices(WORKERS)
    assert "2 tiles" not in device.description
    assert device.target.cores == 64
    x = xpu.empty(64)
    with xpu_core.activate(cache_dir=tmp_path), Trace() as trace:
        kernels.add[(1,)](x, x, x, 64, 64)
    assert (len(trace.launches), trace.failures) == (1, [])


def test_the_gpu_is_left_alone_when_the_cpu_is_asked_for(xpu):
    with Trace() as trace, xpu_core.activate(device="cpu") as runtime:
        assert (runtime.device.kind, trace.calls) == ("cpu", {})


def test_a_missing_loader_is_named_with_what_to_install(monkeypatch):
    monkeypatch.setattr(loader, "LIBRARY", "libze_absent.so.1")
    with pytest.raises(xpu_core.MissingComponentError, match=r"libze_absent\.so\.1.*libze1"):
        loader._library.__wrapped__()


RANK = """
import json, os, xpu_core
from l0.harness import kernels, standin, trace
from xpu_core_l0 import _devices

xpu = standin.StandInXpu().install()
xpu.index = int(os.environ["LOCAL_RANK"])
x = xpu.empty(4096)
with xpu_core.activate() as runtime, trace.Trace() as seen:
    print("ready", flush=True)
    input()
    kernels.norm[(1,)](x, x, x, 4001, 4001, 1e-6, 4096)
    kernels.add[(1,)](x, x, x, 64, 64)
devices = [_devices.placement(index).gpu.handle for index in range(2)]
loaded_on = [devices.index(module.device) for module in seen.modules]
print(json.dumps([loaded_on, len(seen.launches), sum(kernel.builds for kernel in runtime.report().kernels)]))
"""


def test_two_ranks_on_their_own_devices_build_each_kernel_once_between_them(tmp_path):
    shared = {**os.environ, **CARDS.environment(**LAYERS), "XPU_CORE_CACHE_DIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([*CARDS.python(), "-c", RANK], env=shared | {"LOCAL_RANK": n}, **pipes) for n in "01"]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 2
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    first, second = (json.loads(rank.communicate()[0]) for rank in ranks)
    assert (first[:2], second[:2]) == ([[0, 0], 2], [[1, 1], 2])
    assert first[2] + second[2] == 3  # norm at 128 and at 256 registers, and add


def test_a_count_that_shrinks_when_torch_starts_the_gpus_loses_none(xpu, monkeypatch):
    """PyTorch first counts through Sysman, which may also show a GPU that SYCL leaves out."""
    started = []
    monkeypatch.setattr("torch.xpu.current_device", lambda: started.append(True) or 0)
    monkeypatch.setattr("torch.xpu.device_count", lambda: 1 if started else 2)
    assert [device.index for device in _devices.list_devices(WORKERS)] == [0]


def test_a_pytorch_that_does_not_load_is_not_called_absent(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libsycl.so.9: undefined symbol')")
    code = "from xpu_core_l0 import _devices as d; d._has_device_file = lambda: True; print(*d.list_devices(None))"
    assert "PyTorch does not load (libsycl.so.9: undefined symbol)" in python("-c", code, cwd=tmp_path).stdout


def test_the_ops_own_activation_follows_their_tensors_between_the_cpu_and_the_gpu(xpu):
    xpu_core.active().close()
    with xpu_core.ensure_active("cpu") as first:
        for _ in range(2):
            assert xpu_core.ensure_active("xpu").device.driver == "l0"
            x = xpu.empty(64)
            with Trace() as trace:
                kernels.add[(1,)](x, x, x, 64, 64)
            assert (len(trace.launches), xpu_core.ensure_active("cpu")) == (1, first)
    assert xpu_core.active() is None
    with xpu_core.activate(device="cpu"), pytest.raises(xpu_core.ArgumentError, match="Move them"):
        xpu_core.ensure_active("xpu")
