"""A `forward` that is too much to prove keeps its code, and sees our ops under the names of functions that it calls."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.nn import functional

from xpu_core_kernels._hf.loss import CheckedLoss
from xpu_core_kernels._hf.proof import calls
from xpu_core_kernels._hf.proof.programs import Proof, prove
from xpu_core_kernels._hf.proof.purity import UnprovenError

Forward = Callable[..., Any]
_NOTHING_TO_MASK = ("input_ids", "inputs_embeds", "use_cache", "return_dict", "num_items_in_batch", "shift_labels")
_ROPE_NAME = re.compile(r"apply\w*(rotary|rope)\w*")


def names_in(forward: Any) -> tuple[str, ...]:
    return getattr(getattr(inspect.unwrap(forward), "__code__", None), "co_names", ())


def with_global(function: Any, name: str, value: object) -> Forward | None:
    """A copy of `function` that sees `value` under the global `name`, or None if it never looks that up.

    Transformers changes its attention code from release to release. Reusing it follows every release, and
    leaves other models of the same class alone.
    """
    if not isinstance(function, FunctionType):
        return None
    scope, closure = function.__globals__, function.__closure__
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        if name not in function.__code__.co_names:
            return None
        # Without `__name__`, torch.compile reads these globals and not the module's.
        scope = {key: entry for key, entry in scope.items() if key != "__name__"} | {name: value}
    else:
        replacement = with_global(inner, name, value)
        if replacement is None or not any(cell.cell_contents is inner for cell in closure or ()):
            return None
        closure = tuple(CellType(replacement) if cell.cell_contents is inner else cell for cell in closure or ())
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    copy.__dict__.update(function.__dict__, **({} if inner is None else {"__wrapped__": replacement}))
    return copy


_with_global = functools.cache(with_global)


def substituted(forward: Forward, ops: frozenset[str]) -> Proof | None:
    """`forward` with ours for each global that it names and that is proven to be one of `ops`."""
    result, used = forward, dict[str, None]()
    for name, proof in _substitutes(forward, ops):
        if copy := _with_global(result, name, proof.function):
            result = copy
            used |= dict.fromkeys(proof.ops)
    return Proof(result, tuple(used)) if used else None


def _substitutes(forward: Forward, ops: frozenset[str]) -> Iterator[tuple[str, Proof]]:
    names = names_in(forward)
    scope = getattr(inspect.unwrap(forward), "__globals__", {})
    for name in names:
        value = scope.get(name)
        if value is nn.CrossEntropyLoss and "cross_entropy" in ops:
            yield name, Proof(CheckedLoss, ("cross_entropy",))
        elif value is functional and "layer_norm" in ops and "layer_norm" in names:
            yield name, Proof(_FUNCTIONAL, ("layer_norm",))  # type: ignore[arg-type]
        elif function := _plain_function(value):
            try:
                yield name, prove(function, None, ops)
            except UnprovenError:
                continue


def names_a_rope(forward: Forward) -> bool:
    return any(map(_ROPE_NAME.fullmatch, names_in(forward)))


def _plain_function(value: object) -> FunctionType | None:
    """The package `kernels` wraps a function that it could exchange in a module."""
    if isinstance(value, nn.Module) and type(value).__qualname__.startswith("_create_func_module."):
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value if isinstance(value, FunctionType) and not value.__module__.startswith("torch.") else None


class _Functional(SimpleNamespace):
    __hash__ = object.__hash__  # type: ignore[assignment]


def _layer_norm(input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return calls.layer_norm(input, normalized_shape, weight, bias, eps)


_FUNCTIONAL = _Functional(**vars(functional) | {"layer_norm": _layer_norm})


@functools.cache
def without_needless_mask(original: Forward) -> Forward | None:
    """Transformers leaves the causal mask to SDPA where the positions' values allow it, which it cannot see in a graph.

    Attention with a mask is far slower. Where no mask, positions or cache are given, no value needs to be seen.
    """
    unmasked = with_global(original, "create_causal_mask", lambda *args, **kwargs: None)
    if unmasked is None:
        return None

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = (
            is_compiling()
            and self.training
            and self.config._attn_implementation == "sdpa"
            and getattr(self.config, "is_causal", True)
            and len(args) < 2
            and all(value is None or name in _NOTHING_TO_MASK for name, value in kwargs.items())
        )
        return (unmasked if is_plain else original)(self, *args, **kwargs)

    return forward
