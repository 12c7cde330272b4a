"""Patched modules change class, not identity, so their parameters, hooks and ties stay as they are."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

from xpu_core_kernels._hf.labels import raise_findings


class Change(NamedTuple):
    method: str
    function: Callable[..., Any]
    recipe: str
    """What a saved model holds of it: the ops, with commas between them, and perhaps a colon and a variant."""


@functools.cache
def patched_class(
    base: Any, change: Change, restore: Callable[..., nn.Module], adopt: Callable[[nn.Module, str, Any], None]
) -> type[nn.Module]:
    """It keeps the name of `base`, which Transformers writes into checkpoints and matches against when it shards.

    `restore` is what pickle calls. `adopt` is told of each attribute that is set.
    """

    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        base.__setattr__(self, name, value)
        adopt(self, name, value)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # The subclass cannot be imported by name, so pickle and deepcopy make it again.
        return restore, (base, change.recipe), self.__getstate__()

    def state_dict(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        raise_findings(wait=True)
        return base.state_dict(self, *args, **kwargs)

    methods = {
        change.method: change.function,
        "state_dict": state_dict,
        "__reduce_ex__": reduce,
        "__setattr__": set_attribute,
    }
    return type(base.__name__, (base,), {**methods, "__module__": base.__module__, "_xpu_core_stock": base})


def stock_class(cls: Any) -> Any:
    """`cls` without the patch. FSDP2 and parametrizations put a class of their own on top, which is made again."""
    if "_xpu_core_stock" in cls.__dict__:
        return cls._xpu_core_stock
    return _rebuilt(cls) if hasattr(cls, "_xpu_core_stock") else cls


@functools.cache
def _rebuilt(cls: type) -> type:
    return type(cls.__name__, tuple(map(stock_class, cls.__bases__)), dict(vars(cls)))


def wrappers_of(module: nn.Module) -> Iterator[Any]:
    """What has been put around the instance's `forward`, from the outside in."""
    layer = vars(module).get("forward")
    while layer is not None:
        yield getattr(layer, "__func__", layer)
        layer = getattr(layer, "__wrapped__", None)


def set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """Wrappers hold the `forward` that the module had: Accelerate's as an attribute, and TRL's in its closure."""
    old, new = MethodType(type(module).forward, module), MethodType(cls.forward, module)
    module.__class__ = cls
    for name in ("forward", "_old_forward"):
        if vars(module).get(name) == old:
            vars(module)[name] = new
    for wrapper in wrappers_of(module):
        for cell in getattr(wrapper, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # an empty cell
                if isinstance(cell.cell_contents, MethodType) and cell.cell_contents == old:
                    cell.cell_contents = new
