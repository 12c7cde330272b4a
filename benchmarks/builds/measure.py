"""One first call, in a process of its own: `measure.py CASE xpu-core|stock`. It prints a line of JSON for run.py."""

import json
import runpy
import sys
import time
from pathlib import Path

import torch
import triton
import triton.language as tl

HERE = Path(__file__).parent
TILES = ((32, 64), (64, 32), (64, 64), (64, 128), (128, 64), (128, 128))
SIZE = 4096


@triton.jit
def matmul(a, b, out, size, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, steps = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, STEP)
    left, right = a + rows * size + steps[None, :], b + steps[:, None] * size + columns
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(0, size, STEP):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left, right = left + STEP, right + STEP * size
    tl.store(out + rows * size + columns, total.to(out.dtype.element_ty))


def activate(side, **settings):
    if side == "stock":
        return None
    import xpu_core

    return xpu_core.activate(**settings)


def timed(runtime, call):
    """`thread_seconds` is the processor time of the calling thread, which no number of workers can take off a call."""
    began, used = time.perf_counter(), time.thread_time()
    call()
    times = {"seconds": time.perf_counter() - began, "thread_seconds": time.thread_time() - used}
    return times | {"builds": runtime and sum(kernel.builds for kernel in runtime.report().kernels)}


def tuned_matmul(runtime, tensors, do_bench):
    """Another build of the same kernel comes first, so that neither side's set-up of its driver is counted."""
    configs = [
        triton.Config({"ROWS": rows, "COLUMNS": columns, "STEP": 32}, num_warps=warps, num_stages=stages)
        for rows, columns in TILES
        for warps in (4, 8)
        for stages in (3, 4)
    ]
    matmul[1, 1](*tensors, SIZE, 16, 16, 16)
    tuned = triton.autotune(configs, ["size"], do_bench=do_bench)(matmul)

    def launch():
        tuned[lambda meta: (SIZE // meta["ROWS"], SIZE // meta["COLUMNS"])](*tensors, SIZE)

    return timed(runtime, launch) | {"winner": str(tuned.best_config)}, launch


def autotune(side):
    """Nothing executes on the simulated GPU, so a config's "time" is that of queueing ten launches."""
    from l0.harness.standin import StandInXpu

    xpu, timings = StandInXpu().install(), []

    def do_bench(launch, quantiles):
        launch()
        began = time.perf_counter()
        for _ in range(10):
            launch()
        xpu.synchronize()
        timings.append(time.perf_counter() - began)
        return timings[-1:] * 3

    x = xpu.empty(SIZE * SIZE, torch.bfloat16)
    return tuned_matmul(activate(side, device="gpu"), (x, x, x), do_bench)[0] | {"timed": len(timings)}


def autotune_cuda(side):
    tensors = torch.randn(3, SIZE, SIZE, device="cuda", dtype=torch.bfloat16).unbind()
    triton.testing.do_bench(tensors[2].zero_)
    result, launch = tuned_matmul(activate(side, device="cuda"), tensors, None)
    return result | {"winner_ms": triton.testing.do_bench(launch, rep=300, return_mode="median")}


def llama(side):
    """Two layers at the widths of a model of a billion parameters. It is built for bmg, and run on the CPU device."""
    import transformers

    from xpu_core_kernels import patch

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 4096, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8)
    model, tokens = transformers.LlamaForCausalLM(config), torch.arange(16)[None]
    runtime = activate(side, device="cpu", target="bmg")
    patch(model)
    return timed(runtime, lambda: model(tokens, labels=tokens).loss.backward())


def albert(side):
    example = runpy.run_path(str(HERE.parents[1] / "examples/albert.py"))
    model, inputs = example["make"]("question-answering", "base", "cpu")
    runtime = activate(side, device="cpu", target="bmg")
    return timed(runtime, lambda: example["step"](model, torch.compile(model, backend="xpu_core"), inputs))


def foreach(side):
    """AdamW over 20 tensors on the CPU, where stock Inductor writes C++."""
    parameters = [torch.randn(32 + index, 16, requires_grad=True) for index in range(20)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    step, runtime = torch.optim.AdamW(parameters, lr=0.01, foreach=True).step, activate(side, device="cpu")
    return timed(runtime, torch.compile(step, backend="xpu_core" if runtime else "inductor"))


def delta_rule(side):
    """A release with no ranking takes its first configs and its default policy."""
    import xpu_core

    choice = {"autotune": "best", "policy": "fit"} if hasattr(xpu_core, "Rank") else {"autotune": "first"}
    runtime = activate(side, target="bmg", emulate_xpu=True, **choice)
    result = timed(runtime, lambda: runpy.run_path(str(HERE / "delta_rule.py")))
    return result | {"spill_bytes": sum(kernel.spill_bytes for kernel in runtime.report().kernels)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1].replace("-", "_")](sys.argv[2])))
