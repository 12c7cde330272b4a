"""One short-lived process: `start.py cold|load xpu-core|stock`. It prints a time."""

import sys
import time

from l0.harness.standin import StandInXpu

xpu = StandInXpu().install()
if sys.argv[2] == "xpu-core":
    import xpu_core

    xpu_core.activate(device="gpu")

from l0.harness import kernels  # noqa: E402 - as in a user's script, the kernels come after the set-up

x = xpu.empty(4096)
kernels.norm[(1,)](x, x, x, 64, 64, 1e-6, 64)
if sys.argv[1] == "cold":
    print(time.monotonic())
else:
    began = time.perf_counter()
    kernel = kernels.norm[(1,)](x, x, x, 4001, 4001, 1e-6, 4096)
    print(time.perf_counter() - began)
    assert kernel.n_regs == 256
xpu.synchronize()
