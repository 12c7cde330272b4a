"""What rules out a lazy mask for a decoder, or leaving tokens out of its batch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from xpu_core_kernels._hf.substitution import names_in
from xpu_core_kernels._hf.walk import parameters_of
from xpu_core_kernels._hf.wrappers import has_users_forward, has_users_hooks, stock_function, wrappers_of
from xpu_core_kernels._lib.modules import has_own_hooks
from xpu_core_kernels._lib.origins import home_of
from xpu_core_kernels._lib.sharding import has_dtensor

#: Code that names one of these may use a token's column or its neighbours, which packing changes.
_ACROSS_TOKENS = frozenset({"arange", "cumsum", "roll", "cache_position"})
#: The attributes of a module that may rule packing out.
_TELLING = {"forward", "_is_fsdp_managed_module", "neftune_noise_alpha", "rope_type"}
_TOKENWISE_WRAPPERS = ("transformers.", "accelerate.", "torch.nn.")


def to_packing(model: nn.Module, modules: Sequence[nn.Module], options: dict[str, Any]) -> str | None:
    """`modules` are those of the decoder in `model`, with itself first. `options` are its call's other arguments."""
    decoder = modules[0]
    if any(isinstance(value, Tensor) and value.ndim and name != "shift_labels" for name, value in options.items()):
        return "the call has more inputs for each token"
    if any(map(has_users_hooks, [model, *model.children()])):
        return "the model or its head has a hook"
    if has_users_forward(model) or "logsumexp" in names_in(stock_function(type(model).forward)):
        return "the model's forward method may read the logits of tokens that have no label"
    for name in ("output_hidden_states", "output_router_logits"):
        if options.get(name) or (options.get(name) is None and getattr(decoder.config, name, False)):
            return "the call returns a value for every token of every layer"
    for module in modules:
        if (own := vars(module)).keys().isdisjoint(_TELLING) and not has_own_hooks(module):
            continue
        if has_users_hooks(module) or ("forward" in own and not all(map(_is_tokenwise_wrapper, wrappers_of(module)))):
            return "a module has a hook or a wrapper, which would see other shapes"
        if own.get("_is_fsdp_managed_module"):
            return "it is sharded"
        if "neftune_noise_alpha" in own:
            return "NEFTune's noise depends on the batch's length"
        if "rope_type" in own and any(kind in str(own["rope_type"]) for kind in ("dynamic", "longrope")):
            return "its rotary frequencies depend on the batch's length"
    if has_dtensor(*(weights := parameters_of(modules))) or any("ds_id" in vars(each) for each in weights):
        return "it is sharded"
    for cls in dict.fromkeys(map(type, modules[1:])):
        if _may_mix_tokens(cls):
            return f"its {cls.__name__} may mix tokens outside attention"
    return None


def _is_tokenwise_wrapper(function: Any) -> bool:
    function = getattr(function, "func", function)
    return home_of(stock_function(getattr(function, "__func__", function))).startswith(_TOKENWISE_WRAPPERS)


def _may_mix_tokens(cls: Any) -> bool:
    code = getattr(stock_function(cls.forward), "__code__", None)
    return issubclass(cls, nn.Conv1d) or not _ACROSS_TOKENS.isdisjoint(getattr(code, "co_names", ()))


def drops_out(modules: Sequence[nn.Module]) -> bool:
    """Whether copies of a prompt would get different noise, so that each must be computed."""
    decoder = modules[0]
    rates = (value for name, value in vars(decoder.config).items() if "drop" in name or "jitter" in name)
    if decoder.training and any(isinstance(rate, float) and rate for rate in rates):
        return True
    return any(isinstance(each, nn.Dropout) and each.training and each.p for each in modules)
