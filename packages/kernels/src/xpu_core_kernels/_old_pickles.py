"""Models that release 068b7fa saved whole name its private modules. Each of those paths leads to today's names."""

import sys
from collections.abc import Mapping
from types import ModuleType

_OPS = ("cross_entropy", "glu", "layer_norm", "linear_cross_entropy", "rms_norm", "rope", "softmax")
_PATHS = ("_modules", "_patch.classes", "_patch.forwards", "_patch.patch", *(f"_ops.{op}" for op in _OPS))


def register(exported: Mapping[str, object]) -> None:
    """pickle imports the package before a module of it, and then finds the module here."""
    names = {name: value for name, value in exported.items() if not name.startswith("_")}
    for path in _PATHS:
        alias = sys.modules[f"{__package__}.{path}"] = ModuleType(f"{__package__}.{path}")
        vars(alias).update(names, _new=names["new_patched_module"])
