"""Both drivers in one process, on one SYCL queue, taking turns. Prints seconds as JSON: {row: [ours, the peer's]}."""

import contextlib
import ctypes
import json
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch
import triton
import triton.language as tl

import xpu_core
import xpu_core_kernels
from l0.harness import kernels, machine
from l0.harness.spy import Spy
from l0.harness.standin import StandInXpu
from xpu_core_kernels._lib import device
from xpu_core_l0 import CommandList, _devices, _sycl
from xpu_core_l0._ze.module import Kernel, Module

ROUNDS, LAUNCHES, BUILD_ROUNDS = 25, 400, 7
xpu = StandInXpu().install()
x, queue = xpu.empty(4096), xpu.current[0].sycl_queue
NORM = (x, x, x, 1008, 1008, 1e-6)
samples = defaultdict(lambda: ([], []))


@triton.jit
def fresh_norm(x, weight, out, stride, n, eps, SALT: tl.constexpr):
    """Spills, and is new to every cache for each SALT."""
    kernels.norm(x, weight, out, stride, n, eps * SALT, 4096)


def turns():
    """Side 0 with xpu-core active, then side 1 with Triton as it is."""
    for side, context in enumerate((lambda: xpu_core.activate(device="gpu"), contextlib.nullcontext)):
        with context():
            yield side


def seconds(call, count=1):
    began = time.perf_counter()
    for _ in range(count):
        call()
    elapsed = time.perf_counter() - began
    xpu.synchronize()
    return elapsed / count


def warm_launches(label, function, arguments, also=lambda: None):
    for _ in range(ROUNDS):
        for side in turns():
            for row, call in zip(("run", "jit"), calls(function, arguments), strict=True):
                seconds(call, 20)
                samples[f"{row}{label}"][side].append(seconds(call, LAUNCHES))
        also()


def calls(function, arguments):
    kernel = function[(8,)](*arguments)
    run, full = kernel.run, (8, 1, 1, queue, kernel.function, kernel.packed_metadata, None, None, None, *arguments)
    return lambda: run(*full), lambda: function[(8,)](*arguments)


def first_builds():
    """The native builds alone, with the SPIR-V at hand, and then a whole first call with Triton's own stages."""
    for number in range(BUILD_ROUNDS + 1):
        for side in turns():
            timer = Timer()
            with xpu_core.activate(plugins=[timer]) if side == 0 else contextlib.nullcontext():
                began = time.perf_counter()
                kernel = fresh_norm.warmup(x, x, x, 4001, 4001, 1e-6, 2 + number, grid=(1,))
                lowered = time.perf_counter() if side else timer.first_build_began
                kernel._init_handles()  # Intel's driver builds here
                ended = time.perf_counter()
            assert kernel.n_regs == 256
            if number:  # the first round starts the workers
                samples["build"][side].append(ended - lowered)
                samples["first call"][side].append(ended - began)


class Timer:
    first_build_began = None

    @xpu_core.hookimpl
    def xpu_compile(self):
        self.first_build_began = self.first_build_began or time.perf_counter()


class FromC:
    """`norm` loaded by hand, for loops in C."""

    def __init__(self):
        here, stack, place, spy = (
            Path(__file__).parent,
            machine.current_stack().root / "usr",
            _devices.placement(),
            Spy(),
        )
        flags = ("-O2", f"-I{stack}/include", f"-I{here.parents[1]}/packages/driver-l0/src/xpu_core_l0/_host")
        library = f"{machine.LEVEL_ZERO}/lib/libze_loader.so.1"
        self._loops = ctypes.CDLL(str(machine.compiled(here / "calls.c", "cc", *flags, library)))
        with xpu_core.activate(device="gpu", plugins=[spy]):
            kernels.norm[(8,)](*NORM, 1024)
        build = spy.loads[0][0]
        module = Module(place.context, place.gpu.handle, build.binary)
        self._kernel, self._local_bytes = Kernel(module, "norm").handle, build.program.local_memory_bytes
        self._wrapped = _sycl.shim().wrap(queue, module.handle, self._kernel)

    def submit(self):
        addresses = (_sycl.shim().submit_address, queue, self._wrapped, x.data_ptr())
        assert self._loops.submit_many(*map(ctypes.c_void_p, addresses), self._local_bytes, LAUNCHES) == 0

    def append(self, commands):
        """After `submit`, which has set the group size and the local memory."""
        addresses = (commands.handle, self._kernel, x.data_ptr())
        assert self._loops.launch_many(*map(ctypes.c_void_p, addresses), LAUNCHES) == 0


def bound_launches(from_c):
    with xpu_core.activate(device="gpu"), CommandList() as commands:
        launch, stream = xpu_core.bind(kernels.norm, *NORM, BLOCK=1024), commands.stream

        def ours():
            for _ in range(LAUNCHES):
                launch((8,), x, x, x, 1008, 1008, 1e-6, stream=stream)

        for _ in range(4 * ROUNDS):
            for side, call in enumerate((ours, lambda: from_c.append(commands))):
                samples["bound"][side].append(seconds(call) / LAUNCHES)
                commands.reset()


def replayed_launches():
    """100 launches, half of them the fused ops', beside 100 of the peer's `kernel[grid](...)`.

    CPU tensors stand in for the ops' xpu tensors: the simulated GPU never follows an address.
    """
    rows, weight = torch.zeros(8, 1024), torch.ones(1024)

    def hundred():
        for _ in range(25):
            xpu_core_kernels.softmax(xpu_core_kernels.rms_norm(rows, weight))
            for _ in range(2):
                kernels.norm[(8,)](*NORM, 1024)

    for _ in range(ROUNDS):
        with (
            xpu_core.activate(device="gpu"),
            mock.patch.object(torch.Tensor, "is_xpu", True),
            mock.patch.dict(device._devices, {rows.device: device.Device(torch.device("xpu", 0))}),
            CommandList() as commands,
        ):
            seconds(hundred)
            with commands.capture():
                hundred()
            commands.run()
            samples["replay"][0].append(seconds(commands.run, 4))
        stock = calls(kernels.norm, (*NORM, 1024))[1]
        seconds(stock, 20)
        samples["replay"][1].append(100 * seconds(stock, LAUNCHES))


def main():
    from_c, submits = FromC(), []
    warm_launches("", kernels.norm, (*NORM, 1024), lambda: submits.append(seconds(from_c.submit) / LAUNCHES))
    samples["submit"] = (submits, samples["run"][1])
    warm_launches(" 0", kernels.no_arguments, ())
    warm_launches(" 19", kernels.nineteen, ((x, 7, 0.5) * 7)[:19])
    bound_launches(from_c)
    replayed_launches()
    first_builds()
    print(json.dumps(samples))


if __name__ == "__main__":
    main()
