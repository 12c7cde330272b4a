"""Whether the code of a decoder layer and its attention computes the formula of `lora_layer`.

That code runs once on the CPU, over stand-ins that have only the attributes of the formula. Reading any other fails.
"""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from xpu_core_kernels._hf.classes import stock_class
from xpu_core_kernels._hf.packing.masks import CACHES
from xpu_core_kernels._hf.proof.bindings import bind, bind_all_globals, checker
from xpu_core_kernels._hf.proof.purity import UnprovenError, require_pure
from xpu_core_kernels._hf.substitution import plain_function
from xpu_core_kernels._lib.origins import home_of
from xpu_core_kernels._lib.public import FORMULAS

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
UNUSED = frozenset({"position_ids", "use_cache", "cache_position"})
"""The arguments of a layer that the formula ignores."""
_ARGUMENTS = UNUSED | {"self", "hidden_states", "attention_mask", "position_embeddings", "kwargs", *CACHES}
_TWO_NORMS = ("input_layernorm", "post_attention_layernorm")
_FOUR_NORMS = ("input_layernorm", "pre_feedforward_layernorm", "post_attention_layernorm", "post_feedforward_layernorm")
_HEAD_NORMS = ("q_norm", "k_norm")
_DIFFERS = "it computes another formula than the layers of Llama, Qwen3 and Gemma 3"


class Structure(NamedTuple):
    attention: type
    """Its stock class."""
    norms: tuple[str, ...]
    """The names of the layer's norms: before the attention and before the MLP, and perhaps after each."""
    head_norms: tuple[str, ...]
    functions: tuple[nn.Module, ...]
    """The functions that the attention calls and that the package `kernels` has made modules."""
    is_current: Callable[[], bool]


_proven: dict[object, Structure] = {}


def structure_of(layer: nn.Module) -> Structure:
    attention = layer._modules.get("self_attn")
    if attention is None or "mlp" not in layer._modules:
        raise UnprovenError(_DIFFERS)
    norms = _FOUR_NORMS if _FOUR_NORMS[1] in layer._modules else _TWO_NORMS
    head_norms = _HEAD_NORMS if _HEAD_NORMS[0] in attention._modules else ()
    key = type(layer), stock_class(type(attention)), norms, head_norms
    if key not in _proven or not _proven[key].is_current():
        _proven[key] = _prove(*key)
    return _proven[key]


def sdpa_function() -> Any:
    return sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS["sdpa"]


def _prove(layer: Any, attention: Any, norms: tuple[str, ...], head_norms: tuple[str, ...]) -> Structure:
    forwards = [inspect.unwrap(cls.forward, stop=_is_foreign) for cls in (layer, attention)]
    bindings, functions = [bind(layer, "forward"), bind(attention, "forward")], []
    for forward in forwards:
        if not home_of(forward).startswith("transformers.models."):
            raise UnprovenError("its code is not Transformers' own")
        if inspect.signature(forward).parameters.keys() - _ARGUMENTS or {"get", "pop"} & {*forward.__code__.co_names}:
            raise UnprovenError("it reads an argument that the op lacks")
        for binding in bind_all_globals(forward):
            bindings.append(binding)
            functions += [binding.value] if isinstance(binding.value, nn.Module) else []
            if (helper := plain_function(binding.value)) and binding.name != "eager_attention_forward":
                require_pure(helper, bindings)
    try:
        is_alike = all(_Trial(norms, head_norms, is_usual).passes(*forwards) for is_usual in (True, False))
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise UnprovenError(_DIFFERS) from error
    if not is_alike:
        raise UnprovenError(_DIFFERS)
    return Structure(attention, norms, head_norms, tuple(functions), checker(bindings))


def _is_foreign(function: Any) -> bool:
    return home_of(function).partition(".")[0] not in ("transformers", "kernels")


class _StandIn:
    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> NoReturn:
        raise UnprovenError(f"it uses {name}, which the op lacks")  # An AttributeError could be caught.


class _Trial:
    """Four heads of six elements, and five tokens. The usual case trains, and has neither a mask nor a cache."""

    def __init__(self, norms: tuple[str, ...], head_norms: tuple[str, ...], is_usual: bool) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._x, self._tables = self._random(2, 5, 8), (self._random(1, 5, 6), self._random(1, 5, 6))
        self._mask = None if is_usual else self._random(2, 1, 5, 5)
        self._cache = None if is_usual else _StandIn(update=lambda k, v, index, *_, **__: (k + index, v * index))
        self._norms = {name: self._function(8, 8) for name in norms}
        self._head_norms = {name: self._function(6, 6) for name in head_norms}
        self._projections = [self._function(*shape) for shape in ((8, 24), (8, 12), (8, 12), (24, 8))]
        self._mlp, self._is_training = self._function(8, 8), is_usual
        self._attention = _StandIn(
            **dict(zip(PROJECTIONS, self._projections, strict=True)) | self._head_norms,
            head_dim=6,
            num_key_value_groups=2,
            scaling=0.7,
            layer_idx=3,
            is_causal=True,
            training=is_usual,
            attention_dropout=0.0,
            sliding_window=2,
            config=_StandIn(_attn_implementation="sdpa", sliding_window=2),
        )

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float64, device="cpu")

    def _function(self, inputs: int, outputs: int) -> Callable[[Tensor], Tensor]:
        """It commutes with no other, and with no scaling or clamping."""
        weight = self._random(inputs, outputs)
        return lambda x: (x @ weight).asinh()

    def passes(self, layer_forward: Any, attention_forward: Any) -> bool:
        attention = functools.partial(attention_forward, self._attention)
        layer = _StandIn(self_attn=attention, mlp=self._mlp, training=self._is_training, **self._norms)
        names = inspect.signature(layer_forward).parameters
        given = {name: self._cache for name in CACHES if name in names} | {name: _StandIn() for name in UNUSED}
        y = layer_forward(layer, self._x, attention_mask=self._mask, position_embeddings=self._tables, **given)
        return isinstance(y, Tensor) and torch.allclose(y, self._formula(), rtol=0, atol=1e-9)

    def _formula(self) -> Tensor:
        first, second, after_attention, after_mlp = _padded(self._norms, 4)
        (q_norm, k_norm), (*projections, output) = _padded(self._head_norms, 2), self._projections
        q, k, v = (each(first(self._x)).unflatten(-1, (-1, 6)).transpose(1, 2) for each in projections)
        q, k = FORMULAS["rope"](q_norm(q), k_norm(k), *self._tables)
        k, v = self._cache.update(k, v, 3) if self._cache else (k, v)
        attended = sdpa_function()(self._attention, q, k, v, self._mask, dropout=0.0, scaling=0.7)[0]
        h = self._x + after_attention(output(attended.flatten(2)))
        return h + after_mlp(self._mlp(second(h)))  # type: ignore[no-any-return]


def _padded(functions: dict[str, Any], count: int) -> list[Any]:
    return list(itertools.islice(itertools.chain(functions.values(), itertools.repeat(nn.Identity())), count))
