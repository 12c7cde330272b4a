"""Chooses a copy of Intel's compiler for a target, and sends builds to it in worker processes.

A build takes one of three *routes*: the Level Zero driver of a GPU in the machine, that driver simulating the GPU, or
the offline compiler ocloc. `Target.compiler` begins with the route's name, so later calls can recover it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from xpu_core import (
    BuildError,
    MissingComponentError,
    NativeCode,
    Program,
    Target,
    Unavailable,
    Workers,
    describe_target,
)
from xpu_core_l0._build import features, ocloc, simulation
from xpu_core_l0._build import stack as stacks
from xpu_core_l0._build.stack import COMPILER, DRIVER, OCLOC_LIBRARY, Stack
from xpu_core_l0._settings import Settings
from xpu_core_l0._ze import loader
from xpu_core_l0._ze.device import Gpu

_ROUTES = _PRESENT, _SIMULATED, _OCLOC = "level-zero", "level-zero-simulated", "ocloc"
_WORKER = "xpu_core_l0._build.worker"
_MODE_FLAGS = {
    "128": "-cl-intel-128-GRF-per-thread",
    "256": "-cl-intel-256-GRF-per-thread",
    "512": "-cl-intel-512-GRF-per-thread",
    "auto": "-cl-intel-enable-auto-large-GRF-mode",
}
_ENVIRONMENT: dict[str, str | None] = {
    # Unset in workers: these layers would slow a build and clutter its log.
    **dict.fromkeys(("ZE_ENABLE_TRACING_LAYER", "ZE_ENABLE_VALIDATION_LAYER", "ZEL_ENABLE_BASIC_LEAK_CHECKER")),
    "NEO_CACHE_PERSISTENT": "0",  # the driver would keep a second copy of what core caches
}
#: The user's variables that would hide the simulated GPU.
_UNSET_IF_SIMULATED = dict.fromkeys(("ZE_AFFINITY_MASK", "CreateMultipleRootDevices"))


def supporting(name: str, settings: Settings) -> Iterator[Stack]:
    """The stacks that can build for a target, best first."""
    return (stack for stack in stacks.allowed(settings) if not ocloc.refusal(stack, name))


def for_absent_gpu(target: Target, settings: Settings, workers: Workers) -> Target | Unavailable:
    """The target with the best compiler that can build for it, or why there is none."""
    reasons = []
    for stack in stacks.allowed(settings):
        answer = ocloc.refusal(stack, target.name) or _offer(stack, target, settings, workers)
        if isinstance(answer, Target):
            return answer
        reasons.append(f"{answer} (compiler {stack.name})")
    reason = "; ".join(reasons) or f"Intel's graphics compiler ({COMPILER[0]}) is not installed"
    remedy = stacks.INSTALL if settings.compiler is None else "Name another compiler in l0.compiler, or leave it out"
    return Unavailable(f"Builds for {target.name}", reason, remedy)


def for_present_gpu(gpu: Gpu, workers: Workers) -> Target | Unavailable:
    """The target of a GPU in this machine. It is built by the driver that this process loaded, which will run it."""
    if not gpu.ip_version:  # every driver since early 2023 reports one
        return Unavailable("Intel GPU", f"its driver, {gpu.driver_version}, is too old", loader.INSTALL)
    stack = stacks.loaded()
    driver, compiler = stack.library(DRIVER), stack.compiler
    if not driver or not compiler:
        missing = COMPILER[0] if driver else DRIVER
        return Unavailable("Intel GPU", f"{missing} is not on the library path", loader.INSTALL)
    target = _with_compiler(describe_target(gpu.family), _PRESENT, driver, compiler)
    target = replace(target, cores=gpu.cores, device_id=gpu.device_id, clock_mhz=gpu.clock_mhz)
    threads = _describe(stack, target, workers)["threads"] if gpu.variable_registers else ()
    extensions = ocloc.extensions(stack, gpu.ip_version)
    target = features.with_limits(features.with_extensions(target, extensions, driver), gpu, threads)
    return replace(target, driver_version=gpu.driver_version)


def build(program: Program, target: Target, mode: str, settings: Settings, workers: Workers) -> NativeCode | None:
    if _route(target) not in _ROUTES:
        return None
    stack = _stack_of(target, settings)
    request = {
        "name": program.name,
        "flags": f"{_MODE_FLAGS[mode]} {program.build_flags}".strip(),
        **_gpu_selector(target),
    }
    reply = None
    if _route(target) != _OCLOC:
        try:
            reply = workers.run(f"{_WORKER}:with_level_zero", request, program.spirv, **_worker_options(stack, target))
        except BuildError as error:
            # The driver cannot simulate loading constants on some GPUs, such as cri. ocloc drives the same compiler.
            if _route(target) == _PRESENT or "aub_command_stream" not in error.log or not stack.ocloc():
                raise
    if reply is None:
        request |= {"ocloc": ocloc.command(stack), "device": ocloc.device_name(target.name)}
        reply = workers.run(f"{_WORKER}:with_ocloc", request, program.spirv, env=_ENVIRONMENT | stack.environment())
    values = reply.values
    log = values["log"] + reply.log
    return NativeCode(binary=reply.data, registers=values["registers"], spill_bytes=values["spill_bytes"], log=log)


def warm(target: Target, settings: Settings, workers: Workers) -> None:
    """Start a worker for the target ahead of its first build."""
    if _route(target) in _ROUTES:
        workers.warm(_WORKER, **_worker_options(_stack_of(target, settings), target))


def _offer(stack: Stack, target: Target, settings: Settings, workers: Workers) -> Target | str:
    """The target with the limits and features that this stack reports, or why the stack cannot build for it."""
    # The IP version tells the family even of a name that core does not know.
    family = describe_target(ocloc.ip_version(stack, target.name))
    target = replace(family, name=target.name, ocloc_name=target.ocloc_name)
    if settings.builder != "ocloc":
        simulated = _simulated(stack, target, workers)
        if isinstance(simulated, Target):
            return simulated
        if settings.builder == "level-zero":
            return f'{simulated}, and l0.builder is "level-zero"'
    return replace(_via_route(stack, target, _OCLOC), driver_version=ocloc.driver_version(stack))


def _simulated(stack: Stack, target: Target, workers: Workers) -> Target | str:
    if not stack.library(DRIVER) or not stack.library(loader.LIBRARY):
        return f"{DRIVER} or {loader.LIBRARY} is not installed"
    target = _via_route(stack, target, _SIMULATED)
    try:
        facts = _describe(stack, target, workers)
    except BuildError as error:
        if error.stopped:
            raise
        return f"Level Zero cannot simulate it: {error.cause}"
    gpu = Gpu(**facts["gpu"])
    return replace(features.with_limits(target, gpu, facts["threads"]), driver_version=gpu.driver_version)


def _via_route(stack: Stack, target: Target, route: str) -> Target:
    runtime, compiler = _files(stack, route)
    target = _with_compiler(target, route, runtime, compiler)
    return features.with_extensions(target, ocloc.extensions(stack, target.name), runtime)


def _files(stack: Stack, route: str) -> tuple[Path, Path]:
    """The library or program that drives the compiler on this route, and the compiler library."""
    runtime = stack.library(DRIVER) if route == _SIMULATED else stack.library(OCLOC_LIBRARY) or stack.ocloc()
    compiler = stack.compiler
    if not runtime or not compiler:
        raise MissingComponentError(f"The compiler {stack.name} has lost files. {stacks.INSTALL}")
    return runtime, compiler


def _with_compiler(target: Target, route: str, runtime: Path, compiler: Path) -> Target:
    identity = f"{route} {stacks.fingerprint(runtime, compiler)}"
    return replace(target, compiler=identity, compiler_version=stacks.version(runtime, compiler))


def _route(target: Target) -> str:
    return target.compiler.partition(" ")[0]


def _stack_of(target: Target, settings: Settings) -> Stack:
    """The stack whose identity is recorded in `target.compiler`."""
    if _route(target) == _PRESENT:
        return stacks.loaded()
    for stack in stacks.available(settings):
        with contextlib.suppress(MissingComponentError):
            if _with_compiler(target, _route(target), *_files(stack, _route(target))).compiler in target.compiler:
                return stack
    raise MissingComponentError(
        f"The compiler for {target.name} ({target.compiler_version}) was removed or replaced. Start the program again"
    )


def _describe(stack: Stack, target: Target, workers: Workers) -> Mapping[str, Any]:
    reply = workers.run(
        f"{_WORKER}:describe", _gpu_selector(target), cache_key=target.compiler, **_worker_options(stack, target)
    )
    return reply.values  # type: ignore[no-any-return]


def _gpu_selector(target: Target) -> dict[str, Any]:
    return {"family": target.name, "device_id": target.device_id if _route(target) == _PRESENT else None}


def _worker_options(stack: Stack, target: Target) -> dict[str, Any]:
    """The arguments of `Workers.run` that give a worker this target's driver."""
    environment = _ENVIRONMENT | stack.environment()
    if _route(target) == _OCLOC:
        return {"env": environment}
    if _route(target) == _SIMULATED:
        environment |= _UNSET_IF_SIMULATED | simulation.environment(target)
    if stack.root or _route(target) == _SIMULATED:
        environment["ZE_ENABLE_ALT_DRIVERS"] = str(stack.library(DRIVER))
    return {"env": environment, "python": stack.python()}
