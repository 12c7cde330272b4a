"""The `emulate_xpu` setting: a program sees the target as `torch.xpu`, while its tensors lie in the CPU's memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch

from xpu_core._backends.cpu.emulation import api, patches
from xpu_core._model.errors import ConfigError
from xpu_core._model.targets import Target

_targets: list[Target] = []


@contextlib.contextmanager
def emulating(target: Target) -> Iterator[None]:
    """Inside another such block, only the target changes."""
    with contextlib.ExitStack() as undo:
        if not _targets:
            if torch.xpu.is_available():
                raise ConfigError("This machine has a real Intel GPU, which emulate_xpu would hide. Drop the setting")
            for owner, replacements in (*api.replacements(lambda: _targets[-1]), *patches.replacements()):
                undo.enter_context(mock.patch.multiple(owner, create=True, **replacements))
            undo.enter_context(patches.showing_xpu())
        _targets.append(target)
        undo.callback(_targets.pop)
        yield
