"""`xpu-core demo`: real builds, real decisions, and results compared with PyTorch's."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

from rich.console import Console

from xpu_core._cli.main import FAILED
from xpu_core._cli.output import make_console
from xpu_core._cli.progress import show_progress
from xpu_core._model.errors import MissingComponentError
from xpu_core._report.table import plain, render_table
from xpu_core._runtime.activation import activate
from xpu_core._runtime.devices import find_target
from xpu_core._runtime.runtime import Runtime

_ROWS, _EPS = 8, 1e-6
_TARGETS = ("bmg", "pvc")
_WIDTHS = (1024, 8192)
_FUSED_OPS = "xpu_core_kernels"

#: What ran, our results, and PyTorch's.
Outcome = tuple[str, list[Any], list[Any]]


def main(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        raise MissingComponentError("The demo needs PyTorch. Run: pip install torch")
    console = make_console()
    with activate() as outer, _with_a_target(outer, console) as runtime:
        show_progress(runtime)
        built_for = f", built for {' and '.join(runtime._gpu_names())}" if runtime.target else ""
        console.print(plain(f"Running on {runtime.device.description}{built_for}.\n"))
        equal = [_compare(console, *outcome) for outcome in _outcomes(runtime, console)]
        console.print()
        console.print(render_table(runtime.report()))
    return 0 if all(equal) else FAILED


def _with_a_target(runtime: Runtime, console: Console) -> Runtime:
    """`runtime` if it has a target. Otherwise a nested one for those of `_TARGETS` that have a compiler here."""
    if runtime.target:
        return runtime
    served = []
    for name in _TARGETS:
        try:
            find_target(name, runtime._services)
        except MissingComponentError as error:
            console.print(
                plain(f"For {name} there will be no spill report: that needs Intel's GPU compiler. {error}\n")
            )
        else:
            served.append(name)
    return activate(target=served) if served else runtime


def _outcomes(runtime: Runtime, console: Console) -> Iterator[Outcome]:
    import torch

    from xpu_core._cli.kernels import whole_row_norm

    def inputs(width: int) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(width)
        values = (torch.randn(shape, generator=generator) for shape in ((_ROWS, width), (width,)))
        return [value.to(runtime.device.torch_type).requires_grad_() for value in values]

    def reference(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.rms_norm(x, weight.shape, weight, _EPS)

    for width in _WIDTHS:
        x, weight = inputs(width)
        out = torch.empty_like(x)
        whole_row_norm[(_ROWS,)](x, weight, out, _EPS, width)
        yield f"whole_row_norm, {width} columns", [out], [reference(x, weight)]
    if runtime.target and runtime.config.policy is None:
        with activate(policy="fit"):
            whole_row_norm[(_ROWS,)](x, weight, out.zero_(), _EPS, width)
        yield "the same with the fit policy", [out], [reference(x, weight)]

    if importlib.util.find_spec(_FUSED_OPS) is None:
        console.print(plain('For the fused rms_norm as well: pip install "xpu-core[kernels]"'))
        return
    outputs = importlib.import_module(_FUSED_OPS).rms_norm(x, weight, _EPS), reference(x, weight)
    ours, theirs = ([out, *torch.autograd.grad(out.sum(), (x, weight))] for out in outputs)
    yield f"our fused rms_norm, {width} columns, forward and backward", ours, theirs


def _compare(console: Console, what: str, ours: list[Any], theirs: list[Any]) -> bool:
    pairs = list(zip(ours, theirs, strict=True))
    difference = max((a - b).abs().max().item() for a, b in pairs)
    equal = all(a.allclose(b, rtol=1e-5, atol=1e-5) for a, b in pairs)
    verdict = plain("equals PyTorch", "green") if equal else plain("DIFFERS from PyTorch", "red")
    console.print(plain(f"{what}: ") + verdict + plain(f" (largest difference {difference:.1e})"))
    return equal
