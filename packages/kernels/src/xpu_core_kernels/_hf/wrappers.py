"""Handles the wrappers that Accelerate, TRL and user programs put around a module's `forward`.

A wrapper captures the function that it wraps, so changing the module's class does not reach it. This file copies such
wrappers with the captured function swapped.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from xpu_core_kernels._lib.modules import has_global_hooks, has_own_hooks
from xpu_core_kernels._lib.origins import home_of

Swap = Callable[[FunctionType], Any]
"""Gives a function's replacement, or the function itself."""
_ORIGINAL = "_xpu_core_original"
_KNOWN_LIBRARIES = ("transformers", "peft", "trl", "accelerate", "torch")


def replaces(original: Any) -> Callable[[Any], Callable[..., Any]]:
    """A decorator that marks a function as our replacement for `original`.

    The function takes the name and signature of `original`, because `Trainer` and `generate` inspect them.
    """

    def mark(ours: Any) -> Any:
        functools.update_wrapper(ours, original)
        # Accelerate takes its wrappers off by following `__wrapped__` to the end, which must not pass ours.
        del ours.__wrapped__
        vars(ours).update({_ORIGINAL: original, "__signature__": inspect.signature(original)})
        # Dynamo keeps a few graphs for each code object, and all wrappers of one kind would share them.
        ours.__code__ = ours.__code__.replace()
        return ours

    return mark


def stock_function(function: Any) -> Any:
    """The function that `function` replaces, or `function` itself if it is not one of our replacements.

    The marker attribute alone does not tell, because `functools.wraps` copies it to other people's wrappers.
    """
    while home_of(function).startswith("xpu_core_kernels.") and hasattr(function, _ORIGINAL):
        function = getattr(function, _ORIGINAL)
    return function


def is_transformers_own(function: Any) -> bool:
    """Whether Transformers wrote it, and each function that it wraps."""
    innermost = inspect.unwrap(function, stop=lambda each: not home_of(each).startswith("transformers."))
    return home_of(innermost).startswith("transformers.")


def has_users_hooks(module: nn.Module) -> bool:
    """Transformers has hooks of its own, which collect outputs on request or make the embeddings need gradients."""
    if has_global_hooks():
        return True
    if not has_own_hooks(module):
        return False
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return not all(home_of(hook).startswith("transformers.") for table in tables for hook in table.values())


def wrappers_of(module: nn.Module) -> Iterator[Any]:
    """The functions that wrap this instance's `forward`, from the outermost to the innermost."""
    layer = vars(module).get("forward")
    while layer is not None:
        yield (function := getattr(layer, "__func__", layer))
        layer = getattr(function, "__wrapped__", None)


def is_compiled(module: nn.Module) -> bool:
    """Whether `module.compile()` was called, or its `forward` replaced by a compiled one."""
    if module._compiled_call_impl is not None:
        return True
    return "forward" in vars(module) and any(
        hasattr(each, "_torchdynamo_orig_callable") for each in wrappers_of(module)
    )


def has_users_forward(module: nn.Module) -> bool:
    """Whether its `forward`, or a wrapper around that, comes from outside the libraries whose code we know."""
    for layer in (inspect.unwrap(stock_function(type(module).forward)), *wrappers_of(module)):
        function = stock_function(getattr(layer, "func", layer))
        if (home_of(function) or type(function).__module__).partition(".")[0] not in _KNOWN_LIBRARIES:
            return True
    return False


def rewrap(module: nn.Module, swap: Swap) -> None:
    """Apply `swap` inside the wrappers of this instance's `forward`, and to the copies that Accelerate keeps."""
    exchange = _Exchange(swap, module)
    for name in ("forward", "_old_forward", "_original_forward"):
        if name in vars(module):
            vars(module)[name] = exchange(vars(module)[name])


def reaches_class_forward(module: nn.Module) -> bool:
    """Whether the instance's `forward` is a wrapper around that of its class, so that `rewrap` can exchange it."""
    own = vars(module)["_old_forward" if "_hf_hook" in vars(module) else "forward"]
    return _Exchange(lambda each: len if each is type(module).forward else each, module)(own) is not own


def exchanged(function: Any, swap: Swap) -> Any:
    """A copy of the decorated `function` with `swap` applied inside it, or `function` if nothing was swapped."""
    return _Exchange(swap, None)(function)


def copy_of(function: Any, scope: dict[str, Any], closure: Any = None) -> Any:
    """Copy a function with other globals. It gets its own code object, by which Dynamo caches graphs."""
    code, closure = function.__code__.replace(), closure or function.__closure__
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    return copy


class _Exchange:
    """Applies a swap through a chain of wrappers.

    Each wrapper on the way is copied, never changed, because copies of the model may share it.
    """

    def __init__(self, swap: Swap, module: nn.Module | None) -> None:
        self._swap, self._module = swap, module
        self._done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if not callable(value) or isinstance(value, nn.Module | type):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # A wrapper may hold itself.
            self._done[id(value)] = value, self._new(value)
        return self._done[id(value)][1]

    def _new(self, value: Any) -> Any:
        if isinstance(value, MethodType):
            function = self(value.__func__) if value.__self__ is self._module else value.__func__
            return value if function is value.__func__ else MethodType(function, self._module)
        if isinstance(value, FunctionType):
            swapped = self._swap(value)
            if swapped is not value:
                return self(swapped) if swapped is stock_function(value) else swapped
            copy = self._of_function(value) if stock_function(value) is value else None
        elif isinstance(value, functools.partial):
            copy = self._of_partial(value)
        else:
            copy = self._of_object(value)
        if copy is None:
            return value
        vars(copy).update(self._named(vars(value)) or vars(value))
        return copy

    def _of_partial(self, partial: Any) -> Any:
        parts: Any = self._each([partial.func, *partial.args])
        keywords = self._named(partial.keywords)
        if not (parts or keywords):
            return None
        function, *args = parts or (partial.func, *partial.args)
        return functools.partial(function, *args, **(keywords or partial.keywords))

    def _of_object(self, value: Any) -> Any:
        """Copy a callable object of a plain Python class, if it holds a swapped function as an attribute."""
        cls: Any = type(value)
        held = {name: each for name, each in getattr(value, "__dict__", {}).items() if name != "__wrapped__"}
        is_python = isinstance(cls.__call__, FunctionType) and cls.__new__ is object.__new__
        return object.__new__(cls) if is_python and self._named(held) else None

    def _of_function(self, function: Any) -> Any:
        cells = function.__closure__ or ()
        held = [_contents(cell) for cell in cells]
        contents, defaults = self._each(held), self._each(function.__defaults__ or ())
        keywords = self._named(function.__kwdefaults__ or {})
        if not (contents or defaults or keywords):
            return None
        triples = zip(cells, held, contents or held, strict=True)
        copy = copy_of(
            function, function.__globals__, tuple(c if new is old else CellType(new) for c, old, new in triples)
        )
        copy.__defaults__ = tuple(defaults) if defaults else function.__defaults__
        copy.__kwdefaults__ = keywords or function.__kwdefaults__
        return copy

    def _each(self, values: Any) -> list[Any] | None:
        """The values with the swap applied, or None if none of them changed."""
        new = [self(each) for each in values]
        return None if all(a is b for a, b in zip(new, values, strict=True)) else new

    def _named(self, values: dict[str, Any]) -> dict[str, Any] | None:
        new = self._each(list(values.values()))
        return None if new is None else dict(zip(values, new, strict=True))


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # an empty cell
        return None
