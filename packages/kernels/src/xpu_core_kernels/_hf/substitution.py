"""Patches a `forward` that is too complex to trace, such as an attention layer's.

The function keeps its code. We run a copy whose globals name our ops in place of helper functions that it calls.
"""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.nn import functional

from xpu_core_kernels._hf.lazy_mask import with_lazy_mask
from xpu_core_kernels._hf.leaves import leaf
from xpu_core_kernels._hf.loss import CheckedLoss
from xpu_core_kernels._hf.proof import calls
from xpu_core_kernels._hf.proof.bindings import Binding, bind, bind_all_globals, bind_global, checker, instructions
from xpu_core_kernels._hf.proof.consumption import consumes_arguments, overwriting_if_private
from xpu_core_kernels._hf.proof.guards import has_own_forward
from xpu_core_kernels._hf.proof.programs import Proof, prove
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.proof.rewrite import OVERWRITE
from xpu_core_kernels._hf.warn import warn_of_exchange, warn_of_float64, warn_once
from xpu_core_kernels._hf.wrappers import copy_of, exchanged, is_transformers_own, replaces
from xpu_core_kernels._lib.modules import has_hooks
from xpu_core_kernels._lib.origins import home_of, is_pytorchs

Forward = Callable[..., Any]
_NOTHING_TO_MASK = ("input_ids", "inputs_embeds", "use_cache", "return_dict", "num_items_in_batch", "shift_labels")
_ROPE_NAME = re.compile(r"apply\w*(rotary|rope)\w*")
_copies: dict[object, Any] = {}
_layer_norm = leaf(calls.layer_norm)


def names_in(forward: Any) -> tuple[str, ...]:
    """The global and attribute names that a function's code uses, behind any decorators."""
    return getattr(getattr(inspect.unwrap(forward), "__code__", None), "co_names", ())


