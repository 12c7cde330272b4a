"""Triton's "0 active drivers" gains a sentence on what to do. Python imports this as it starts, from a `.pth` file.

Triton 3.3 asks for a driver when `@triton.autotune` is evaluated (triton-lang/triton#6150), which may be before any
other code of xpu-core has been imported. Nothing changes for a program that has a driver, or does not use Triton.
"""

import sys

_MODULE = "triton.runtime.driver"
_ADVICE = (
    "To run Triton kernels with no GPU, call xpu_core.activate() first, also before importing a module that uses "
    "@triton.autotune; or start the program with `xpu-core run`, or pytest with --xpu-target"
)


class _Finder:
    """It finds nothing. Triton's autotuner imports the driver's module, and the next import finds that complete."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        drivers = getattr(sys.modules.get(_MODULE), "driver", None) if name.startswith("triton.") else None
        proxy = vars(drivers).get("default") if drivers else None
        create = vars(proxy).get("_init_fn") if proxy else None
        if proxy and create and create.__module__ == _MODULE:

            def create_or_advise() -> object:
                try:
                    return create()
                except RuntimeError as error:
                    if str(error).startswith("0 active drivers"):
                        error.args = (f"{error} {_ADVICE}",)
                    raise

            vars(proxy)["_init_fn"] = create_or_advise


sys.meta_path.insert(0, _Finder())
