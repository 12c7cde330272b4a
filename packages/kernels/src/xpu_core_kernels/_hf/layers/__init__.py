"""A decoder layer with LoRA adapters runs as `lora_layer`, in place of its modules.

`structure.py` shows once that the layer's code is that formula. Each call then looks at the modules, with the help of
`memo.py`, and runs the layer's own code if any of them is not as the op needs it.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from xpu_core_kernels._hf import peft
from xpu_core_kernels._hf.classes import Change
from xpu_core_kernels._hf.layers.memo import forget_all, memo_of
from xpu_core_kernels._hf.layers.structure import PROJECTIONS, UNUSED, Structure, sdpa_function, structure_of
from xpu_core_kernels._hf.lazy_mask import attend_lazily
from xpu_core_kernels._hf.leaves import tracing
from xpu_core_kernels._hf.packing.masks import CACHES
from xpu_core_kernels._hf.proof import calls
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.wrappers import has_users_hooks, is_transformers_own, replaces
from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.checks import FLOATS
from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.modules import has_hooks
from xpu_core_kernels._lib.operator import is_plain
from xpu_core_kernels._lib.origins import home_of
from xpu_core_kernels._ops.linears.few_rows import MAX_ROWS
from xpu_core_kernels._ops.linears.lora_4bit.block import Block
from xpu_core_kernels._ops.linears.lora_4bit.products import Group, Linear
from xpu_core_kernels._ops.linears.lora_layer import Layer, lora_layer
from xpu_core_kernels._ops.norms.rms_norm import Norm, rms_norm

_READ = UNUSED | {"attention_mask", "position_embeddings", *CACHES}
_SDPA_OPTIONS = frozenset({"is_causal", "position_bias", "softcap"})
_listeners: weakref.WeakKeyDictionary[nn.Module, Callable[[str], None]] = weakref.WeakKeyDictionary()


def is_layer(module: nn.Module) -> bool:
    home = sys.modules.get("transformers.modeling_layers")
    return home is not None and isinstance(module, home.GradientCheckpointingLayer)


def is_adapted_layer(module: nn.Module) -> bool:
    return is_layer(module) and any(map(peft.is_adapted, module.modules()))


def report_to(layer: nn.Module, listener: Callable[[str], None]) -> None:
    """Call `listener` with a phrase on how the layer runs, once it has adapters and then in each call."""
    _listeners[layer] = listener


def _report(layer: nn.Module, obstacle: object = None) -> None:
    if listener := _listeners.get(layer):
        listener(f"runs module by module, because {obstacle}" if obstacle else "runs as one op")


def change_for(layer: nn.Module, op: str) -> Change:
    base: Any = type(layer)
    try:
        forward = _fused(base, structure_of(layer))
    except UnprovenError as error:
        _report(layer, error)
        raise
    return Change(op, forward, other_methods=(("_apply", _forgetting(base._apply)),))


@functools.cache
def _forgetting(original: Callable[..., Any]) -> Callable[..., Any]:
    """`_apply` is behind `to`, `cpu` and the like."""

    @replaces(original)
    def apply(*args: Any, **kwargs: Any) -> Any:
        forget_all()
        return original(*args, **kwargs)

    return apply


@functools.cache
def _fused(base: Any, structure: Structure) -> Callable[..., Any]:
    @replaces(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or tracing.is_on or len(args) != 1 or not _has_many_rows(args[0]):
            return base.forward(self, *args, **kwargs)
        try:
            operands = _operands(self, structure, args[0], kwargs)
        except UnprovenError as error:
            _report(self, error)
        else:
            _report(self)
            return lora_layer(*operands)
        return base.forward(self, *args, **kwargs)

    return forward


def _has_many_rows(x: object) -> bool:
    """The few rows of a decoding step have kernels of their own."""
    if not isinstance(x, Tensor) or x.is_nested or x.ndim != 3:
        return False
    return x.numel() > (0 if torch.is_grad_enabled() else MAX_ROWS * x.shape[2])


def _operands(layer: nn.Module, structure: Structure, x: Tensor, given: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of `lora_layer`. Raises `UnprovenError`, before anything is computed, if it cannot serve."""
    parts: Any = layer._modules
    attention, (cos, sin) = parts["self_attn"], given.get("position_embeddings") or (None, None)
    if vars(type(attention)).get("_xpu_core_stock") is not structure.attention or not structure.is_current():
        raise UnprovenError("its code, or that of its attention, has been exchanged")
    if any(map(_is_watched, (attention, *structure.functions))) or "_is_fsdp_managed_module" in vars(layer):
        raise UnprovenError("it is sharded, or its attention has a hook or a wrapper")
    if (
        cos is None
        or sin is None
        or not is_plain(x, cos, sin)
        or forward_ad._current_level >= 0
        or x.dtype not in FLOATS
    ):
        raise UnprovenError("something watches PyTorch's operators, or its inputs are no ordinary tensors of floats")
    dtype = torch.get_autocast_dtype(x.device.type) if autocast.is_on(x) else x.dtype
    if x.dtype not in (dtype, torch.float32):
        raise UnprovenError("its input and autocast have different 16-bit dtypes")
    function, (*mlp, activation) = _call_of(parts["mlp"])
    if function is not calls.feed_forward:
        raise UnprovenError("its MLP is not a gated one")
    modules = [attention._modules[name] for name in PROJECTIONS] + [each for each in mlp if each is not None]
    width, size = x.shape[2], attention.head_dim
    key = x.dtype, dtype, autocast.is_on(x), device_of(x), width, size, activation
    projections, output, block, weights = memo_of(layer).get(
        modules, key, lambda: _groups_of(modules, x, dtype, size, activation)
    )
    norms = [_norm_of(parts[name], x, width) for name in structure.norms]
    head_norms = [_norm_of(attention._modules[name], x, size) for name in structure.head_norms]
    is_table = cos.shape == sin.shape and cos.shape in ((1, x.shape[1], size), (*x.shape[:2], size))
    if not (is_table and cos.device == sin.device == x.device) or cos.requires_grad or sin.requires_grad:
        raise UnprovenError("its rotary tables are trained, or do not cover whole heads")
    frozen = weights + [each.weight for each in (*norms, *head_norms)]
    attend = _attention_of(attention, given, dtype == x.dtype)
    return x.contiguous(), cos, sin, Layer(projections, output, block, norms, size, head_norms, frozen), attend


