"""Patched modules change class, not identity, so their parameters, hooks and ties stay as they are."""

import functools
from typing import Any

from torch import nn

from xpu_core_kernels._hf.forwards import MAKERS
from xpu_core_kernels._hf.labels import raise_findings
from xpu_core_kernels._lib.public import public


def recipe_of(module: nn.Module) -> str | None:
    """The recipe that `module` has been patched with."""
    return getattr(type(module), "_xpu_core_recipe", None)


@functools.cache
def patched_class(base: Any, recipe: str) -> type[nn.Module] | None:
    """A subclass with the recipe's `forward`, or None if the recipe does not fit.

    It keeps the name of `base`, which Transformers writes into checkpoints and matches against when it shards.
    """
    forward = MAKERS[recipe](base.forward)
    if forward is None:
        return None

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # The subclass cannot be imported by name, so pickle and deepcopy make it again.
        return new_patched_module, (base, recipe), self.__getstate__()

    def state_dict(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        raise_findings(wait=True)
        return base.state_dict(self, *args, **kwargs)

    methods = {"forward": forward, "state_dict": state_dict, "__reduce_ex__": reduce}
    namespace = {**methods, "__module__": base.__module__, "_xpu_core_recipe": recipe}
    return type(base.__name__, (base,), namespace)


@public
def new_patched_module(base: Any, recipe: str) -> nn.Module:
    """An empty module of the patched class, for pickle to fill."""
    return object.__new__(patched_class(base, recipe) or base)
