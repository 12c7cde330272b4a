"""Decides which modules of a model get which op."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn

from xpu_core_kernels._hf.classes import patched_class, recipe_of
from xpu_core_kernels._hf.forwards import causal_lm_loss
from xpu_core_kernels._lib.errors import InputTypeError, UnsupportedError
from xpu_core_kernels._lib.modules import is_plain_linear
from xpu_core_kernels._lib.public import public

_DECODERS = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2")
_MODEL_TYPES = (*(name.lower() for name in _DECODERS), "albert")
_RECIPES = {
    **{f"{name}RMSNorm": "rms_norm:gemma" if name.startswith("Gemma") else "rms_norm" for name in _DECODERS},
    **{f"{name}MLP": "glu" for name in _DECODERS},
    **{f"{name}Attention": "rope" for name in _DECODERS},
    **{f"{name}ForCausalLM": "linear_cross_entropy" for name in _DECODERS},
    **{f"{name}Model": "decoder" for name in _DECODERS},
    "Gemma2ForCausalLM": "linear_cross_entropy:capped",
    "AlbertForMaskedLM": "cross_entropy",
    "AlbertForPreTraining": "cross_entropy",
    "LayerNorm": "layer_norm",
}
_GATES = {
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
    "GELUTanh": "geglu",
    "PytorchGELUTanh": "geglu",
    "NewGELUActivation": "geglu",
}


@public
@dataclass(frozen=True)
class PatchReport:
    """What `patch` did, by the names that `model.named_modules()` gives. The model's own name is ""."""

    replaced: dict[str, str]
    """The op that each patched module now uses."""
    skipped: dict[str, str]
    """Why a module of a kind that is usually patched was left alone."""

    def __str__(self) -> str:
        lines = [f"{op}: {count} replaced" for op, count in Counter(self.replaced.values()).items()]
        return "\n".join(lines + [f"skipped {name or 'the model'}: {why}" for name, why in self.skipped.items()])


@public
def patch(model: nn.Module, *, fuse_head: bool = True) -> PatchReport:
    """Make a Llama, Mistral, Qwen2, Qwen3, Gemma, Gemma 2 or ALBERT model from Transformers use the fused ops.

    Only this model changes, in place. Its parameters and their names stay, so checkpoints load both ways.

    Args:
        model: The model, or a module that wraps it.
        fuse_head: Use `linear_cross_entropy` when a causal model in training mode is given labels. Its output then has
            no logits. With False, the head stays and `cross_entropy` follows it.
    """
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"patch: model is a {type(model).__name__}; pass a model that Transformers has built.")
    modules = dict(model.named_modules())
    types = {getattr(getattr(module, "config", None), "model_type", None) for module in modules.values()} - {None}
    if types.isdisjoint(_MODEL_TYPES):
        raise UnsupportedError(
            f"patch: {type(model).__name__} (model type {', '.join(sorted(map(str, types))) or 'unknown'}) is not one "
            f"of {', '.join(_MODEL_TYPES)}; use the modules of xpu_core_kernels in it directly."
        )
    report = PatchReport({}, {})
    for name, module in modules.items():
        recipe = recipe_of(module) or _recipe_for(module)
        if recipe is None:
            continue
        obstacle = None if recipe_of(module) else _apply(module, recipe, fuse_head)
        if recipe == "decoder":  # It uses no op, and is right with its own forward too.
            continue
        if obstacle is None:
            # Only a causal model whose head is not fused is patched without a change of class.
            report.replaced[name] = (recipe_of(module) or "cross_entropy").partition(":")[0]
        else:
            report.skipped[name] = obstacle
    return report


def _recipe_for(module: nn.Module) -> str | None:
    for cls in type(module).__mro__:
        if cls is nn.LayerNorm or (cls.__module__.startswith("transformers.models.") and cls.__name__ in _RECIPES):
            return _RECIPES[cls.__name__]
    return None


def _apply(module: nn.Module, recipe: str, fuse_head: bool) -> str | None:
    """Patch `module`, or say why not."""
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    known = owner is nn.LayerNorm or owner.__module__.startswith("transformers.models.")
    if not known or "forward" in vars(module):
        return "something else has replaced its forward method"
    if recipe == "glu":
        activation = type(module.act_fn).__name__
        if activation not in _GATES:
            return f"its activation, {activation}, is neither SiLU nor the tanh form of GELU"
        recipe = _GATES[activation]
    if recipe.startswith("linear_cross_entropy"):
        if getattr(module.loss_function, "__name__", None) not in ("ForCausalLMLoss", causal_lm_loss.__name__):
            return "it has a loss function of its own"
        module.loss_function = causal_lm_loss  # type: ignore[assignment]
        if not fuse_head or not is_plain_linear(module.get_submodule("lm_head")):
            return None
    base: Any = type(module)
    cls = patched_class(base, recipe)
    if cls is None:
        return "this release of Transformers computes it in a way that patch does not know"
    module.__class__ = cls
    return None
