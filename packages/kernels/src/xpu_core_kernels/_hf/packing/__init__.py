"""Padded and packed batches, in memory linear in their length and with no work on tokens that nothing needs.

A decoder's own `forward` runs, with its functions that build masks replaced by ones that give a `LazyMask`. That alone
changes no result. Where a caller has said, with `only_labelled`, that it reads the hidden states of labelled tokens and
no others, the decoder also gets a shorter batch: one row with the tokens that `layout.pack` keeps.
"""

import contextlib
import functools
import inspect
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from xpu_core_kernels._hf.labels import is_capturing
from xpu_core_kernels._hf.lazy_mask import LazyMask
from xpu_core_kernels._hf.packing import layout, obstacles
from xpu_core_kernels._hf.substitution import Forward, names_in, with_globals
from xpu_core_kernels._hf.wrappers import has_users_hooks, is_transformers_own, replaces
from xpu_core_kernels._ops.attention.packed.visibility import Visibility

_FULL, _SLIDING = "create_causal_mask", "create_sliding_window_causal_mask"
_CACHES = ("past_key_values", "cache")
_IGNORED = -100
#: Up to this length, a real mask takes too little memory to matter.
_LONGEST_MASKED = 256
#: Packing has a cost of its own, so it must keep no more than this share of the tokens.
_MOST_KEPT = 0.95


class _Request(NamedTuple):
    model: nn.Module
    input_ids: Tensor
    labels: Tensor


class _Current(threading.local):
    request: _Request | None = None
    #: While a decoder runs on a packed batch, its layout and the masks that it has asked for.
    packed: tuple[layout.Layout, list[LazyMask]] | None = None


_current = _Current()
_listeners: weakref.WeakKeyDictionary[nn.Module, Callable[[str], None]] = weakref.WeakKeyDictionary()
_proofs: weakref.WeakKeyDictionary[nn.Module, dict[object, bool]] = weakref.WeakKeyDictionary()


def report_to(decoder: nn.Module, listener: Callable[[str], None]) -> None:
    """Call `listener` with a phrase on each later batch of which the decoder could have left tokens out."""
    _listeners[decoder] = listener


