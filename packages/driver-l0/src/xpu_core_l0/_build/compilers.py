"""Chooses the way to Intel's compiler for a target, and sends builds down it.

There are three ways, and `Target.compiler` begins with the one that was chosen.
"""

from __future__ import annotations

import os
import subprocess
from dataclasses import replace
from pathlib import Path

from xpu_core import NativeCode, Program, Target, Unavailable, Workers
from xpu_core_l0._build import simulation
from xpu_core_l0._build.stack import COMPILER, DRIVER, OCLOC_LIBRARY, Stack, fingerprint, mentions, version
from xpu_core_l0._settings import Settings
from xpu_core_l0._ze import loader

_WAYS = _PRESENT, _SIMULATED, _OCLOC = "level-zero", "level-zero-simulated", "ocloc"
_WORKER = "xpu_core_l0._build.worker"
_MODE_FLAGS = {
    "128": "-cl-intel-128-GRF-per-thread",
    "256": "-cl-intel-256-GRF-per-thread",
    "512": "-cl-intel-512-GRF-per-thread",
    "auto": "-cl-intel-enable-auto-large-GRF-mode",
}
#: A runtime that can compile a feature has the name of its extension among its strings.
_EXTENSIONS = {
    "block_io": "cl_intel_subgroup_2d_block_io",
    "dpas_tf32": "cl_intel_subgroup_matrix_multiply_accumulate_tf32",
}
#: Variables of the user's that would hide the simulated GPU, or wrap a build in checks and their output.
_UNSET = dict.fromkeys(("ZE_ENABLE_TRACING_LAYER", "ZE_ENABLE_VALIDATION_LAYER", "ZEL_ENABLE_BASIC_LEAK_CHECKER"))
_UNSET_IF_SIMULATED = dict.fromkeys(("ZE_AFFINITY_MASK", "ZE_ENABLE_ALT_DRIVERS", "CreateMultipleRootDevices"))
#: Depending on its version, ocloc takes `dg2` for no GPU or for three.
_OCLOC_NAMES = {"dg2": "acm-g10"}
_QUERY_TIMEOUT_S = 30


def for_absent_gpu(target: Target, settings: Settings) -> Target | Unavailable:
    stack = Stack.locate(settings.stack_dir)
    what = f"Builds for {target.name}"
    compiler = stack.library(*COMPILER)
    if not compiler:
        return Unavailable(what, f"Intel's graphics compiler ({COMPILER[-1]}) is not installed", loader.INSTALL)
    driver = stack.library(DRIVER)
    can_simulate = target.name in simulation.FAMILIES
    if settings.builder != "ocloc" and can_simulate and driver and stack.library(loader.LIBRARY):
        return _attach(target, _SIMULATED, driver, compiler)
    if settings.builder == "level-zero":
        if can_simulate:
            return Unavailable(what, f"{DRIVER} or {loader.LIBRARY} is not installed", loader.INSTALL)
        return Unavailable(what, "Level Zero can simulate only dg2 and pvc", 'Set l0.builder to "auto"')
    ocloc = stack.ocloc()
    if not ocloc:
        return Unavailable(what, "Intel's offline compiler, ocloc, is not installed", loader.INSTALL)
    if refusal := _ocloc_refusal(ocloc, target.name, stack):
        remedy = "Name a target that `ocloc compile --help` lists, such as pvc or dg2, or install a newer ocloc"
        return Unavailable(what, refusal, remedy)
    return _attach(target, _OCLOC, stack.library(OCLOC_LIBRARY) or ocloc, compiler)


def for_present_gpu(target: Target) -> Target | Unavailable:
    """Workers load the same libraries as this process, so that it can load what they build."""
    driver, compiler = Stack().library(DRIVER), Stack().library(*COMPILER)
    if not driver or not compiler:
        missing = COMPILER[-1] if driver else DRIVER
        return Unavailable("Intel GPU", f"{missing} is not on the library path", loader.INSTALL)
    return _attach(target, _PRESENT, driver, compiler)


def build(program: Program, target: Target, mode: str, settings: Settings, workers: Workers) -> NativeCode | None:
    way = target.compiler.partition(" ")[0]
    if way not in _WAYS:
        return None
    stack = Stack.locate(settings.stack_dir)
    request = {"name": program.name, "flags": _MODE_FLAGS[mode], "family": target.name}
    function = "with_level_zero"
    if way == _OCLOC:
        function = "with_ocloc"
        request.update(ocloc=str(stack.ocloc()), family=_OCLOC_NAMES.get(target.name, target.name))
    elif way == _PRESENT:
        request["device_id"] = f"{target.device_id:#x}"
    reply = workers.run(f"{_WORKER}:{function}", request, program.spirv, env=_environment(way, target, stack))
    values = reply.values
    log = values["log"] + reply.log
    return NativeCode(binary=reply.data, registers=values["registers"], spill_bytes=values["spill_bytes"], log=log)


def warm(target: Target, settings: Settings, workers: Workers) -> None:
    way = target.compiler.partition(" ")[0]
    if way in _WAYS:
        workers.warm(_WORKER, env=_environment(way, target, Stack.locate(settings.stack_dir)))


def _environment(way: str, target: Target, stack: Stack) -> dict[str, str | None]:
    if way == _PRESENT:
        return {**_UNSET}
    if way == _OCLOC:
        return stack.environment()
    return {**_UNSET, **_UNSET_IF_SIMULATED, **stack.environment(), **simulation.environment(target.name)}


def _attach(target: Target, way: str, runtime: Path, compiler: Path) -> Target:
    lacking = {name for name in target.features & _EXTENSIONS.keys() if not mentions(runtime, _EXTENSIONS[name])}
    return replace(
        target,
        compiler=f"{way} {fingerprint(runtime, compiler)}",
        compiler_version=version(runtime, compiler),
        features=target.features - lacking,
    )


def _ocloc_refusal(ocloc: Path, name: str, stack: Stack) -> str:
    """Asks without loading the compiler, which takes a few milliseconds."""
    environment = {key: value for key, value in {**os.environ, **stack.environment()}.items() if value is not None}
    command = [str(ocloc), "ids", _OCLOC_NAMES.get(name, name)]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_QUERY_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"ocloc does not run ({error})"
    if done.returncode:
        return f"ocloc does not know {name} ({(done.stderr or done.stdout).strip().rstrip('.')})"
    if name.startswith(("xe", "gen")):
        return f"{name} is a group of GPUs, not one"
    return ""
