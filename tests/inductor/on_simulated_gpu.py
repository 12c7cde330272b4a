"""Compiles a graph of fake xpu tensors, launches its kernels on Level Zero's simulated GPU, and prints what it saw.

`torch.xpu` is a stand-in. Inductor's code for xpu, Intel's compilers, the SYCL queue and the driver are real.
"""

import ctypes
import json
from pathlib import Path

import torch

import xpu_core
from l0.harness import machine
from l0.harness.standin import StandInXpu
from l0.harness.trace import Trace


def stand_in():
    root = Path(torch.__file__).parent
    flags = ("-std=c++20", f"-I{root}/include", f"{root}/lib/libc10.so")
    ctypes.CDLL(str(machine.compiled(Path(__file__).with_name("xpu_guard.cpp"), "c++", *flags)))
    xpu = StandInXpu().install()
    torch._C._xpu_getCurrentRawStream = lambda index: xpu.current[index].sycl_queue
    torch._subclasses.fake_tensor.init_gpu_context = lambda device: None  # it would allocate
    vars(torch.xpu).update(
        _exchange_device=lambda index: 0,
        _maybe_exchange_device=lambda index: 0,
        _lazy_init=lambda: None,
        get_rng_state=lambda *args: torch.zeros(16, dtype=torch.uint8),
        set_rng_state=lambda *args: None,
        is_bf16_supported=lambda *args, **kwargs: True,
    )
    return xpu


def scale_rows(*matrices):
    total = sum(matrix.square() for matrix in matrices).sum(-1, keepdim=True)
    return [matrix / total for matrix in matrices]


def main():
    xpu = stand_in()
    from torch._dynamo import lookup_backend
    from torch._inductor import config
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    from inductor.helpers import last_autotuner

    with FakeTensorMode(shape_env=ShapeEnv()):
        inputs = [torch.empty(256, 1024, device="xpu:0") for _ in range(16)]
        graph = make_fx(scale_rows)(*inputs)
    strict = {name: True for name in config.get_config_copy() if name.startswith(("use_static", "strict_static"))}
    with xpu_core.activate(device="gpu", policy="spill") as runtime, Trace() as trace, config.patch(strict):
        lookup_backend("xpu_core")(graph, inputs)
        kernel = last_autotuner()
        tensors = [xpu.empty(256 * 1024) for name in kernel.fn.arg_names if "_ptr" in name]
        kernel.run(*tensors, 256, 1024, stream=xpu.current[0].sycl_queue)
        xpu.synchronize()
    seen = {
        "device_type": kernel.device_props.type,
        "loaded": [xpu_core.read_zebin(module.code)[0].registers for module in trace.modules],
        "launches": [[launch.grid, launch.group] for launch in trace.launches],
        "report": runtime.report().model_dump(mode="json"),
    }
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
