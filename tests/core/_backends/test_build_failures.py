"""Compilers that refuse, crash, hang or are killed."""

import dataclasses
import inspect
import os
import signal
import threading
import time
import zipfile

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.intel import libdevice as intels_libdevice

import xpu_core
from support.kernels import run_add, run_norm
from support.processes import workers_of
from support.programs import xpu_core as command
from support.stand_ins import StandInCompiler
from xpu_core._triton.ir import rewrites


def test_a_failure_inside_triton_has_its_stage_and_diagnostics(capfd, monkeypatch, tmp_path):
    with xpu_core.activate(target="pvc", cache_dir=tmp_path):
        with monkeypatch.context() as patch:  # an operation that Triton parses, and has no lowering for
            patch.setattr(rewrites, "rewrite", lambda text, **how: text.replace("arith.addf", "math.copysign"))
            with pytest.raises(xpu_core.BuildError, match=r"add .*stage ttgir.*PassManager::run failed") as caught:
                run_add()
        run_add()
    assert "error: failed to legalize" in caught.value.log
    assert capfd.readouterr() == ("", "")
    again = command("rebuild", caught.value.reproducer, check=False)
    assert again.returncode == 1
    assert "error: failed to legalize" in again.stderr


@triton.jit
def mistaken(x):
    tl.store(x + tl.arange(0, 3), 1.0)


@pytest.mark.parametrize("target", [None, "pvc"])
def test_a_mistake_in_the_kernel_is_tritons_own_error(target):
    with xpu_core.activate(target=target), pytest.raises(triton.CompilationError, match=r"tl\.arange\(0, 3\)"):
        mistaken[(1,)](torch.zeros(3))


class Saboteur:
    """Hands Intel's real compiler damaged SPIR-V for the kernel `norm`."""

    @xpu_core.hookimpl
    def xpu_compile(self, program, target, mode, config, workers):
        from xpu_core_l0._plugin import xpu_compile

        if program.name != "norm":
            return None
        damaged = dataclasses.replace(program, spirv=program.spirv[:-200] + bytes(100) + program.spirv[-100:])
        arguments = {"program": damaged, "target": target, "mode": mode, "config": config, "workers": workers}
        return xpu_compile(**arguments)


def test_a_compiler_crash_is_an_error_with_a_reproducer_and_the_next_kernel_builds(capfd):
    with xpu_core.activate(target="pvc", plugins=[Saboteur()]):
        with pytest.raises(xpu_core.BuildError, match=r"norm failed to build \(native code for pvc.*died") as caught:
            run_norm(1024)
        run_add()
    assert (caught.value.kernel, caught.value.crashed) == ("norm", True)
    assert capfd.readouterr() == ("", "")
    with zipfile.ZipFile(caught.value.reproducer) as files:
        assert xpu_core.read_spirv(files.read("kernel.spv")).entry_points[0].name == "norm"
        assert "died" in files.read("log.txt").decode()
    assert command("rebuild", caught.value.reproducer).stdout == "It builds.\n"  # without the saboteur


def signal_workers_soon(number):
    """A plugin that signals Intel's compiler while it builds the kernel `norm` for the first time."""

    class Signaller:
        done = False

        @xpu_core.hookimpl
        def xpu_compile(self, program, target):
            if program.name == "norm" and target.kind == "intel" and not self.done:
                self.done = True
                threading.Timer(0.05, lambda: [os.kill(pid, number) for pid in busy]).start()
                busy = workers_of(os.getpid(), "xpu_core_l0")

    return Signaller()


@pytest.mark.parametrize(("number", "message"), [(signal.SIGKILL, "died .signal 9"), (signal.SIGSTOP, "no answer in")])
def test_a_worker_that_is_killed_or_hangs_mid_build_costs_only_that_attempt(number, message):
    options = {"grf_mode": 128, "num_warps": 8}
    with xpu_core.activate(target="pvc", plugins=[signal_workers_soon(number)], build_timeout_s=20):
        run_add()  # so that there is a worker to signal
        with pytest.raises(xpu_core.BuildError, match=f"norm failed to build.*{message}") as caught:
            run_norm(16384, **options)
        for pid in workers_of(os.getpid(), "xpu_core_l0"):
            os.kill(pid, signal.SIGCONT)
        time.sleep(0.1)
        run_norm(16384, **options)
    assert caught.value.stopped


