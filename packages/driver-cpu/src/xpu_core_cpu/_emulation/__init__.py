"""The `emulate_xpu` setting: a program sees the target as `torch.xpu`, while its tensors lie in the CPU's memory.

These functions are called from the hooks in `_plugin.py`. PyTorch is imported only once the setting is on.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from xpu_core import Config, ConfigError, Device, Launcher, Runtime

#: The properties of the GPU of each activation that emulates one. The program sees the last.
_cards: list[dict[str, Any]] = []


def offered(device: Device, config: Config) -> Device:
    """The CPU device, as a stand-in for the GPU if the config asks for that."""
    if _cards and not config.emulate_xpu:
        raise ConfigError("emulate_xpu cannot be turned off inside an activation that has it. Close that one first")
    if config.emulate_xpu and config.device in ("auto", "cpu"):
        return dataclasses.replace(device, emulates="xpu")
    return device


@contextlib.contextmanager
def emulating(runtime: Runtime) -> Iterator[None]:
    """Show the runtime's target as `torch.xpu`. Inside another such block, only the target changes."""
    from unittest import mock

    import torch

    from xpu_core_cpu._emulation import api, patches

    if runtime.target is None:
        raise ConfigError("emulate_xpu needs a GPU to show to the program. Name a target, such as bmg")
    with contextlib.ExitStack() as undo:
        if not _cards:
            if torch.xpu.is_available():
                raise ConfigError("This machine has a real Intel GPU, which emulate_xpu would hide. Drop the setting")
            for owner, replacements in (*api.replacements(lambda: _cards[-1]), *patches.replacements()):
                undo.enter_context(mock.patch.multiple(owner, create=True, **replacements))
            undo.enter_context(patches.showing_xpu())
        _cards.append(api.describe(runtime.target))
        undo.callback(_cards.pop)
        yield


def checking_devices(launcher: Launcher, device: Device) -> Launcher:
    """Wrap a launcher of the CPU device so that it refuses the tensors that the emulated GPU could not reach."""
    if not device.emulates:
        return launcher
    from xpu_core_cpu._emulation.tensors import PlainLauncher

    return PlainLauncher(launcher)
