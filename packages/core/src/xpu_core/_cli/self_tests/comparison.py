"""Compares a self-test's op with PyTorch's, forward and backward: their errors against float64, and their times."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from xpu_core._model.errors import XpuCoreError
from xpu_core._plugins.hookspecs import SelfTest

DTYPES = (torch.float32, torch.bfloat16)
#: A timing round lasts about `_ROUND_MS`, and has at most `_MAX_CALLS` calls.
_ROUNDS, _ROUND_MS, _MAX_CALLS = 5, 50, 20


def compare(test: SelfTest, device: torch.device, dtype: torch.dtype) -> float:
    """The largest error as a fraction of the allowance: twice PyTorch's error plus one rounding unit.

    Raises above 1.
    """
    arguments = _copies(test.arguments(False), torch.device("cpu"), dtype)
    exact = _results(test.pytorch, _copies(arguments, torch.device("cpu"), torch.float64))
    theirs, ours = (_results(side, _copies(arguments, device, dtype)) for side in (test.pytorch, test.ours))
    shares = [0.0]
    for what, truth in exact.items():
        own, other = ours[what], theirs[what]
        where = f"{what} in {str(dtype).removeprefix('torch.')}"
        if (own.shape, own.dtype) != (other.shape, other.dtype):
            raise XpuCoreError(f"{where} is {own.dtype} of {own.shape}, and PyTorch's {other.dtype} of {other.shape}")
        error, other_error = ((each.double() - truth).abs().max().item() for each in (own, other))
        allowed = 2 * other_error + torch.finfo(dtype).eps * truth.abs().max().item()
        if not error <= allowed:  # also for NaN
            raise XpuCoreError(f"{where} is off by {error:.3g} from float64's, and PyTorch's by {other_error:.3g}")
        shares.append(error and error / allowed)
    return max(shares)


def time(test: SelfTest, device: torch.device) -> tuple[float, float]:
    """The median milliseconds of our op and of PyTorch's, in bfloat16, measured in alternation."""
    arguments = _copies(test.arguments(True), device, torch.bfloat16)
    timers = [_timer(side, arguments) for side in (test.ours, test.pytorch)]
    calls = min(math.ceil(_ROUND_MS / max(timer(1) for timer in timers)), _MAX_CALLS)
    ours, pytorch = zip(*([timer(calls) for timer in timers] for _ in range(_ROUNDS)), strict=True)
    return statistics.median(ours), statistics.median(pytorch)


def _timer(side: Callable[..., Any], arguments: Sequence[Tensor]) -> Callable[[int], float]:
    """A warmed-up function that runs forward and backward `calls` times, and returns the milliseconds per call."""
    incoming = [torch.randn_like(output) for output in _outputs(side, arguments)]
    leaves = list(_leaves(arguments).values())

    def timer(calls: int) -> float:
        torch.accelerator.synchronize()
        began = perf_counter()
        for _ in range(calls):
            torch.autograd.grad(_outputs(side, arguments), leaves, incoming)
        torch.accelerator.synchronize()
        return (perf_counter() - began) * 1000 / calls

    timer(1)
    return timer


def _copies(arguments: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Fresh copies on the device, so that neither side sees what the other overwrote."""
    return [
        each.detach()
        .to(device, dtype if each.is_floating_point() else None, copy=True)
        .requires_grad_(each.requires_grad)
        for each in arguments
    ]


def _leaves(arguments: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"the gradient of argument {at}": each for at, each in enumerate(arguments) if each.requires_grad}


def _outputs(side: Callable[..., Any], arguments: Sequence[Tensor]) -> list[Tensor]:
    found = side(*arguments)
    return [each for each in (found if isinstance(found, tuple) else (found,)) if each.is_floating_point()]


def _results(side: Callable[..., Any], arguments: Sequence[Tensor]) -> dict[str, Tensor]:
    """Outputs and gradients, on the CPU. Incoming gradients are small odd integers: nonzero, and exact in any dtype."""
    outputs, leaves, random = _outputs(side, arguments), _leaves(arguments), torch.Generator().manual_seed(0)
    incoming = [(2 * torch.randint(-4, 4, each.shape, generator=random) + 1).to(each) for each in outputs]
    results = {f"result {at}": each for at, each in enumerate(outputs)}
    if leaves:  # An op for inference has none.
        results |= zip(leaves, torch.autograd.grad(outputs, list(leaves.values()), incoming), strict=True)
    return {what: each.detach().cpu() for what, each in results.items()}
