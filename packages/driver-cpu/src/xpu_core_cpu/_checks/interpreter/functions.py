"""`@triton.jit` functions as Python that means what it does to the compiler.

The interpreter leaves `and`, `or`, `not`, `min`, `max` and `range` to Python, and only runs functions that were defined
with `TRITON_INTERPRET` set.
"""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import triton.language as tl
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from xpu_core_cpu._checks.interpreter.arithmetic import library_function, scalar

_python: dict[int, Callable[..., Any]] = {}


def take_over_language() -> None:
    interpreter._patch_lang(take_over_language)  # it patches those of `tl` and `core` that the function can see
    JITFunction.__call__ = lambda function, *args, **kwargs: as_python(function)(*args, **kwargs)
    tl.range = core.range = _range
    tl.tensor.__index__ = lambda tensor: int(tensor.handle.data.item())  # NumPy 2.4 refuses Triton 3.3's way
    for module in (libdevice for name, libdevice in list(sys.modules.items()) if _is_libdevice(name)):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        vars(module).update({name: library_function(name) for name in own})


def as_python(function: Any) -> Callable[..., Any]:
    if id(function) not in _python:
        tree = interpreter.ASTTransformer().visit(_Logic().visit(ast.parse(function.src)))
        visible = function.fn.__globals__ | inspect.getclosurevars(function.fn).nonlocals
        named = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        scope = vars(interpreter) | _BUILT_INS | {name: _current(visible[name]) for name in named & visible.keys()}
        exec(compile(ast.fix_missing_locations(tree), function.fn.__code__.co_filename, "exec"), scope)
        _python[id(function)] = scope[tree.body[0].name]
    return _python[id(function)]


def _is_libdevice(module: str) -> bool:
    return module.startswith("triton.") and module.endswith(".libdevice")


def _current(value: Any) -> Any:
    """What has taken the place of a name that was imported from Triton before the patches."""
    module = getattr(value, "__module__", None)
    if isinstance(value, ModuleType) or not isinstance(module, str) or not module.startswith("triton.language"):
        return value
    return getattr(sys.modules[module], getattr(value, "__name__", ""), value)


class _Logic(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        lazy = [f"lambda: ({ast.unparse(self.visit(value))})" for value in node.values]
        return ast.parse(f"_connect({isinstance(node.op, ast.And)}, {', '.join(lazy)})", mode="eval").body

    def visit_If(self, node: ast.If | ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        node.test = ast.Call(ast.Name("_truth", ast.Load()), [node.test], [])
        return node

    visit_IfExp = visit_If

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return ast.Call(ast.Name("_negate", ast.Load()), [node.operand], []) if isinstance(node.op, ast.Not) else node


def _connect(is_and: bool, *operands: Callable[[], Any]) -> Any:
    tensors, value = [], None
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    if len(tensors) < 2:
        return tensors[0] if tensors else value
    return functools.reduce(tl.tensor.logical_and if is_and else tl.tensor.logical_or, tensors)


def _extreme(of_tensors: str, of_constants: Callable[..., Any]) -> Callable[..., Any]:
    def choose(*values: Any, **options: Any) -> Any:
        if not any(isinstance(value, tl.tensor) for value in values):
            return of_constants(*values, **options)
        return functools.reduce(functools.partial(getattr(tl, of_tensors), **options), values)

    return choose


def _range(*bounds: Any, step: Any = None, **hints: Any) -> Iterator[Any]:
    bounds = (*bounds, *([] if step is None else [step]))
    is_wide = any(isinstance(bound, tl.tensor) and bound.dtype.int_bitwidth == 64 for bound in bounds)
    for number in range(*bounds):
        yield scalar("i64" if is_wide or abs(number) >= 2**31 else "i32", number)


_BUILT_INS = {
    "_connect": _connect,
    "_truth": lambda value: value.handle.data.item() if isinstance(value, tl.tensor) else value,  # a block has none
    "_negate": lambda value: value == 0 if isinstance(value, tl.tensor) else not value,
    "min": _extreme("minimum", builtins.min),
    "max": _extreme("maximum", builtins.max),
    "range": _range,
}
