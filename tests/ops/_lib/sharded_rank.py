"""Run by torchrun: each op on DTensors, beside its formula on whole tensors."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from bitsandbytes.functional import quantize_4bit
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import xpu_core_kernels as ops
from ops.decoding import at, cache
from ops.helpers import HEADS, OPS, arguments, as_tuple, labels, randn, results
from ops.mixtures import mixture
from ops.ranks import serve
from xpu_core_kernels._lib.public import FORMULAS

WHOLE, ROWS, COLUMNS = Replicate(), Shard(0), Shard(1)


def cases():
    """The op, its arguments and options, and the placements of as many leading arguments. Sizes split unevenly."""
    for op in OPS:
        args = arguments(op, rows=7, width=65 if op in (*HEADS, "cross_entropy") else 64)
        for first in (WHOLE, ROWS, COLUMNS, Partial()):
            yield f"{op}, {first!r}", op, args, {}, [first]
    yield "rope by position", "rope", arguments("rope", rows=7), {}, [Shard(2), Shard(2), Shard(1)]
    yield "a packed unit", "swiglu", [randn(7, 128)], {}, [COLUMNS]
    yield "a factor that broadcasts", "swiglu", [randn(7, 64), randn(1, 64)], {}, [ROWS]
    yield "a rank without rows", "rms_norm", [randn(2, 1, 64), randn(64)], {}, [COLUMNS]
    yield "moe", "moe", mixture(), {}, [ROWS, ROWS]
    yield "attention", "attention", [*cache(3, dtype=torch.float32), at(5, 69, 30)], {}, [ROWS, COLUMNS]
    yield "probabilities", "cross_entropy", [randn(7, 65), randn(7, 65).detach().softmax(1)], {}, [ROWS]
    rich = {"label_smoothing": 0.1, "softcap": 2.0, "z_loss": 0.01}
    for layout, reduction in itertools.product((ROWS, COLUMNS), ("mean", "sum", "none")):
        options = {"reduction": reduction, "weight": randn(65, grad=False).abs()}
        args = [randn(7, 65), labels(7, classes=65)]
        yield f"class weights, {layout!r}, {reduction}", "cross_entropy", args, options, [layout]
        yield f"all options, {layout!r}, {reduction}", "cross_entropy", args, options | rich, [layout]
    for op, tokens in itertools.product(HEADS, (WHOLE, ROWS)):
        args, options = arguments(op, rows=7, width=65), {"bias": randn(65), "softcap": 2.0}
        options |= {"target": labels(7, classes=65)} if len(args) == 4 else {}
        yield f"{op}, vocabulary, {tokens!r}", op, args, options, [tokens, ROWS]


def spread(value, mesh, placement=WHOLE):
    if not torch.is_tensor(value):
        return value
    plain = value.detach().to(mesh.device_type)
    if placement.is_partial():
        return DTensor.from_local(plain / 2, mesh, [placement]).requires_grad_(value.requires_grad)
    return distribute_tensor(plain, mesh, [placement]).requires_grad_(value.requires_grad)


def run(mesh, op, args, options, placements, wrap=lambda function: function):
    sharded = [
        spread(each, mesh, placement) for each, placement in itertools.zip_longest(args, placements, fillvalue=WHOLE)
    ]
    seen = {}

    def function(*args, **options):
        with CommDebugMode() as exchanges, mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as ours:
            outputs = as_tuple(wrap(getattr(ops, op))(*args, **options))
        seen["placements"] = [repr(each.placements[0]) for each in outputs]
        seen["redistributions"] = exchanges.get_total_counts()
        seen["sent"] = sum(call.args[1].numel() for call in ours.call_args_list)
        return tuple(each.full_tensor() for each in outputs)

    actual = results(function, sharded, {name: spread(each, mesh) for name, each in options.items()})
    actual = [each.full_tensor() if isinstance(each, DTensor) else each for each in actual]
    return seen | {"actual": actual, "expected": results(FORMULAS[op], args, options)}


def pytorchs_placements(mesh):
    x, weight, target = (
        spread(randn(8, 64), mesh, ROWS),
        spread(randn(64), mesh),
        spread(labels(8, classes=64), mesh, ROWS),
    )
    theirs = {
        "rms_norm, Shard(dim=0)": torch.rms_norm(x, (64,), weight),
        "layer_norm, Shard(dim=1)": torch.layer_norm(x.redistribute(placements=[COLUMNS]), (64,), weight),
        "softmax, Shard(dim=1)": x.redistribute(placements=[COLUMNS]).softmax(-1),
        "swiglu, Shard(dim=1)": torch.nn.functional.silu(x.redistribute(placements=[COLUMNS])) * weight,
        "cross_entropy, Shard(dim=0)": torch.nn.functional.cross_entropy(x, target),
    }
    return {name: repr(output.placements[0]) for name, output in theirs.items()}


def main(mesh):
    torch.manual_seed(0)
    found = {name: run(mesh, *case) for name, *case in cases()}
    x = randn(7, 64, grad=False).to(mesh.device_type)
    weight = quantize_4bit(torch.randn(9, 64, device=x.device))
    actual = ops.linear_4bit(spread(x, mesh, ROWS), *weight).full_tensor()
    found["linear_4bit"] = {"actual": actual, "expected": FORMULAS["linear_4bit"](x, *weight)}
    with pytest.raises(ops.InputTypeError, match="came with a DTensor"):
        ops.rms_norm(spread(randn(8, 64), mesh, ROWS), randn(64))
    q, k, cos, sin = arguments("rope")
    with pytest.raises(ops.InputTypeError, match="came with a DTensor"):
        ops.rope(q, spread(k, mesh), cos, sin)
    with pytest.raises(ops.InputError, match="sizes 8 and 6"):
        ops.swiglu(spread(randn(8, 64), mesh, ROWS), spread(randn(6, 64), mesh))
    for op, placements in (("rms_norm", [ROWS]), ("linear_cross_entropy", [WHOLE, ROWS])):
        args = arguments(op, rows=8)
        sharded = [
            spread(each, mesh, placement)
            for each, placement in itertools.zip_longest(args, placements, fillvalue=WHOLE)
        ]
        compiled = torch.compile(getattr(ops, op), fullgraph=True, backend="aot_eager")
        actual = results(lambda *args, compiled=compiled: compiled(*args).full_tensor(), sharded)
        actual = [each.full_tensor() if isinstance(each, DTensor) else each for each in actual]
        found[f"{op}, compiled"] = {"actual": actual, "expected": results(FORMULAS[op], args)}
    return found, pytorchs_placements(mesh)


if __name__ == "__main__":
    serve(main)