def with_globals(function: Any, ours: Mapping[str, object], assumed: Iterable[Binding] = ()) -> Forward | None:
    """A copy of `function` with the globals in `ours` overridden, or None if it does not use all of them.

    Transformers changes its attention code from release to release. Reusing that code follows every release, and a copy
    leaves other models of the same class unaffected. The copy holds a snapshot of the other globals. If a program later
    reassigns one of them, or one of the `assumed` bindings, the original function runs instead.
    """
    if not isinstance(function, FunctionType):
        return None
    inner = inspect.unwrap(function, stop=lambda each: not _is_decorator(each, ours))
    if not isinstance(inner, FunctionType) or not set(ours) <= set(inner.__code__.co_names):
        return None
    if any(
        each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") or each.argval == "globals"
        for each in instructions(inner.__code__)
    ):
        return None
    # Without `__name__`, torch.compile reads these globals and not the module's.
    scope = {name: value for name, value in inner.__globals__.items() if name != "__name__"} | dict(ours)
    replacement = copy_of(inner, scope)
    copy = exchanged(function, lambda each: replacement if each is inner else each)
    if copy is function:
        return None
    are_bound, label = checker([*bind_all_globals(inner), *assumed]), inner.__qualname__

    @replaces(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if are_bound():
            return copy(*args, **kwargs)
        warn_of_exchange(function, label)
        return function(*args, **kwargs)

    vars(checked)["is_current"] = are_bound
    return checked


def _is_decorator(function: Any, names: Iterable[str]) -> bool:
    return not set(names) <= set(getattr(getattr(function, "__code__", None), "co_names", ()))


def shared_copy(function: Forward, ours: Mapping[str, object], assumed: Iterable[Binding]) -> Forward | None:
    """A cached `with_globals`, so that layers of one type share a copy, a class and a compiled graph."""
    key = function, *ours.items()
    if key not in _copies or not _copies[key].is_current():
        if (copy := with_globals(function, ours, assumed)) is None:
            return None
        _copies[key] = copy
    return _copies[key]  # type: ignore[no-any-return]


def substituted(forward: Forward, ops: frozenset[str]) -> Proof | None:
    """A copy of `forward` that calls our ops in place of each helper that is proven to compute one of `ops`."""
    assumed: list[Binding] = []
    proofs = dict(_substitutes(forward, ops, assumed))
    copy = proofs and shared_copy(forward, {name: proof.function for name, proof in proofs.items()}, assumed)
    return Proof(copy, tuple({op: None for proof in proofs.values() for op in proof.ops})) if copy else None


def _substitutes(forward: Forward, ops: frozenset[str], assumed: list[Binding]) -> Iterator[tuple[str, Proof]]:
    names = names_in(forward)
    scope = getattr(inspect.unwrap(forward), "__globals__", {})
    for name in names:
        value = scope.get(name)
        if value is nn.CrossEntropyLoss and "cross_entropy" in ops and is_pytorchs(value.forward):
            assumed.append(bind(value, "forward"))
            yield name, Proof(CheckedLoss, ("cross_entropy",))
        elif value is functional and "layer_norm" in ops and "layer_norm" in names:
            if is_pytorchs(functional.layer_norm):
                assumed.append(bind(functional, "layer_norm"))
                yield name, Proof(_FUNCTIONAL, ("layer_norm",))  # type: ignore[arg-type]
        elif name == "eager_attention_forward":
            if "attention" in ops and is_transformers_own(value):
                yield name, Proof(with_lazy_mask(value), ("attention",))
        elif function := plain_function(value):
            try:
                proof = prove(function, None, ops)
            except UnprovenError:
                continue
            yield name, proof._replace(function=_helper(forward, name, value, proof, ops))


def _helper(forward: Forward, name: str, value: Any, proof: Proof, ops: frozenset[str]) -> Forward:
    """What `forward` gets in place of its global `name`, which has this value and this proof."""
    function, versions = plain_function(value), [proof.function]
    caller = inspect.unwrap(forward, stop=lambda each: not _is_decorator(each, [name]))
    is_sole_caller = caller is inspect.unwrap(forward)  # A wrapper that names it too would get the same replacement.
    if function and proof.ops == ("rope",) and is_sole_caller and consumes_arguments(caller.__code__, name):
        with contextlib.suppress(UnprovenError):
            versions.append(prove(function, None, ops | {OVERWRITE}).function)
    if value is not function:
        versions = [_unless_hooked(value, each) for each in versions]
    return overwriting_if_private(*versions) if len(versions) > 1 else versions[0]


def names_a_rope(forward: Forward) -> bool:
    return any(map(_ROPE_NAME.fullmatch, names_in(forward)))


def plain_function(value: object) -> FunctionType | None:
    """The Python function behind a global. Hugging Face's `kernels` package wraps some in a module."""
    if isinstance(value, nn.Module) and type(value).__qualname__.startswith("_create_func_module."):
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value if isinstance(value, FunctionType) and not is_pytorchs(value) else None


@functools.cache
def _unless_hooked(module: nn.Module, ours: Forward) -> Forward:
    def call(*args: Any, **kwargs: Any) -> Any:
        if has_hooks(module) or has_own_forward(module):
            warn_once(ours, "a function that the package kernels has made a module runs unfused, as it has a hook.")
            return module(*args, **kwargs)
        return ours(*args, **kwargs)

    return call


class _Functional:
    """`torch.nn.functional`, with our layer norm."""

    def layer_norm(
        self, input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Any:
        if input.dtype is torch.float64:
            warn_of_float64(_Functional, "layer_norm")
            return functional.layer_norm(input, normalized_shape, weight, bias, eps)
        return _layer_norm(input, normalized_shape, weight, bias, eps)

    def __getattr__(self, name: str) -> Any:
        return getattr(functional, name)


_FUNCTIONAL = _Functional()


def without_needless_mask(original: Forward) -> Forward | None:
    """A `forward` that skips building the causal mask under `torch.compile`, or None if that is not safe.

    In eager mode, Transformers looks at the position ids and lets SDPA apply causality itself, which is far faster than
    a mask. In a graph it cannot look, so it always builds the mask. If the call has no mask, positions or cache, there
    is nothing to look at and the mask is not needed.
    """
    if (assumed := mask_bindings(original, ["create_causal_mask"])) is None:
        return None
    unmasked = shared_copy(original, {"create_causal_mask": _no_mask}, assumed)
    return unmasked and _unmasking(original, unmasked)


def mask_bindings(forward: Forward, names: Iterable[str]) -> list[Binding] | None:
    """The globals on which these mask functions of `forward` rely, or None if any is not Transformers' own."""
    if not is_transformers_own(forward):
        return None
    creators: list[Any] = [bind_global(inspect.unwrap(forward), name).value for name in names]
    if not all(map(is_transformers_own, creators)):
        return None
    assumed = [each for create in creators for each in bind_all_globals(inspect.unwrap(create))]
    is_stock = all(is_transformers_own(each.value) for each in assumed if isinstance(each.value, FunctionType))
    return assumed if is_stock else None


def _no_mask(*args: Any, **kwargs: Any) -> None:
    return None


@functools.cache
def _unmasking(original: Forward, unmasked: Forward) -> Forward:
    masks = sys.modules["transformers.masking_utils"].ALL_MASK_ATTENTION_FUNCTIONS

    @replaces(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = (
            is_compiling()
            and self.training
            and self.config._attn_implementation == "sdpa"
            and getattr(self.config, "is_causal", True)
            and len(args) < 2
            and all(value is None or name in _NOTHING_TO_MASK for name, value in kwargs.items())
        )
        if is_plain and not home_of(masks["sdpa"]).startswith("transformers."):
            warn_once(original, "the causal mask is made, because SDPA's mask function has been exchanged.")
            is_plain = False
        return (unmasked if is_plain else original)(self, *args, **kwargs)

    return forward
