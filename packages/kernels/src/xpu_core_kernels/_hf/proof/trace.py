"""Runs a function on symbols, which have no values, shapes or dtypes. What comes out holds for every input.

`torch.fx.symbolic_trace` would change `nn.Module` for all threads meanwhile, and forget which attributes it read.
"""

import dis
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from xpu_core_kernels._hf.proof.bindings import Binding, bind
from xpu_core_kernels._hf.proof.guards import (
    ANY_MODULE,
    MISSING,
    VECTOR,
    Guard,
    fingerprint,
    has_own_forward,
    is_constant,
)
from xpu_core_kernels._hf.proof.purity import UnprovenError, require_pure
from xpu_core_kernels._lib.modules import has_hooks


def call_module(module: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def leading(x: Tensor) -> tuple[int, ...]:
    """Stands for `*x.shape[:-1]` among the sizes of `reshape`."""
    return tuple(x.shape[:-1])


def reshape(x: Tensor, lead: tuple[int, ...], *sizes: int) -> Tensor:
    return x.reshape(*lead, *sizes)


def is_inlined(module: nn.Module) -> bool:
    """An activation is traced as a part of its parent. Any other child is called, whatever it is by then."""
    try:
        require_pure(type(module).forward, [])
    except UnprovenError:
        return False
    is_stateless = not (module._parameters or module._buffers or module._modules)
    is_special = isinstance(module, nn.modules.dropout._DropoutNd) or has_hooks(module) or has_own_forward(module)
    return is_stateless and not is_special


class Tracer(fx.proxy.GraphAppendingTracer):
    """`training` and `dtype` are what to assume where code branches on its module's mode, or on a weight's dtype."""

    def __init__(self, training: bool = True, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(fx.Graph())
        self.guards: dict[tuple[str, ...], Guard] = {}
        self.bindings: list[Binding] = []
        self.training, self.dtype = training, dtype

    def run(self, function: Callable[..., Any], module: nn.Module | None, given: Mapping[str, bool]) -> fx.Graph:
        """The graph takes the module, if any, and then all arguments. Those that are not `given` are None."""
        require_pure(function, self.bindings)
        owner = [] if module is None else [_Proxy(self, module, (), self.graph.placeholder("module"))]
        symbols = {name: self.proxy(self.graph.placeholder(f"_{name}")) for name in given}
        try:
            with _SymbolsOnly():
                result = function(*owner, **{name: symbols[name] if given[name] else None for name in given})
            self.graph.output(self.create_arg(result))
        except UnprovenError:
            raise
        except Exception as error:
            raise UnprovenError(f"it cannot be traced ({type(error).__name__}: {error})") from error
        return self.graph

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Symbol(node, self)

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **named: Any) -> fx.Proxy:
        name = target if isinstance(target, str) else target.__name__
        if (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace") or "out" in kwargs:
            raise UnprovenError("it changes a tensor in place")
        args, kwargs = self.create_arg(args), self.create_arg(kwargs)
        if name in ("view", "reshape") and kind == "call_method" and len(args) > 2 and _is_leading(args[1]):
            kind, target = "call_function", reshape
        node = self.graph.create_node(kind, target, args, kwargs)
        if target is not reshape and any(map(_is_leading, node.all_input_nodes)):
            raise UnprovenError("it depends on the number of dimensions")
        return self.proxy(node)

    def to_bool(self, obj: fx.Proxy) -> bool:
        if obj.node.target in (operator.eq, operator.ne) and isinstance(other := obj.node.args[1], torch.dtype):
            dtype: Any = obj.node.args[0]
            if dtype.target is getattr and dtype.args[1] == "dtype" and "path" in dtype.args[0].meta:
                path = (*dtype.args[0].meta["path"], "dtype")
                self.guards[path] = Guard(path, self.dtype)
                return (self.dtype == other) == (obj.node.target is operator.eq)
        raise UnprovenError("it branches on its input")

    def iter(self, obj: fx.Proxy) -> Iterator[Any]:
        """Support `f(*x.shape[:-1])` and `*leading, last = x.shape`, which work for any number of dimensions.

        Python calls `__iter__` for these and for a loop alike. As in `torch.fx`, the instruction that the traced
        function is executing tells them apart. Any other instruction leaves the function unproven.
        """
        frame = sys._getframe(2)
        step = next(each for each in dis.get_instructions(frame.f_code) if each.offset >= frame.f_lasti)
        shape, last = obj.node, []
        if shape.target is operator.getitem and shape.args[1] == slice(None, -1) and step.opname == "LIST_EXTEND":
            shape = shape.all_input_nodes[0]
        elif step.opname == "UNPACK_EX" and step.arg == 1 << 8:
            last = [self.proxy(self.graph.call_function(operator.getitem, (shape, -1)))]
        else:
            raise UnprovenError("it loops over its input")
        if shape.target is not getattr or shape.args[1] != "shape":
            raise UnprovenError("it loops over its input")
        return iter([self.proxy(self.graph.call_function(leading, shape.args[:1])), *last])


def _is_leading(value: object) -> bool:
    return isinstance(value, fx.Node) and value.target is leading


class _Symbol(fx.Proxy):
    def _in_place(self, other: object) -> NoReturn:
        raise UnprovenError("it changes a tensor in place")

    def __len__(self) -> NoReturn:
        raise TypeError("it asks for a length")  # Unpacking asks first, and forgives only this type of error.

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _in_place


class _SymbolsOnly(TorchFunctionMode):
    """Rejects operations on real tensors, so that tracing computes nothing and draws no random number."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_property = func.__name__ == "__get__"
        if not is_property and not any(isinstance(each, fx.Proxy) for each in tree_leaves((args, kwargs))):
            raise UnprovenError(f"it makes a tensor of its own, with {func.__name__}")
        return func(*args, **kwargs or {})


class _Proxy:
    """A proxy for a module or its config, which records a guard for each attribute that is read."""

    def __init__(self, tracer: Tracer, target: Any, path: tuple[str, ...], node: fx.Node) -> None:
        self.__state = tracer, target, path, node

    def __getattr__(self, name: str) -> Any:
        tracer, target, path, owner = self.__state
        if name == "dtype":
            raise UnprovenError("it uses a module's dtype")
        value: Any = tracer.training if name == "training" else getattr(target, name, MISSING)
        path, expected = (*path, name), fingerprint(value)
        is_module = isinstance(value, nn.Module)
        if hasattr(value, "to_dict") and not is_module:
            return _Proxy(tracer, value, path, tracer.graph.call_function(getattr, (owner, name)))
        tracer.guards[path] = Guard(path, ANY_MODULE if is_module and not is_inlined(value) else expected)
        if value is MISSING:
            raise AttributeError(name)
        if is_module or isinstance(value, Tensor):
            node = tracer.graph.call_function(getattr, (owner, name))
            node.meta.update(path=path, is_vector=expected is VECTOR)
            return _Proxy(tracer, value, path, node) if is_module else tracer.proxy(node)
        if isinstance(value, MethodType) and value.__self__ is target:
            require_pure(value.__func__, tracer.bindings)
            return MethodType(value.__func__, self)
        if callable(value):
            require_pure(value, tracer.bindings)
        elif not is_constant(value):
            del tracer.guards[path]
            raise UnprovenError(f"it uses {'.'.join(path)}, a {type(value).__name__}")
        return value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tracer, target, _, node = self.__state
        if is_inlined(target):
            tracer.bindings.append(bind(type(target), "forward"))
            require_pure(type(target).forward, tracer.bindings)
            return type(target).forward(self, *args, **kwargs)
        return tracer.create_proxy("call_function", call_module, (tracer.proxy(node), *args), kwargs)
