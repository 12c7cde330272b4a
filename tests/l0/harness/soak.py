"""`python -m l0.harness.soak LAUNCHES LOADS`: prints how many bytes the process grew by in each kind of loop."""

import gc
import json
import resource
import sys
from pathlib import Path

import xpu_core
from l0.harness import kernels
from l0.harness.spy import Spy
from l0.harness.standin import StandInXpu
from xpu_core_l0 import Buffer, CommandList
from xpu_core_l0._launcher import GpuLauncher

BATCH = 1000


def growth(step, count):
    """The smaller of two rounds, after a start. A leak shows in each, and a pool of the driver's grows once."""
    sizes = []
    for repeats in (max(count // 10, 1), count, count):
        for _ in range(repeats):
            step()
        gc.collect()
        sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize())
    return min(sizes[1] - sizes[0], sizes[2] - sizes[1])


def main(launches, loads):
    xpu, spy = StandInXpu().install(), Spy()
    x, queue = xpu.empty(1024), xpu.current[0].sycl_queue
    with xpu_core.activate(device="gpu", plugins=[spy]) as runtime, CommandList() as commands:
        bound = xpu_core.bind(kernels.norm, x, x, x, 1001, 1001, 1e-6, 1024)
        build, launcher = spy.loads[0]

        def on_queue():
            for n in range(BATCH):
                kernels.norm[(1,)](x, x, x, 1001, 1001, n + 0.5, 1024)
            xpu.synchronize()

        def on_list():
            for n in range(BATCH):
                bound((1,), x, x, x, 1001, 1001, n if n % 100 == 0 else 0.5, stream=commands.stream)
            commands.run()
            commands.reset()

        def load():
            loaded = GpuLauncher(build.program, build.binary, runtime.device)
            with Buffer(4096) as buffer, CommandList() as own:
                own.mark()
                for stream in (queue, own.stream):
                    loaded(1, 1, 1, stream, buffer, x, x, 1001, 1001, 0.5)
            loaded.close()

        batches = launches // BATCH
        results = {"queue": growth(on_queue, batches), "list": growth(on_list, batches), "load": growth(load, loads)}
    launcher.close()
    xpu.close()
    print(json.dumps(results))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
