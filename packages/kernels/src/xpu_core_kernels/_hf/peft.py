"""PEFT's LoRA layers. Each call reads the layer's state afresh, so adapters can be added, switched off and merged."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from xpu_core_kernels._hf.classes import stock_class
from xpu_core_kernels._hf.leaves import leaf
from xpu_core_kernels._hf.proof.guards import has_own_forward
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.quantized import is_4bit
from xpu_core_kernels._hf.warn import warn_once
from xpu_core_kernels._hf.wrappers import replaces
from xpu_core_kernels._lib.checks import FLOATS
from xpu_core_kernels._lib.modules import has_hooks, is_plain_linear, is_untouched
from xpu_core_kernels._lib.origins import home_of, is_pytorchs
from xpu_core_kernels._ops.linears.lora import Adapter, lora_linear, needs_own_dtype

_KNOWN_NAMES = frozenset(
    """_cast_input_dtype _check_forward_args _mixed_batch_forward VARIANT_KWARG_KEYS active_adapters base_layer
    disable_adapters dtype forward keys lora_A lora_B lora_dropout lora_variant merged pop scaling to unmerge weight
    """.split()  # noqa: SIM905
)
"""The names that PEFT's LoRA `forward` uses. If a release uses another, it has a feature that ours lacks."""
_lora_linear = leaf(lora_linear)


def is_adapted(module: nn.Module) -> bool:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return tuners is not None and isinstance(module, tuners.BaseTunerLayer)


def inside_adapters(model: nn.Module) -> set[nn.Module]:
    """The submodules of PEFT's layers, such as DoRA's magnitudes, which `patch` leaves alone. Not a 4-bit base."""
    parts = {part for layer in model.modules() if is_adapted(layer) for part in layer.modules() if part is not layer}
    return {part for part in parts if not is_4bit(part)}


def lora_forward(layer: nn.Module) -> Callable[..., Tensor]:
    if obstacle := obstacle_in(layer):
        raise UnprovenError(obstacle)
    return _fused(type(layer).forward)


def obstacle_in(layer: Any) -> str | None:
    """Why the layer's adapters, active or not, are not all plain LoRA on a plain layer."""
    forward, lora = stock_class(type(layer)).forward, sys.modules.get("peft.tuners.lora.layer")
    if lora is None or forward is not lora.Linear.forward:
        return f"it is PEFT's {type(layer).__module__.removeprefix('peft.tuners.')}.{type(layer).__name__}"
    if home_of(forward) != lora.__name__:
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
    if any(needs_own_dtype(layer.base_layer.weight, layer.lora_A[name].weight) for name in _active(layer)):
        return "its base's dtype is too narrow for it"
    return None


def _obstacle(layer: Any, names: list[str]) -> str | None:
    base = layer.base_layer
    if not (is_plain_linear(base) or _is_plain_conv1d(base)) or base.weight.dtype not in FLOATS:
        return f"its base, a {type(base).__name__} of {base.weight.dtype}, is quantised, sharded or has a hook"
    for name in names:
        if name in layer.lora_variant:
            return f"its adapter {name!r} is a {type(layer.lora_variant[name]).__name__}"
        up, dropout = layer.lora_B[name], layer.lora_dropout[name]
        is_usual = type(dropout) in (nn.Identity, nn.Dropout) and is_untouched(dropout)
        is_usual = is_usual and is_pytorchs(functional.dropout)
        if not (is_usual and is_plain_linear(layer.lora_A[name]) and is_plain_linear(up) and up.bias is None):
            return f"its adapter {name!r} is sharded, or has a bias or a hook"
    return None


def _is_plain_conv1d(layer: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is transposed."""
    is_conv1d = (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D")
    return is_conv1d and type(layer.weight) is nn.Parameter and is_untouched(layer)


def _active(layer: Any) -> list[str]:
    is_off = layer.disable_adapters or layer.merged
    return [] if is_off else [name for name in layer.active_adapters if name in layer.lora_A]


def operands_of(layer: Any) -> tuple[Tensor, Tensor | None, list[Adapter]]:
    """The weight, the bias and the adapters that a call would use now."""
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    adapters = []
    for name in _active(layer):
        dropout = layer.lora_dropout[name]
        chance = dropout.p if dropout.training and type(dropout) is nn.Dropout else 0.0
        adapters.append(Adapter(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name], chance))
    base = layer.base_layer
    return base.weight if type(base) is nn.Linear else base.weight.t(), base.bias, adapters


@functools.cache
def _fused(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @replaces(original)
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if obstacle := "it is given adapter names or offsets" if args or kwargs else _obstacle(self, _active(self)):
            warn_once(original, f"a LoRA layer runs PEFT's own code, because {obstacle}.")
        else:
            weight, bias, adapters = operands_of(self)
            if adapters and not x.is_nested:
                return _lora_linear(x, weight, bias, adapters)
        return original(self, x, *args, **kwargs)

    return forward


def layer_in_use(head: Any) -> Any:
    """The layer that a call of `head` runs: `head`, or the copy that PEFT's `modules_to_save` trains."""
    if type(head).__name__ != "ModulesToSaveWrapper" or has_hooks(head) or has_own_forward(head):
        return head
    if not home_of(type(head).forward).startswith("peft."):
        return head
    names = head.active_adapters
    is_off = head.disable_adapters or not names or any(name not in head.modules_to_save for name in names)
    return head.original_module if is_off else head.modules_to_save[names[0]]
