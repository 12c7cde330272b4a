"""The two things that xpu-core must do before a program imports it. Python runs this as it starts, from `xpu_core.pth`.

It imports nothing that Python has not loaded by then.
"""

import _thread
import os
import sys

#: Set by `xpu-core run` and the pytest plugin: the modules whose import activates a child, a space, then JSON.
VARIABLE = "_XPU_CORE_PARENT"
_LIBRARIES = ("torch", "triton", "transformers", "xpu_core")
_DRIVERS = "triton.runtime.driver"
_ADVICE = (
    "To run Triton kernels with no GPU, call xpu_core.activate() first, also before importing a module that uses "
    "@triton.autotune; or start the program with `xpu-core run`, or pytest with --xpu-target"
)


def _activate_after(triggers: list[str], parent: str) -> None:
    """Wait for one of these modules, and for the end of the import that brought it, so that none is half made.

    Only this function of Python's sees each import both begin and end.
    """
    machinery = vars(sys.modules["_frozen_importlib"])
    load, importing = machinery["_find_and_load"], set()

    def load_then_activate(name: str, *rest: object) -> object:
        thread = _thread.get_ident()
        if thread in importing or not name.startswith(_LIBRARIES):
            return load(name, *rest)
        importing.add(thread)
        try:
            module = load(name, *rest)
            if any(trigger in sys.modules for trigger in triggers):
                join_run(parent)
                machinery["_find_and_load"] = load
            return module
        finally:
            importing.remove(thread)

    machinery["_find_and_load"] = load_then_activate


def join_run(parent: str = "") -> None:
    """Activate as the run does that has started this process, if one has. Only the first call counts."""
    from xpu_core._runtime.children import inherit

    inherit(parent)


class _DriverAdvice:
    """Adds what to do to Triton's "0 active drivers". It finds no module, and looks at each import of Triton's.

    Triton 3.3 asks for a driver as soon as `@triton.autotune` is evaluated: triton-lang/triton#6150.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        drivers = getattr(sys.modules.get(_DRIVERS), "driver", None) if name.startswith("triton.") else None
        proxy = vars(drivers).get("default") if drivers else None
        create = vars(proxy).get("_init_fn") if proxy else None
        if proxy and create and create.__module__ == _DRIVERS:

            def create_or_advise() -> object:
                try:
                    return create()
                except RuntimeError as error:
                    if str(error).startswith("0 active drivers"):
                        error.args = (f"{error} {_ADVICE}",)
                    raise

            vars(proxy)["_init_fn"] = create_or_advise


sys.meta_path.insert(0, _DriverAdvice())
if os.environ.get(VARIABLE) and "xpu_core" not in sys.modules:  # `python -S` comes here in the middle of that import
    _triggers, _, _parent = os.environ[VARIABLE].partition(" ")
    _activate_after(_triggers.split(","), _parent)
