"""Arguments for the ops of a decoding step, and the accuracy rule for arguments that come in bundles."""

import torch
from bitsandbytes.functional import quantize_4bit
from torch.utils._pytree import tree_leaves, tree_map_only

from ops.helpers import BF16, DEVICE, F32, as_tuple, assert_accurate, assert_identical, randn
from xpu_core_kernels._ops.linears.few_rows import Norm, Projection, Weight4bit
from xpu_core_kernels._ops.linears.lora import Adapter


def new(*shape, dtype=BF16, **options):
    return randn(*shape, dtype=dtype, grad=False, **options)


def quantized(outputs, inputs, dtype=BF16, kind="nf4", nested=True, **options):
    """What bitsandbytes makes of a random matrix whose blocks differ in scale."""
    weight = new(outputs, inputs, dtype=dtype, scale=inputs**-0.5) * new(outputs, 1, dtype=dtype).abs()
    return quantize_4bit(weight, quant_type=kind, compress_statistics=nested, **options)


def projection(outputs, inputs, dtype=BF16, kind="dense", bias=False, rank=0):
    if kind == "dense":
        weight = new(outputs, inputs, dtype=dtype, scale=max(inputs, 1) ** -0.5)
    else:
        weight = Weight4bit.of(*quantized(outputs, inputs, dtype, kind))
    adapter = None
    if rank:
        adapter = Adapter(new(rank, inputs, dtype=F32, scale=inputs**-0.5), new(outputs, rank, dtype=F32), 0.25, 0.0)
    return Projection(weight, new(outputs, dtype=dtype) if bias else None, adapter)


def norm(width, dtype=BF16, **options):
    return Norm(new(width, dtype=dtype, mean=1.0, scale=0.25), 1e-5, **options)


def cache(batch=2, heads=6, cache_heads=2, capacity=70, size=32, value_size=None, dtype=BF16):
    """Queries, keys and values."""
    keys, values = (new(batch, cache_heads, capacity, each, dtype=dtype) for each in (size, value_size or size))
    return [new(batch, heads, 1, size, dtype=dtype), keys, values]


def at(*positions):
    return torch.tensor(positions, device=DEVICE)


def _widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def compare(ours, formula, *args, **options):
    """Hold the outputs of `ours` to the rule, and require that it leaves what it is given untouched."""
    given = [each for each in tree_leaves((args, options)) if torch.is_tensor(each)]
    before = [each.clone() for each in given]
    wide_args, wide_options = tree_map_only(torch.Tensor, lambda each: _widened(each.cpu()), (args, options))
    found = ours(*args, **options), formula(*args, **options), formula(*wide_args, **wide_options)
    for index, triple in enumerate(zip(*map(as_tuple, found), strict=True)):
        assert_accurate(*triple, f"result {index}")
    assert_identical(given, before)