def test_a_driver_error_keeps_its_name_its_call_and_its_log():
    error = xpu_core.BuildError("zeModuleCreate: ZE_RESULT_ERROR_INVALID_KERNEL_NAME (0x78000011)", log="the build log")
    with (
        xpu_core.activate(target="pvc", plugins=[StandInCompiler({"128": error, "256": error})]),
        pytest.raises(xpu_core.BuildError, match=r"(?s)Kernel add.*zeModuleCreate.*INVALID_KERNEL_NAME.*the build log"),
    ):
        run_add()


def test_scratch_overflow_tries_the_larger_mode_then_gives_need_limit_and_advice():
    def overflow(program, mode):
        return xpu_core.BuildError("failed", log="error: total scratch space exceeds HW limit: 311264 bytes")

    compiler = StandInCompiler(overflow)
    with (
        xpu_core.activate(target="dg2", plugins=[compiler]),
        pytest.raises(xpu_core.BuildError, match=r"add .*needs 311264 bytes.*limit is 262144.*smaller tile") as caught,
    ):
        run_add()
    assert compiler.modes == ["128", "256"]
    assert isinstance(caught.value, triton.OutOfResources)  # so that triton.autotune passes over it


@triton.jit
def one_large_tile(a, b, c):
    m, n = tl.arange(0, 64)[:, None], tl.arange(0, 128)
    tl.store(c + m * 128 + n[None, :], tl.dot(tl.load(a + m * 128 + n[None, :]), tl.load(b + n[:, None] * 128 + n)))


@pytest.mark.slow
def test_a_tile_that_overflows_the_scratch_space_of_a_real_target():
    x = torch.zeros(128, 128, dtype=torch.float16)
    with xpu_core.activate(target="dg2"), pytest.raises(xpu_core.BuildError, match=r"needs \d+ bytes.*262144.*tile"):
        one_large_tile[(1,)](x, x, x)


def test_an_empty_binary_is_an_error_and_is_not_cached(tmp_path):
    empty = StandInCompiler(lambda program, mode: xpu_core.NativeCode(binary=b"", registers=int(mode), spill_bytes=0))
    with (
        xpu_core.activate(target="pvc", plugins=[empty], cache_dir=tmp_path),
        pytest.raises(xpu_core.BuildError, match="empty binary"),
    ):
        run_add()
    assert not [*tmp_path.glob("*/*.native"), *tmp_path.glob("*/*.decision")]


def test_a_compiler_that_is_older_than_tritons_instructions_is_named():
    def refuse(program, mode):
        raise xpu_core.BuildError("no", log="error: IGC SPIRV Consumer does not support the following opcode: 6237")

    with (
        xpu_core.activate(target="pvc", plugins=[StandInCompiler(refuse)]),
        pytest.raises(xpu_core.BuildError, match=r"too old.*compiler install"),
    ):
        run_add()


@triton.jit
def power(x, n, CONVERT: tl.constexpr):
    base, exponent = tl.load(x + tl.arange(0, 4)), tl.load(n + tl.arange(0, 4))
    tl.store(x + tl.arange(0, 4), libdevice.pow(base, exponent.to(base.dtype) if CONVERT else exponent))


@pytest.mark.skipif("__imf_powif" not in inspect.getsource(intels_libdevice), reason="this Triton has mended it")
@pytest.mark.parametrize("target", [None, "bmg"])
def test_a_function_that_the_math_library_lacks_is_named_with_a_way_round(target):
    x, n = torch.full((4,), -2.0), torch.arange(4, dtype=torch.int32)
    with xpu_core.activate(target=target):
        with pytest.raises(xpu_core.BuildError, match=r"libdevice\.pow with an integer.*n\.to\(x\.dtype\)"):
            power[(1,)](x, n, False)
        power[(1,)](x, n, True)
    assert x.tolist() == [1, -2, 4, -8]