@contextlib.contextmanager
def only_labelled(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """Around a call of a language model, of whose results only the loss of each labelled token is read."""
    input_ids, labels = args[0] if args else kwargs.get("input_ids"), kwargs.get("shift_labels")
    labels = kwargs.get("labels") if labels is None else labels
    is_usual = isinstance(input_ids, Tensor) and isinstance(labels, Tensor) and labels.shape == input_ids.shape
    outer, _current.request = _current.request, _Request(model, input_ids, labels) if is_usual else None  # type: ignore[arg-type]
    try:
        yield
    finally:
        _current.request = outer


def decoder_forward(original: Forward, otherwise: Forward) -> Forward | None:
    """A decoder's `forward` with lazy masks, or None if it builds others than causal ones.

    `otherwise` runs under `torch.compile`, and for every call that has nothing to gain.
    """
    names = {name for name in names_in(original) if name.startswith("create_") and name.endswith("_mask")}
    scope = getattr(inspect.unwrap(original), "__globals__", {})
    if not names or not names <= {_FULL, _SLIDING} or not all(is_transformers_own(scope.get(name)) for name in names):
        return None
    return _decoder_forward(original, otherwise, tuple((name, scope[name]) for name in sorted(names)))


@functools.cache
def _decoder_forward(original: Forward, otherwise: Forward, makers: tuple[tuple[str, Any], ...]) -> Forward | None:
    lazy = with_globals(original, {name: functools.partial(_mask, stock, name == _SLIDING) for name, stock in makers})
    parameters = list(inspect.signature(original).parameters)[1:]
    if lazy is None:
        return None

    @replaces(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return otherwise(self, *args, **kwargs)
        given = dict(zip(parameters, args, strict=False)) | kwargs
        tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        request = _current.request if _current.request and _current.request.input_ids is tokens else None
        is_worthwhile = (
            isinstance(tokens, Tensor) and tokens.ndim > 1 and (request or tokens.shape[1] > _LONGEST_MASKED)
        )
        if not is_worthwhile or not _can_be_lazy(self, given) or not lazy.is_current():  # type: ignore[attr-defined]
            return otherwise(self, *args, **kwargs)
        if any(map(obstacles.is_compiled, modules := list(self.modules()))):
            return otherwise(self, *args, **kwargs)
        if request and (output := _packed(functools.partial(lazy, self), modules, given, request)) is not None:
            return output
        return lazy(self, *args, **kwargs)

    return forward


def _can_be_lazy(decoder: Any, given: dict[str, Any]) -> bool:
    config = decoder.config
    if any(given.get(name) is not None for name in _CACHES) or not getattr(config, "is_causal", True):
        return False
    if given.get("output_attentions") or config.output_attentions or given.get("is_causal") is False:
        return False
    tensors = [value for value in given.values() if isinstance(value, Tensor)]
    if not all(type(each) is Tensor and not each.is_meta and not is_capturing(each) for each in tensors):
        return False
    is_transformed = torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    return config._attn_implementation in ("sdpa", "eager") and not is_transformed


def _mask(stock: Forward, is_sliding: bool, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of one of Transformers' functions that build a mask."""
    config, embeddings = kwargs.get("config"), kwargs.get("inputs_embeds")
    padding, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    cache = next((kwargs[name] for name in _CACHES if kwargs.get(name) is not None), None)
    known = ("config", "inputs_embeds", "attention_mask", "position_ids", "cache_position", *_CACHES)
    build = functools.partial(stock, *args, **kwargs)
    if args or config is None or embeddings is None or any(kwargs[name] is not None for name in kwargs.keys() - known):
        return build()
    shape, window = embeddings.shape[:2], getattr(config, "sliding_window", None) if is_sliding else None
    is_flat = all(
        each is None or (isinstance(each, Tensor) and each.shape[1:] == shape[1:]) for each in (padding, positions)
    )
    if not is_flat or (is_sliding and not window):
        return build()
    is_boolean = config._attn_implementation == "sdpa"
    dtype = torch.bool if is_boolean else embeddings.dtype
    if _current.packed:
        tokens, masks = _current.packed
    elif shape[1] > _LONGEST_MASKED:
        is_packed = padding is None and cache is None and positions is not None
        rows = layout.documents(*shape, positions.cpu() if is_packed else None)  # type: ignore[union-attr]
        tokens, masks = layout.in_rows(rows, None if padding is None else padding.cpu().bool().expand(shape)), []
        if is_boolean and len(tokens.within(window).sequences) == shape[0]:
            return build()  # which is no mask at all: PyTorch's causal kernel serves
    else:
        return build()
    visibility = Visibility(*tokens.within(window)[:2], embeddings.device)
    masks.append(LazyMask(embeddings, dtype, visibility, functools.partial(_dense, visibility, shape[0], dtype)))
    return masks[-1]


def _dense(visibility: Visibility, batch: int, dtype: torch.dtype) -> Tensor:
    """The mask that Transformers would have built: true where a key is seen, or a term to add to the scores."""
    tokens = torch.arange(len(visibility.ends), device=visibility.ends.device).view(batch, 1, -1, 1)
    seen = (tokens.mT <= tokens) & (tokens < visibility.ends.view(batch, 1, 1, -1))
    return (
        seen if dtype == torch.bool else torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)
    )


def _packed(forward: Forward, modules: list[Any], given: dict[str, Any], request: _Request) -> Any:
    """The decoder's output from a packed batch, or None if the whole batch must run."""
    decoder, options = modules[0], dict(given)
    ids, padding, positions = (options.pop(name, None) for name in ("input_ids", "attention_mask", "position_ids"))
    if ids is None or ids.ndim != 2 or getattr(request.model, "base_model", None) is not decoder:
        return None
    if any(
        each is not None and (not isinstance(each, Tensor) or each.shape[1:] != ids.shape[1:])
        for each in (padding, positions)
    ):
        return None
    columns = torch.arange(ids.shape[1], device="cpu")
    host_positions = (columns if positions is None else positions.cpu()).expand(ids.shape)
    is_real = (torch.ones_like(columns) if padding is None else padding.cpu()).bool().expand(ids.shape)
    is_needed = request.labels.cpu() != _IGNORED
    is_needed[:, :-1] |= is_needed[:, 1:].clone()  # Most models shift the labels by one, and a few do not.
    # Transformers keeps documents apart only where it makes no cache.
    uses_cache = (
        getattr(decoder.config, "use_cache", False) if options.get("use_cache") is None else options["use_cache"]
    )
    uses_cache = uses_cache and not (decoder.training and getattr(decoder, "gradient_checkpointing", False))
    rows = layout.documents(*ids.shape, host_positions if padding is None and not uses_cache else None)
    window = getattr(decoder.config, "sliding_window", None) or math.inf
    flat = (each.flatten() for each in (ids.cpu(), host_positions, is_real, is_needed))
    packed = layout.pack(rows, *flat, 0 if obstacles.drops_out(modules) else window)
    if packed is None or len(packed.sources) > _MOST_KEPT * ids.numel():
        return None
    obstacle = "a label follows padding" if (is_needed & ~is_real).any() else None
    if any(isinstance(value, Tensor) and value.ndim and name != "shift_labels" for name, value in options.items()):
        obstacle = "the call has more inputs for each token"
    if has_users_hooks(request.model) or any(map(has_users_hooks, request.model.children())):
        obstacle = "the model or its head has a hook"
    obstacle = obstacle or obstacles.to_packing(modules, options)
    if not obstacle and not _is_tokenwise(forward, modules, ids):
        obstacle = "a trial showed that its tokens depend on more than attention and their positions"
    if listener := _listeners.get(decoder):
        listener(f"ran whole, because {obstacle}" if obstacle else f"ran {len(packed.sources)} of {ids.numel()} tokens")
    if obstacle:
        return None
    output, _ = _run(forward, packed, ids, host_positions, options)
    return output


def _run(
    forward: Forward, packed: layout.Packed, ids: Tensor, positions: Tensor, options: dict[str, Any]
) -> tuple[Any, list[LazyMask]]:
    """The output, with hidden states in the shape of the whole batch, and the masks that were used."""
    masks: list[LazyMask] = []
    inputs = {"input_ids": ids.flatten()[packed.sources.to(ids.device)][None]}
    inputs["position_ids"] = positions.flatten()[packed.sources][None].to(ids.device)
    outer, _current.packed = _current.packed, (packed.layout, masks)
    try:
        output = forward(**options | inputs | {"use_cache": False, "return_dict": True})
    finally:
        _current.packed = outer
    hidden = output.last_hidden_state[0]
    output.last_hidden_state = hidden.index_select(0, packed.places.to(hidden.device)).unflatten(0, ids.shape)
    return output, masks


def _is_tokenwise(forward: Forward, modules: list[Any], like: Tensor) -> bool:
    """Try once, on a few tokens, that every layer uses our mask and that packing keeps the hidden states."""
    decoder = modules[0]
    proofs, key = _proofs.setdefault(decoder, {}), (decoder.config._attn_implementation, *map(type, modules))
    if key not in proofs:
        training = [module for module in modules if module.training]
        try:
            for module in training:
                vars(module)["training"] = False
            with torch.no_grad():
                proofs[key] = _passes_trial(forward, decoder, like)
        finally:
            for module in training:
                vars(module)["training"] = True
    return proofs[key]


def _passes_trial(forward: Forward, decoder: Any, like: Tensor) -> bool:
    """Two rows with one start, a third with padding on the left, and a fourth that is the third's neighbour."""
    columns = torch.arange(16, device="cpu").expand(4, 16)
    ids = (columns * 7 + 5 + torch.tensor([0, 0, 3, 11], device="cpu")[:, None]) % decoder.config.vocab_size
    ids[1, 10:] = ids[2, 10:]
    is_real = columns >= torch.tensor([0, 0, 5, 0], device="cpu")[:, None]
    flat, rows = [each.flatten() for each in (ids, columns, is_real, is_real)], layout.documents(4, 16, None)
    ids, is_real = ids.to(like), is_real.to(like.device)
    whole = forward(input_ids=ids, attention_mask=is_real.long(), use_cache=False, return_dict=True).last_hidden_state
    is_real = is_real.to(whole.device)
    for longest_shared in (getattr(decoder.config, "sliding_window", None) or math.inf, 0):
        output, masks = _run(forward, layout.pack(rows, *flat, longest_shared), ids, columns, {})  # type: ignore[arg-type]
        if (
            any(mask.was_built for mask in masks)
            or sum(mask.served for mask in masks) < decoder.config.num_hidden_layers
        ):
            return False
        expected, found = whole[is_real].float(), output.last_hidden_state[is_real].float()
        errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
        # The median, since a router may send a token elsewhere over a difference in rounding.
        if not errors[-27:].median() < (
            1e-3 if whole.dtype == torch.float32 and not torch.is_autocast_enabled(whole.device.type) else 0.06
        ):
            return False
    return True
