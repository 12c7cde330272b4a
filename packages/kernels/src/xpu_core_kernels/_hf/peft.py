"""PEFT's LoRA layers. Each call reads the layer's state afresh, so adapters can be added, switched off and merged."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from xpu_core_kernels._hf.classes import stock_class
from xpu_core_kernels._hf.leaves import leaf, tracing
from xpu_core_kernels._hf.proof.guards import has_own_forward
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.quantized import is_4bit, is_plain_4bit, product_dtype, weight_of
from xpu_core_kernels._hf.quantized_experts import has_4bit_parameters
from xpu_core_kernels._hf.warn import warn_once
from xpu_core_kernels._hf.wrappers import replaces
from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.checks import FLOATS
from xpu_core_kernels._lib.modules import has_hooks, is_plain_linear, is_untouched
from xpu_core_kernels._lib.operator import is_plain
from xpu_core_kernels._lib.origins import home_of, is_pytorchs
from xpu_core_kernels._ops.linears.few_rows import MAX_ROWS
from xpu_core_kernels._ops.linears.lora import Adapter, add_in_own_dtypes, lora_linear, needs_own_dtype
from xpu_core_kernels._ops.linears.lora_4bit import feed_forward_4bit, is_mergeable, lora_linear_4bit
from xpu_core_kernels._ops.linears.lora_4bit.block import Block
from xpu_core_kernels._ops.linears.lora_4bit.products import Linear

_KNOWN_NAMES = frozenset(
    """_cast_input_dtype _check_forward_args _mixed_batch_forward VARIANT_KWARG_KEYS active_adapters base_layer
    disable_adapters dtype forward keys lora_A lora_B lora_dropout lora_variant merged pop scaling to unmerge weight
    clone is_autocast_enabled torch
    """.split()  # noqa: SIM905
)
"""The names that PEFT's LoRA `forward` uses. If a release uses another, it has a feature that ours lacks."""
_DENSE, _QUANTIZED = "peft.tuners.lora.layer", "peft.tuners.lora.bnb"
_LORA_CLASSES = (_DENSE, "Linear"), (_QUANTIZED, "Linear4bit")
_fused_forwards: set[Callable[..., Tensor]] = set()
_lora_linear = leaf(lora_linear)


def is_adapted(module: nn.Module) -> bool:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return tuners is not None and isinstance(module, tuners.BaseTunerLayer)


def inside_adapters(model: nn.Module) -> set[nn.Module]:
    """The submodules of PEFT's layers, such as DoRA's magnitudes, which `patch` leaves alone. Not a 4-bit base."""
    parts = {part for layer in model.modules() if is_adapted(layer) for part in layer.modules() if part is not layer}
    return {part for part in parts if not (is_4bit(part) or has_4bit_parameters(part))}


def lora_forward(layer: Any) -> Callable[..., Tensor]:
    if obstacle := obstacle_in(layer):
        raise UnprovenError(obstacle)
    return (_fused_4bit if is_4bit(layer.base_layer) else _fused)(type(layer).forward)


def obstacle_in(layer: Any) -> str | None:
    """Why the layer's adapters, active or not, are not all plain LoRA on a plain layer."""
    forward = stock_class(type(layer)).forward
    home, name = _LORA_CLASSES[is_4bit(getattr(layer, "base_layer", layer))]
    if home not in sys.modules or forward is not getattr(sys.modules[home], name).forward:
        return f"it is PEFT's {type(layer).__module__.removeprefix('peft.tuners.')}.{type(layer).__name__}"
    if home_of(forward) != home:
        return "something has exchanged the forward method of its class"
    if unknown := set(forward.__code__.co_names) - _KNOWN_NAMES:
        return f"this release of PEFT has {', '.join(sorted(unknown))} in its LoRA layer"
    return _obstacle(layer, list(layer.lora_A))


def obstacle_in_head(layer: Any) -> str | None:
    """As `obstacle_in`, for an adapter on the head.

    The fused loss appends the adapters to the head's weight as extra columns, so they must fit that weight's dtype.
    """
    if obstacle := obstacle_in(layer):
        return obstacle
    if is_4bit(layer.base_layer):
        return "its base is quantised"
    if any(needs_own_dtype(layer.base_layer.weight.dtype, layer.lora_A[name].weight) for name in _active(layer)):
        return "its base's dtype is too narrow for it"
    return None


