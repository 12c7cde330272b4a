"""`xpu-core doctor`: what works here, what is missing, and how to get it."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from xpu_core._backends import KINDS
from xpu_core._backends.protocol import Services
from xpu_core._cli.findings import Finding, show
from xpu_core._cli.main import FAILED
from xpu_core._cli.repair import repair_triton
from xpu_core._cli.self_tests.supervisor import examine_with_self_tests
from xpu_core._config.model import Config
from xpu_core._model.chips import KNOWN_TARGETS
from xpu_core._model.errors import ConfigError, XpuCoreError
from xpu_core._model.types import Device, Unavailable
from xpu_core._plugins.manager import BUILT_IN, Plugins
from xpu_core._report.model import KernelReport
from xpu_core._runtime.activation import activate
from xpu_core._runtime.devices import NO_DRIVER, find_target, lacks_a_driver
from xpu_core._runtime.plugins import start_services
from xpu_core._triton.installation import distributions, intel_triton_problem

_EXTRAS = {"cpu": "driver", "l0": "driver", "inductor": "inductor", "kernels": "kernels"}


def main(options: argparse.Namespace) -> int:
    if options.index_url and not options.fix:
        raise ConfigError("--index-url says where --fix takes Triton from. Add --fix")
    if options.fix and not repair_triton(options.index_url):
        return FAILED
    return show(examine_with_self_tests() if options.ops else list(_examine()), as_json=options.json)


def examine_in_worker(request: Mapping[str, str], data: bytes) -> tuple[dict[str, Any], bytes]:
    """`_examine` as a worker function, so that `--ops` survives a crash in it."""
    os.environ["XPU_CORE_DEVICE"] = request["device"]
    return {"status": "ok", "detail": "", "findings": [asdict(finding) for finding in _examine()]}, b""


def _examine() -> Iterator[Finding]:
    try:
        services = start_services({})
        plugins, config, cache = services.plugins, services.config, services.cache
        offers = plugins.devices(config, services.workers)
    except XpuCoreError as error:
        yield Finding("set-up", "broken", str(error))
        return
    devices = [offer for offer in offers if isinstance(offer, Device)]
    needs = [_torch(), _triton(devices)]
    yield from needs
    yield from _plugins(plugins, config)
    cache.put("fact", "doctor", (None, b""))
    yield Finding("cache", "absent" if cache.problem else "ok", cache.problem or str(cache.root))
    for offer in offers:
        if isinstance(offer, Unavailable):
            yield Finding(offer.what, "absent", f"{offer.reason}. {offer.remedy}")
    if not devices:
        remedy = NO_DRIVER.remedy if lacks_a_driver(services) else "The lines above say why"
        yield Finding("devices", "broken", f"No kernel can run. {remedy}")
    if devices and all(need.status == "ok" for need in needs):
        for device in devices:
            yield _attempt(f"{device.torch_type}:{device.index}", _run_on, device)
        yield from _targets(services)


def _targets(services: Services) -> Iterator[Finding]:
    """The compiler of each target. A test kernel is built for each configured target, or else once per compiler."""
    config, tried = services.config, set()
    for name in config.target.split(",") if config.target else KNOWN_TARGETS:
        try:
            compiler = find_target(name, services).compiler_version
        except XpuCoreError as error:
            yield Finding(f"target {name}", "broken" if config.target else "absent", str(error))
            continue
        if config.target or compiler not in tried:
            yield _attempt(f"target {name}", _build_for, name)
        else:
            yield Finding(f"target {name}", "ok", f"served by {compiler}")
        tried.add(compiler)


def _torch() -> Finding:
    try:
        return Finding("torch", "ok", importlib.metadata.version("torch"))
    except importlib.metadata.PackageNotFoundError:
        return Finding("torch", "broken", "PyTorch is not installed. Run: pip install torch")


def _triton(devices: list[Device]) -> Finding:
    asked_for = (kind for device in devices if not (kind := KINDS[device.torch_type]).automatic)
    if problem := next((kind.triton_problem for kind in asked_for), intel_triton_problem)():
        return Finding("triton", "broken", str(problem))
    return Finding("triton", "ok", ", ".join(f"{name} {version}" for name, version in distributions().items()))


def _plugins(plugins: Plugins, config: Config) -> Iterator[Finding]:
    installed = [f"{name} {version}" for name, version in plugins.versions.items() if version != BUILT_IN]
    yield Finding("plugins", "ok", ", ".join(sorted(installed)) or "only those built in")
    for name, extra in _EXTRAS.items():
        if name not in plugins.versions:
            how = "It is switched off" if name in config.disable_plugins else f'Run: pip install "xpu-core[{extra}]"'
            yield Finding(f"plugin {name}", "absent", how)


def _attempt(check: str, action: Callable[..., str], subject: object) -> Finding:
    try:
        return Finding(check, "ok", action(subject))
    except Exception as error:  # any failure is a finding
        return Finding(check, "broken", str(error) if isinstance(error, XpuCoreError) else repr(error))


def _try_a_kernel(**settings: Any) -> tuple[bool, KernelReport]:
    """Run a tiny kernel with an empty cache, so that the compilers run. Returns whether it is right, and its record."""
    import torch

    from xpu_core._cli.kernels import double

    with tempfile.TemporaryDirectory() as empty, activate(policy="spill", cache_dir=empty, **settings) as runtime:
        x = torch.arange(100.0, device=runtime.device.torch_type)
        double[(2,)](x, 100, 64)
    return x.tolist() == [2.0 * number for number in range(100)], runtime.report().kernels[-1]


def _run_on(device: Device) -> str:
    if device.simulated:
        return f"{device.description} is simulated and executes nothing"
    import torch

    getattr(torch, device.torch_type).set_device(device.index)
    right, _ = _try_a_kernel(device=KINDS[device.torch_type].setting, target=None, build_only=False)
    if not right:
        raise XpuCoreError(f"A kernel ran on {device.description} and gave a wrong result")
    return f"a kernel gave the right result on {device.description}"


def _build_for(name: str) -> str:
    _, built = _try_a_kernel(target=name, build_only=True)
    return f"served by {built.compiler}; a kernel built with {built.grf} registers and {built.spill_bytes} spill bytes"
