"""A module is patched by giving it a new class, a subclass of its own (the stock class).

The object stays the same, so its parameters, hooks and tied weights are untouched.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from xpu_core_kernels._hf import memory
from xpu_core_kernels._hf.labels import raise_label_errors
from xpu_core_kernels._hf.loss import causal_lm_loss, is_replaceable
from xpu_core_kernels._hf.warn import warn_of_exchange
from xpu_core_kernels._hf.wrappers import replaces, rewrap, stock_function


class Change(NamedTuple):
    """What a patched class overrides."""

    recipe: str
    """How a pickled model records the change: "op,op", or "op,op:variant"."""
    function: Callable[..., Any] | None = None
    method: str = "forward"
    replaces_loss: bool = False
    other_methods: tuple[tuple[str, Callable[..., Any]], ...] = ()


class _Method:
    """A descriptor that returns our method until a program replaces the stock class's, and then the program's."""

    def __init__(self, base: type, name: str, ours: Any) -> None:
        self.base, self.name, self.ours, self.original = base, name, ours, getattr(base, name)
        self.attribute = f"_xpu_core_{name}"
        self.label = f"{base.__name__}.{name}"
        # If Dynamo compiled `__get__`, it would rebuild the result by looking the method up again, without end.
        torch._dynamo.eval_frame.skip_code(_Method.__get__.__code__)

    def __get__(self, module: Any, cls: Any = None) -> Any:
        if getattr(self.base, self.name) is self.original:
            return self.ours if module is None else getattr(module, self.attribute)
        if module is None:
            return getattr(self.base, self.name)
        warn_of_exchange(self, self.label)
        return getattr(super(self.owner, module), self.name)

    def __set_name__(self, owner: type, name: str) -> None:
        self.owner: Any = owner


@functools.cache
def _forwarding(metaclass: Any) -> Any:
    """A metaclass that redirects `type(module).name = value` to the stock class.

    The program means to change the class that it knows, and its change must survive `unpatch`.
    """

    def is_forwarded(cls: type, name: str) -> bool:
        # Our `state_dict` calls the stock class's. Putting a wrapper of ours on the stock class would recurse.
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
    base: Any, change: Change, restore: Callable[..., nn.Module], on_assignment: Callable[[nn.Module, str, Any], None]
) -> type[nn.Module]:
    """The subclass of `base` that applies `change`.

    It keeps the name of `base`, which Transformers writes into checkpoints and matches against when it shards. Pickle
    calls `restore` to make an instance. `adopt` is called after each assignment to an instance's attribute.
    """

    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        base.__setattr__(self, name, value)
        on_assignment(self, name, value)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        raise_label_errors(self)
        # The subclass cannot be imported by name, so pickle and deepcopy make it again.
        return restore, (base, change.recipe), self.__getstate__()

    def state_dict(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        raise_label_errors(self)
        return base.state_dict(self, *args, **kwargs)

    methods: dict[str, Any] = {"state_dict": state_dict, "__reduce_ex__": reduce, "__setattr__": set_attribute}
    if hasattr(base, memory.SETTER):
        methods[memory.SETTER] = _checkpointing_setter(base)
    for name, function in ((change.method, change.function), *change.other_methods):
        if function is not None:
            method = methods[name] = _Method(base, name, function)
            methods[method.attribute] = function  # Dynamo can bind a function only by finding it on a class.
    if change.replaces_loss:
        methods["loss_function"] = _loss_property(base)
    hidden = {name: getattr(base, name, None) for name in methods}
    metaclass: Any = type(base)
    cls: Any = _forwarding(metaclass)(base.__name__, (base,), {**methods, "__module__": base.__module__})
    cls._xpu_core_hidden = hidden
    cls._xpu_core_stock = base
    return cls  # type: ignore[no-any-return]


def _checkpointing_setter(base: Any) -> Callable[..., Any]:
    """A `Trainer` sets the layers' checkpoint function anew when training starts, which must not undo `memory=`."""

    @replaces(getattr(base, memory.SETTER))
    def setter(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = getattr(base, memory.SETTER)(model, *args, **kwargs)
        memory.follow_setter(model)
        return result

    return setter


def _loss_property(base: Any) -> property:
    """A `loss_function` property that returns our loss where the stock class would return its default one."""
    stock = base.loss_function
    getter = stock.fget

    def get(model: nn.Module) -> Any:
        loss = getter(model) if base.loss_function is stock else base.loss_function.__get__(model, base)
        return causal_lm_loss if is_replaceable(loss) else loss

    return property(get, stock.fset)


def stock_class(cls: Any) -> Any:
    """The class that `cls` would be without the patch.

    FSDP2 and parametrizations subclass a module's class too. Such a subclass is rebuilt on top of the stock class.
    """
    if "_xpu_core_stock" in cls.__dict__:
        return cls._xpu_core_stock
    return _rebuilt(cls) if hasattr(cls, "_xpu_core_stock") else cls


@functools.cache
def _rebuilt(cls: type) -> type:
    return type(cls.__name__, tuple(map(stock_class, cls.__bases__)), dict(vars(cls)))


def set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """Change a module's class, and point any wrappers around its old `forward` at the new class's."""
    old, new = type(module).forward, cls.forward
    module.__class__ = cls
    rewrap(module, lambda function: new if function is old else function)
