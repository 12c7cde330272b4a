"""Patched modules change class, not identity, so their parameters, hooks and ties stay as they are."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from xpu_core_kernels._hf.labels import raise_findings
from xpu_core_kernels._hf.loss import causal_lm_loss, is_replaceable
from xpu_core_kernels._hf.warn import warn_of_exchange
from xpu_core_kernels._hf.wrappers import rewrap, stock_function


class Change(NamedTuple):
    recipe: str
    """What a saved model holds of it: the ops, with commas between them, and perhaps a colon and a variant."""
    function: Callable[..., Any] | None = None
    method: str = "forward"
    replaces_loss: bool = False


class _Method:
    """Ours, for as long as the stock class has the method that it stands for."""

    def __init__(self, base: type, name: str, ours: Any) -> None:
        self.base, self.name, self.ours, self.original = base, name, ours, getattr(base, name)
        self.label = f"{base.__name__}.{name}"
        # Compiled as a frame of its own, `__get__` would build its result by asking the module for it again.
        torch._dynamo.eval_frame.skip_code(_Method.__get__.__code__)

    def __get__(self, module: Any, cls: Any = None) -> Any:
        if getattr(self.base, self.name) is self.original:
            return self.ours if module is None else module._xpu_core_method
        if module is None:
            return getattr(self.base, self.name)
        warn_of_exchange(self, self.label)
        return getattr(super(self.owner, module), self.name)

    def __set_name__(self, owner: type, name: str) -> None:
        self.owner: Any = owner


@functools.cache
def _forwarding(metaclass: Any) -> Any:
    """What a program sets on `type(module)` is meant for the stock class, and must outlast the patch."""

    def is_forwarded(cls: type, name: str) -> bool:
        # Our `state_dict` calls the stock class's, so a wrapper around ours cannot go there.
        return "_xpu_core_stock" in vars(cls) and not name.startswith("__") and name != "state_dict"

    def set_attribute(cls: Any, name: str, value: Any) -> None:
        if not is_forwarded(cls, name):
            metaclass.__setattr__(cls, name, value)
        elif value is vars(cls).get(name, set_attribute):  # `mock.patch` puts back what it found here.
            setattr(cls._xpu_core_stock, name, cls._xpu_core_hidden[name])
        else:
            setattr(cls._xpu_core_stock, name, stock_function(value))

    def delete_attribute(cls: Any, name: str) -> None:
        if is_forwarded(cls, name):
            delattr(cls._xpu_core_stock, name)
        else:
            metaclass.__delattr__(cls, name)

    return type(metaclass.__name__, (metaclass,), {"__setattr__": set_attribute, "__delattr__": delete_attribute})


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
        raise_findings(self)
        # The subclass cannot be imported by name, so pickle and deepcopy make it again.
        return restore, (base, change.recipe), self.__getstate__()

    def state_dict(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        raise_findings(self)
        return base.state_dict(self, *args, **kwargs)

    methods: dict[str, Any] = {"state_dict": state_dict, "__reduce_ex__": reduce, "__setattr__": set_attribute}
    if change.function is not None:
        methods[change.method] = _Method(base, change.method, change.function)
        methods["_xpu_core_method"] = change.function  # Dynamo can bind a function only by finding it on a class.
    if change.replaces_loss:
        methods["loss_function"] = _loss_property(base)
    hidden = {name: getattr(base, name, None) for name in methods}
    metaclass: Any = type(base)
    cls: Any = _forwarding(metaclass)(base.__name__, (base,), {**methods, "__module__": base.__module__})
    cls._xpu_core_hidden = hidden
    cls._xpu_core_stock = base
    return cls  # type: ignore[no-any-return]


def _loss_property(base: Any) -> property:
    """Whatever `loss_function` the stock class would give now, or ours in the place of the usual one."""
    stock = base.loss_function
    getter = stock.fget

    def get(model: nn.Module) -> Any:
        loss = getter(model) if base.loss_function is stock else base.loss_function.__get__(model, base)
        return causal_lm_loss if is_replaceable(loss) else loss

    return property(get, stock.fset)


def stock_class(cls: Any) -> Any:
    """`cls` without the patch. FSDP2 and parametrizations put a class of their own on top, which is made again."""
    if "_xpu_core_stock" in cls.__dict__:
        return cls._xpu_core_stock
    return _rebuilt(cls) if hasattr(cls, "_xpu_core_stock") else cls


@functools.cache
def _rebuilt(cls: type) -> type:
    return type(cls.__name__, tuple(map(stock_class, cls.__bases__)), dict(vars(cls)))


def set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """Wrappers hold the `forward` that the module had, and get that of `cls` in its place."""
    old, new = type(module).forward, cls.forward
    module.__class__ = cls
    rewrap(module, lambda function: new if function is old else function)