def _groups_of(modules: list[Any], x: Tensor, dtype: torch.dtype, size: int, activation: str) -> tuple[Any, bool]:
    """The products of the linear layers, and their dense weights; and whether these serve later calls too."""
    linears = [peft.linear_of(each, x, dtype) for each in modules]
    if not _fit_together(linears, x.shape[2], size):
        raise UnprovenError("its weights do not have the usual shapes")
    projections = Group(linears[:3], x)
    output = Group(linears[3:4], x, projections.end)
    block = Block.of(linears[4:], activation, x, output.end)
    weights = [each.weight for each in linears if isinstance(each.weight, Tensor)]
    # Several adapters are joined by operators that autograd records, and so must be in each call.
    are_leaves = all(type(each) is nn.Parameter for part in (projections, output, block) for each in part.parameters)
    return (projections, output, block, weights), are_leaves


def _is_watched(module: nn.Module) -> bool:
    own = vars(module)
    return "forward" in own or "_compiled_call_impl" in own or (has_hooks(module) and has_users_hooks(module))


def _call_of(module: nn.Module) -> tuple[Any, list[Any]]:
    """The op that a patched module is one call of, and its arguments after the input."""
    forward = type(module).forward  # A program's wrapper of ours may have copied its attributes.
    is_ours = home_of(forward).startswith("xpu_core_kernels.") and not _is_watched(module)
    find = getattr(forward, "sole_call", None) if is_ours else None
    if not (call := find and find(module)):
        raise UnprovenError(f"its {type(module).__name__} is not one fused op, or has a hook or a wrapper")
    return call  # type: ignore[no-any-return]


def _norm_of(module: nn.Module, x: Tensor, width: int) -> Norm:
    function, arguments = _call_of(module)
    weight = arguments[0] if function is rms_norm else None
    if (
        weight is None
        or not is_plain(weight)
        or (weight.shape, weight.dtype, weight.device) != ((width,), x.dtype, x.device)
    ):
        raise UnprovenError("one of its norms is no RMS norm with a weight of its input's dtype")
    if weight.requires_grad:
        raise UnprovenError("one of its norms is trained")
    return Norm(weight, float(arguments[1]), float(arguments[2]), arguments[3])


def _fit_together(linears: list[Linear], width: int, size: int) -> bool:
    q, k, v, output, gate, *_, down = (each.weight.shape for each in linears)
    has_heads = q[1] == k[1] == width and k == v and output == q[::-1] and not (q[0] % k[0] or k[0] % size)
    return has_heads and gate[1] == down[0] == width and Block.fits(linears[4:])


def _attention_of(module: Any, given: dict[str, Any], keeps_dtype: bool) -> Callable[..., Tensor]:
    sdpa, mask = sdpa_function(), given.get("attention_mask")
    if module.config._attn_implementation != "sdpa" or not is_transformers_own(sdpa):
        raise UnprovenError("its attention is not sdpa")
    if module.training and module.attention_dropout:
        raise UnprovenError("its attention has dropout")
    cache = next((given[name] for name in CACHES if given.get(name) is not None), None)
    if cache is not None and not (keeps_dtype and type(cache) is sys.modules["transformers.cache_utils"].DynamicCache):
        raise UnprovenError("its cache is not the usual one, or has another dtype than its products")
    options = {name: value for name, value in given.items() if name not in _READ}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (k, v) if cache is None else cache.update(k, v, module.layer_idx)
        # Given any mask, Transformers would first copy the keys and values for each head that shares them.
        if _SDPA_OPTIONS.isdisjoint(options) and (y := attend_lazily(q, k, v, mask, module.scaling)) is not None:
            return y
        return sdpa(module, q, k, v, mask, dropout=0.0, scaling=module.scaling, **options)[0]  # type: ignore[no-any-return]

    return attend
