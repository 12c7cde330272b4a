"""The `emulate_xpu` setting: a program sees the target as `torch.xpu`, while its tensors lie in the CPU's memory.

These functions are called from the hooks in `_plugin.py`. PyTorch is imported only once the setting is on.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

from xpu_core import Config, ConfigError, Device, Launcher, Program, Runtime

#: The activations that emulate a GPU, outermost first.
_runtimes: list[Runtime] = []


def offered(device: Device, config: Config) -> Device:
    """The CPU device, as a stand-in for the GPU if the config asks for that."""
    if _runtimes and not config.emulate_xpu:
        raise ConfigError("emulate_xpu cannot be turned off inside an activation that has it. Close that one first")
    if config.emulate_xpu and config.device in ("auto", "cpu"):
        return dataclasses.replace(device, emulates="xpu")
    return device


@contextlib.contextmanager
def emulating(runtime: Runtime) -> Iterator[None]:
    """Show the runtime's target as `torch.xpu`. Inside another such block, only the target changes."""
    from unittest import mock

    import torch

    from xpu_core_cpu._emulation import api, libraries, patches
    from xpu_core_cpu._emulation.graphs import may_move_to_host
    from xpu_core_cpu._emulation.memory import Card, allocator

    if runtime.target is None:
        raise ConfigError("emulate_xpu needs a GPU to show to the program. Name a target, such as bmg")
    properties = api.describe(runtime.target, runtime.config)
    report = functools.partial(runtime.record_memory, properties["name"], properties["total_memory"])
    with contextlib.ExitStack() as undo:
        if not _runtimes:
            if torch.xpu.is_available():
                raise ConfigError("This machine has a real Intel GPU, which emulate_xpu would hide. Drop the setting")
            for module, replacements in api.replacements():
                undo.enter_context(mock.patch.multiple(module, create=True, **replacements))
            undo.enter_context(patches.installed(runtime))
            undo.enter_context(libraries.without_sycl_kernels(runtime))
            may_move_to_host.clear()
            allocator.empty_cache()
            allocator.reset_peaks()
        _runtimes.append(runtime)
        undo.callback(_runtimes.pop)
        allocator.cards.append(Card(properties, report, runtime.note))
        undo.callback(allocator.cards.pop)
        yield


def checking_devices(launcher: Launcher, device: Device, program: Program) -> Launcher:
    """Wrap a launcher of the CPU device so that it refuses the tensors that the emulated GPU could not reach."""
    if not device.emulates:
        return launcher
    from xpu_core_cpu._emulation.launcher import DeviceCheckingLauncher

    return DeviceCheckingLauncher(launcher, program)
