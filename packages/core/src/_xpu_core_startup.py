"""Activates xpu-core in the Python processes that `xpu-core run` or a pytest session starts.

`xpu_core.pth` imports this module while Python starts, but only if `VARIABLE` is set. Activation is slow, so it waits
until the child imports a library that needs it. Until then nothing is imported that Python has not already loaded.
"""

import _thread
import os
import sys

#: Set by the parent: the comma-separated modules whose import activates the child, a space, then settings as JSON.
VARIABLE = "_XPU_CORE_PARENT"
_LIBRARIES = ("torch", "triton", "transformers", "xpu_core")


def join_run(parent: str = "") -> None:
    """If a run started this process, activate with that run's settings. Calls after the first do nothing."""
    from xpu_core._runtime.children import inherit

    inherit(parent)


def _activate_after(triggers: list[str], parent: str) -> None:
    """Activate once one of the `triggers` is loaded and the outermost library import has finished.

    Activating earlier would meet half-initialised modules. An import finder sees only the start of an import, so this
    wraps importlib's `_find_and_load`, which also sees its end.
    """
    machinery = vars(sys.modules["_frozen_importlib"])
    load, importing_threads = machinery["_find_and_load"], set()

    def load_then_activate(name: str, *rest: object) -> object:
        thread = _thread.get_ident()
        if thread in importing_threads or not name.startswith(_LIBRARIES):
            return load(name, *rest)
        importing_threads.add(thread)
        try:
            module = load(name, *rest)
            if any(trigger in sys.modules for trigger in triggers):
                join_run(parent)
                machinery["_find_and_load"] = load
            return module
        finally:
            importing_threads.remove(thread)

    machinery["_find_and_load"] = load_then_activate


# `python -S` skips .pth files. Then xpu_core itself imports this module, and `activate` calls `join_run`.
if os.environ.get(VARIABLE) and "xpu_core" not in sys.modules:
    _triggers, _, _parent = os.environ[VARIABLE].partition(" ")
    _activate_after(_triggers.split(","), _parent)
