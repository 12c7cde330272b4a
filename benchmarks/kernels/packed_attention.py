"""Attention over packed documents, forward and backward, beside PyTorch's under a mask and the eager formula."""

import argparse

import torch
import triton
from torch.nn import functional

from xpu_core_kernels._hf.packing import layout
from xpu_core_kernels._ops.attention.packed import formula, launch, packed_attention
from xpu_core_kernels._ops.attention.packed.visibility import Visibility


def measure(function, operands):
    """Milliseconds, and the peak in MiB beyond what is allocated before."""

    def step():
        y = function(*operands)
        torch.autograd.grad(y, operands, y)

    step()
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    step()
    peak = (torch.accelerator.max_memory_allocated() - before) >> 20
    return f"{triton.testing.do_bench(step, warmup=10, rep=50):.2f} ms, {peak} MiB"


def row(lengths, size, device):
    tokens = layout.in_rows(torch.arange(sum(lengths)).split(lengths), None)
    visibility, index = Visibility(*tokens[:2], device), torch.arange(sum(lengths), device=device)
    mask = (index <= index[:, None]) & (index[:, None] < visibility.ends)

    def masked(q, k, v):
        heads_first = (each.transpose(0, 1)[None] for each in (q, k.repeat_interleave(4, 1), v.repeat_interleave(4, 1)))
        return functional.scaled_dot_product_attention(*heads_first, mask)

    functions = (
        lambda q, k, v: packed_attention(q, k, v, visibility),
        masked,
        lambda q, k, v: packed_attention(q, k, v, visibility, softcap=50.0),
        lambda q, k, v: formula(q, k, v, None, visibility.ends, launch.Options(size**-0.5, 50.0)),
    )
    shapes = [(len(index), heads, size) for heads in (16, 4, 4)]
    operands = [torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    return [f"{len(index)} in {len(lengths)}, {size}", *(measure(function, operands) for function in functions)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="xpu")
    device = parser.parse_args().device
    print("| Tokens, documents, head size | Ours | PyTorch's, masked | Ours, capped | The formula, capped |")
    for lengths, size in (([8192], 128), ([3000, 2000, 1500, 900, 500, 292], 128), ([700, 200, 124], 64)):
        print("|", " | ".join(row(lengths, size, device)), "|", flush=True)