def _obstacle(layer: Any, names: list[str]) -> str | None:
    parts = layer._modules  # This and the next functions run in each call, and a module's attributes are slow to get.
    base = parts["base_layer"]
    if not (is_plain_4bit(base) or ((is_plain_linear(base) or _is_plain_conv1d(base)) and base.weight.dtype in FLOATS)):
        return f"its base, a {type(base).__name__} of {base.weight.dtype}, is quantised, sharded or has a hook"
    for name in names:
        if name in layer.lora_variant:
            return f"its adapter {name!r} is a {type(layer.lora_variant[name]).__name__}"
        down, up, dropout = _modules_of(parts, name)
        is_usual = type(dropout) in (nn.Identity, nn.Dropout) and is_untouched(dropout)
        is_usual = is_usual and is_pytorchs(functional.dropout)
        if not (is_usual and is_plain_linear(down) and is_plain_linear(up) and up.bias is None):
            return f"its adapter {name!r} is sharded, or has a bias or a hook"
    return None


def _modules_of(parts: dict[str, Any], name: str) -> tuple[Any, Any, Any]:
    return parts["lora_A"]._modules[name], parts["lora_B"]._modules[name], parts["lora_dropout"]._modules[name]


def _is_plain_conv1d(layer: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is transposed."""
    is_conv1d = (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D")
    return is_conv1d and type(layer.weight) is nn.Parameter and is_untouched(layer)


def _active(layer: Any) -> list[str]:
    is_off = layer.disable_adapters or layer.merged
    return [] if is_off else [name for name in layer.active_adapters if name in layer._modules["lora_A"]._modules]


def operands_of(layer: Any) -> tuple[Tensor, Tensor | None, list[Adapter]]:
    """The dense weight, the bias and the adapters that a call would use now."""
    adapters, base = _adapters_of(layer), layer.base_layer
    return base.weight if type(base) is nn.Linear else base.weight.t(), base.bias, adapters


def _adapters_of(layer: Any) -> list[Adapter]:
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    adapters = []
    for name in _active(layer):
        down, up, dropout = _modules_of(layer._modules, name)
        chance = dropout.p if dropout.training and type(dropout) is nn.Dropout else 0.0
        adapters.append(Adapter(down.weight, up.weight, layer.scaling[name], chance))
    return adapters


def _is_fusable(layer: Any, has_arguments: bool = False) -> bool:
    """Whether this call can be fused. If not, a warning says why."""
    if obstacle := "it is given adapter names or offsets" if has_arguments else _obstacle(layer, _active(layer)):
        warn_once(_is_fusable, f"a LoRA layer runs PEFT's own code, because {obstacle}.")
    return not obstacle


@functools.cache
def _fused(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @replaces(original)
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if _is_fusable(self, bool(args or kwargs)) and not is_4bit(self.base_layer):
            weight, bias, adapters = operands_of(self)
            if adapters and not x.is_nested:
                return _lora_linear(x, weight, bias, adapters)  # type: ignore[no-any-return]
        return original(self, x, *args, **kwargs)

    _fused_forwards.add(forward)
    return forward


@functools.cache
def _fused_4bit(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @replaces(original)
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layer = _is_for_4bit_products(x) and _is_fusable(self, bool(args or kwargs)) and _layer_4bit(self, x)
        if not layer:
            return original(self, x, *args, **kwargs)
        if _needs_own_dtypes(layer):
            return add_in_own_dtypes(lora_linear_4bit(x, layer._replace(adapters=())).to(x.dtype), x, layer.adapters)
        return lora_linear_4bit(x, layer).to(_result_dtype(x, layer))

    _fused_forwards.add(forward)
    vars(forward)["as_gated_block"] = _gated_block
    return forward


def _is_for_4bit_products(x: Tensor) -> bool:
    """A compiler and the trace of a decoding step fuse PEFT's own code, whose base also serves a few rows faster."""
    if is_compiling() or tracing.is_on or x.dtype not in FLOATS or x.is_nested or x.is_meta:
        return False
    return torch.is_grad_enabled() or x.numel() > MAX_ROWS * x.shape[-1]


def _layer_4bit(layer: Any, x: Tensor) -> Linear | None:
    adapters, base = _adapters_of(layer), layer.base_layer  # in this order, as unmerging replaces the weight
    return _linear(base, adapters, x) if is_4bit(base) else None


def _linear(base: Any, adapters: list[Adapter], x: Tensor) -> Linear | None:
    """None unless the weights fit each other, and are on the device of `x`. `base` is a plain 4-bit or dense layer."""
    weight: Any
    if type(base) is nn.Linear:
        stored = weight = base.weight
        dtype = weight.dtype
    elif is_4bit(base) and (weight := weight_of(base)):
        stored, dtype = weight.packed, product_dtype(base, x)
    else:
        return None
    device, (height, depth) = x.device, weight.shape
    if stored.device != device or dtype not in FLOATS:
        return None
    for down, up, _, _ in adapters:
        rank, columns = down.shape
        if up.shape != (height, rank) or columns != depth or not down.device == up.device == device:
            return None
    return Linear(weight, base.bias, adapters, dtype)


def linear_of(module: Any, x: Tensor, dtype: torch.dtype) -> Linear:
    """A frozen linear layer, with any adapters that it has, for an op that does not call it.

    Raises:
        UnprovenError: It has to be called, or does not multiply in `dtype`.
    """
    if type(module).forward in _fused_forwards and "forward" not in vars(module) and not has_hooks(module):
        if _obstacle(module, _active(module)):
            raise UnprovenError("one of its adapters runs PEFT's own code")
        adapters, base = _adapters_of(module), module._modules["base_layer"]
    elif is_plain_linear(module) or is_plain_4bit(module):
        adapters, base = [], module
    else:
        raise UnprovenError("one of its linear layers has a hook or a wrapper, or is of another kind")
    layer = _linear(base, adapters, x)
    if not layer or layer.dtype != dtype or _needs_own_dtypes(layer):
        raise UnprovenError("its products have several dtypes or devices")
    weight, bias = layer.weight if isinstance(layer.weight, Tensor) else None, layer.bias
    if (weight is not None and weight.requires_grad) or (bias is not None and bias.requires_grad):
        raise UnprovenError("one of its weights or biases is trained")
    tensors = [weight, bias]
    for down, up, _, dropout in adapters:
        if dropout:
            raise UnprovenError("its adapters have dropout")
        tensors += down, up
    if not is_plain(*tensors):
        raise UnprovenError("one of its weights is no ordinary tensor")
    return layer


def _needs_own_dtypes(layer: Linear) -> bool:
    return any(needs_own_dtype(layer.dtype, adapter.down) for adapter in layer.adapters)


def _result_dtype(x: Tensor, layer: Linear) -> torch.dtype:
    """bitsandbytes returns the input's dtype. Under autocast, PEFT adds terms of autocast's dtype to that."""
    return torch.promote_types(x.dtype, layer.dtype) if layer.adapters and autocast.is_on(x) else x.dtype


def _gated_block(x: Tensor, modules: Sequence[Any], activation: str) -> Tensor | None:
    """A gated block of LoRA layers over 4-bit bases as one op, or None if each has to be called."""
    if not _is_for_4bit_products(x):
        return None
    layers = []
    for module in modules:
        is_ours = type(module).forward in _fused_forwards and "forward" not in vars(module)
        layer = is_ours and not has_hooks(module) and _is_fusable(module) and _layer_4bit(module, x)
        if not layer or layer.bias is not None or not is_mergeable(x, layer) or _needs_own_dtypes(layer):
            return None
        layers.append(layer)
    if not Block.fits(layers) or any(each.dtype != layers[0].dtype for each in layers):
        return None
    return feed_forward_4bit(x, layers, activation).to(_result_dtype(x, layers[0]))


def layer_in_use(head: Any) -> Any:
    """The layer that a call of `head` runs: `head`, or the copy that PEFT's `modules_to_save` trains."""
    if type(head).__name__ != "ModulesToSaveWrapper" or has_hooks(head) or has_own_forward(head):
        return head
    if not home_of(type(head).forward).startswith("peft."):
        return head
    names = head.active_adapters
    is_off = head.disable_adapters or not names or any(name not in head.modules_to_save for name in names)
    return head.original_module if is_off else head.modules_to_save[names[0]]
