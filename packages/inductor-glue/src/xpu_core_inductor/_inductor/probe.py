"""Looks up PyTorch's private names, and raises a clear error if this version lacks one."""

from __future__ import annotations

import inspect
import pkgutil
from typing import Any

from xpu_core import MissingComponentError


def require(path: str, *parameters: str) -> Any:
    """The object at `module:attribute`. A callable must declare the given parameters."""
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise misfit(f"it has no {path.replace(':', '.')}") from error
    for name in parameters:
        if name not in inspect.signature(found).parameters:
            raise misfit(f"{path.replace(':', '.')} has no parameter {name}")
    return found


def misfit(why: str) -> MissingComponentError:
    import torch

    return MissingComponentError(
        f"xpu-core-inductor does not fit torch {torch.__version__}: {why}. Upgrade xpu-core-inductor, or install a "
        "torch that its manual lists. XPU_CORE_DISABLE_PLUGINS=inductor leaves plain torch.compile to PyTorch"
    )
