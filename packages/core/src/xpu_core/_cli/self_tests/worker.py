"""The functions that a self-test worker runs. Each replies with a finding's `status`, `detail` and extra facts."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import os
import platform
import re
import time as clock
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from xpu_core._backends import KINDS
from xpu_core._cli.self_tests import comparison
from xpu_core._config.sources import load_config
from xpu_core._model.errors import MissingComponentError, XpuCoreError
from xpu_core._model.types import Unavailable
from xpu_core._plugins.hookspecs import SelfTest
from xpu_core._runtime.activation import activate
from xpu_core._runtime.runtime import Runtime

_Facts = dict[str, Any]
_PACKAGES = re.compile(r"torch$|.*triton|xpu.core|transformers|intel|numpy", re.IGNORECASE)
_VARIABLES = re.compile(
    r"(XPU_CORE|ZEL?|SYCL|UR|ONEAPI|IGC|NEO|TRITON|TORCH\w*|PYTORCH|CUDA)_(?!\w*(TOKEN|KEY|SECRET|PASS))"
)
_KERNEL_FIELDS = {"name", "signature", "grf", "num_warps", "spill_bytes", "compiler", "notes"}


def _worker_function(work: Callable[[Mapping[str, Any], _Facts], str]) -> Callable[..., tuple[_Facts, bytes]]:
    """Adapt `work`, which fills in facts and returns the detail. An exception becomes a `broken` finding."""

    @functools.wraps(work)
    def answer(request: Mapping[str, Any], data: bytes) -> tuple[_Facts, bytes]:
        facts: _Facts = {"status": "ok"}
        try:
            facts["detail"] = work(request, facts)
        except Exception as error:
            traceback.print_exc()
            text = str(error) if isinstance(error, XpuCoreError) else f"{type(error).__name__}: {error}"
            facts |= {"status": "broken", "detail": f"{text:.600}"}
        return facts, b""

    return answer


def _gpu_type() -> str:
    return gpu.type if (gpu := torch.accelerator.current_accelerator(check_available=True)) else ""


def _activate(device: str) -> Runtime:
    return activate(device=device, build_only=False, emulate_xpu=False)


@_worker_function
def describe(request: Mapping[str, Any], facts: _Facts) -> str:
    packages = {each.name: each.version for each in importlib.metadata.distributions()}
    facts |= {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "packages": {name: packages[name] for name in sorted(filter(_PACKAGES.match, map(str, packages)))},
        "variables": {name: text for name, text in os.environ.items() if _VARIABLES.match(name) and "@" not in text},
        "setting": load_config({}).device,
    }
    if facts["setting"] == "auto":  # use the machine's GPU, even CUDA, which `auto` would skip
        facts["setting"] = kind.setting if (kind := KINDS.get(_gpu_type())) else "auto"
    with _activate(facts["setting"]) as runtime:
        device, plugins = runtime.device, runtime._services.plugins
        facts |= {"device": f"{device.torch_type}:{device.index}", "description": device.description}
        facts |= {"driver": device.driver, "target": device.target.name, "compiler": device.target.compiler_version}
        facts["config"] = runtime.config.model_dump(mode="json", exclude_unset=True)
        if properties := getattr(torch.get_device_module(device.torch_type), "get_device_properties", None):
            facts["properties"] = re.sub(r"uuid=[^,)]*,? ?", "", str(properties(device.index)))
        if device.simulated:
            raise MissingComponentError(
                f"{device.description} is simulated and executes nothing. Set XPU_CORE_DEVICE=cpu"
            )
        facts["self_tests"] = list(plugins.self_tests())
        if "kernels" not in plugins.versions:
            raise MissingComponentError('There are no fused ops to test. Run: pip install "xpu-core[kernels]"')
    return f"what follows ran on {facts['device']}, {device.description}, with {device.target.compiler_version}"


@contextlib.contextmanager
def _running(request: Mapping[str, Any], facts: _Facts) -> Iterator[tuple[Any, torch.device]]:
    with _activate(request["device"]) as runtime:
        torch.manual_seed(0)
        test = runtime._services.plugins.self_tests()[request["name"]]
        facts["is_timed"] = isinstance(test, SelfTest) and test.timed and runtime.device.torch_type == _gpu_type()
        try:
            yield test, torch.device(runtime.device.torch_type)
        finally:
            report = runtime.report()
            facts |= {"kernels": [kernel.model_dump(include=_KERNEL_FIELDS) for kernel in report.kernels]}
            facts["notes"] = report.notes


@_worker_function
def compare(request: Mapping[str, Any], facts: _Facts) -> str:
    began = clock.monotonic()
    with _running(request, facts) as (test, device):
        if isinstance(test, Unavailable):
            facts["status"] = "absent"
            return f"{test.reason}. {test.remedy}"
        shares = facts["error_of_allowed"] = {}
        for dtype in comparison.DTYPES:
            shares[str(dtype).removeprefix("torch.")] = round(comparison.compare(test, device, dtype), 3)
    facts["seconds"] = round(clock.monotonic() - began, 1)
    return "equals PyTorch, forward and backward"


@_worker_function
def time(request: Mapping[str, Any], facts: _Facts) -> str:
    with _running(request, {}) as (test, device):
        try:
            ours, pytorch = facts["ms"], facts["pytorch_ms"] = comparison.time(test, device)
        except torch.OutOfMemoryError:
            return "the GPU has too little free memory to time it"
    return f"{ours:.3g} ms against {pytorch:.3g} ms, so {pytorch / ours:.2f} times as fast"
