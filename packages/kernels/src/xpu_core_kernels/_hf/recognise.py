"""Decides which fused op one module gets, or why it gets none."""

import contextlib
import inspect
import re
from typing import Any, NamedTuple

from torch import nn

from xpu_core_kernels._hf import experts, generation, head, layers, packing, peft, quantized, substitution, trl
from xpu_core_kernels._hf.classes import Change, stock_class
from xpu_core_kernels._hf.labels import track_labels, with_label_tracking
from xpu_core_kernels._hf.loss import is_replaceable, is_usual
from xpu_core_kernels._hf.proof.guards import has_own_forward
from xpu_core_kernels._hf.proof.programs import Proof, prove
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.wrappers import reaches_class_forward

HEAD, LOSS, LORA = "linear_cross_entropy", "cross_entropy", "lora"
LOGPROBS, DIVERGENCE, MASK = "linear_logprobs", "linear_jsd", "causal_mask"
GENERATE, ATTENTION, LINEAR_4BIT, LORA_LAYER = "generate", "attention", "linear_4bit", "lora_layer"
_LOSS_NAMES = {"loss_function", "CrossEntropyLoss", "cross_entropy"}
_USUAL_KINDS = {
    r"Norm(Gated|1P)?$": {"rms_norm", "layer_norm", "gated_rms_norm"},
    r"(MLP|Mlp|FeedForward)$": {"swiglu", "geglu"},
    r"Experts$": {"moe"},
}
_MASKLESS = tuple(f"{name}Model" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2"))
"""Decoders known to use their mask only as SDPA's argument. They are listed because a trace cannot show it."""


class Verdict(NamedTuple):
    ops: tuple[str, ...] = ()
    """The ops that it gets, with the main one first."""
    change: Change | None = None
    obstacle: str | None = None
    """Why it does not get the op that a module of its kind usually gets."""


def is_language_model(module: Any) -> bool:
    """Whether it is a model of Transformers that generates text, and computes a loss if it is given labels."""
    generates = hasattr(type(module), "can_generate") and module.can_generate()
    return generates and "labels" in inspect.signature(type(module).forward).parameters


def recognise(module: nn.Module, ops: frozenset[str], low_memory: bool) -> Verdict:
    """Examine a module that is not patched.

    The caller applies the verdict. The one exception is a `forward` that TRL has added, which is swapped here.
    """
    verdict = _for_forward(module, ops, low_memory)
    return _with_generation(verdict, module, ops) if GENERATE in ops and generation.is_decoder(module) else verdict


def _with_generation(verdict: Verdict, model: nn.Module, ops: frozenset[str]) -> Verdict:
    try:
        methods = generation.methods_for(type(model), ATTENTION in ops)
    except UnprovenError as error:
        return verdict._replace(obstacle=verdict.obstacle or str(error))
    added, change = (GENERATE, ATTENTION) if ATTENTION in ops else (GENERATE,), verdict.change or Change("")
    recipe = ",".join(filter(None, [*added, change.recipe]))
    return Verdict((*verdict.ops, *added), change._replace(recipe=recipe, other_methods=methods), verdict.obstacle)


def _for_forward(module: nn.Module, ops: frozenset[str], low_memory: bool) -> Verdict:
    try:
        if trl.added_forward(module):
            if LOGPROBS not in ops:
                return Verdict()
            trl.use_logprobs(module, low_memory)
            return Verdict((LOGPROBS,), Change(LOGPROBS))
        if has_own_forward(module) and not reaches_class_forward(module):
            raise UnprovenError("something else has replaced its forward method")
        if peft.is_adapted(module):
            return _verdict("forward", Proof(peft.lora_forward(module), (LORA,))) if LORA in ops else Verdict()
        if quantized.is_4bit(module):
            if LINEAR_4BIT not in ops:
                return Verdict()
            return _verdict("forward", Proof(quantized.forward_4bit(module), (LINEAR_4BIT,)))
        if hasattr(type(module), "get_output_embeddings"):
            return _model(module, ops, low_memory)
        if LORA_LAYER in ops and layers.is_adapted_layer(module):
            with contextlib.suppress(UnprovenError):
                return Verdict((LORA_LAYER,), layers.change_for(module, LORA_LAYER))
        return _experts(module, ops) if experts.is_experts(module) else _layer(module, ops - {LOSS, LORA})
    except UnprovenError as error:
        return Verdict(obstacle=str(error) if _is_expected(module, ops) else None)


def _is_expected(module: nn.Module, ops: frozenset[str]) -> bool:
    """Whether a module that is left alone is worth a line in the report."""
    if trl.added_forward(module):
        return True
    if is_language_model(module):
        return bool(ops & {HEAD, LOSS})
    return bool(expected := _expected_ops(module)) and expected <= ops


def _expected_ops(module: nn.Module) -> set[str]:
    """The ops that a module like this usually gets, guessed from names. Only the report uses the guess."""
    expected = {op for name, ops in _USUAL_KINDS.items() if re.search(name, type(module).__name__) for op in ops}
    if peft.is_adapted(module):
        return {LORA}
    if quantized.is_4bit(module):
        return {LINEAR_4BIT}
    if getattr(module._parameters.get("weight"), "ndim", 0) == 1:
        return {"rms_norm", "layer_norm"}
    if substitution.names_a_rope(type(module).forward):
        return {"rope"}
    return set() if any(stock_class(type(child)) is not type(child) for child in module.children()) else expected


def _verdict(method: str, proof: Proof, obstacle: str | None = None) -> Verdict:
    return Verdict(proof.ops, Change(",".join(proof.ops), proof.function, method), obstacle)


def _layer(module: nn.Module, ops: frozenset[str]) -> Verdict:
    """Trace the layer's whole `forward`, or failing that, replace the helper functions that it calls."""
    forward = type(module).forward
    if getattr(vars(module).get("config"), "_attn_implementation", None) != "eager":
        ops -= {ATTENTION}  # SDPA meets a lazy mask with no change to the layer.
    try:
        return _verdict("forward", prove(forward, module, ops))
    except UnprovenError:
        if proof := substitution.substituted(forward, ops):
            return _verdict("forward", proof)
        if substitution.names_a_rope(forward):
            raise UnprovenError("its rotary function is not one of rope's formulas") from None
        raise


def _experts(module: Any, ops: frozenset[str]) -> Verdict:
    """Use `moe` for a layer of experts, or failing that, fuse only its gated activation."""
    obstacle = None
    if "moe" in ops:
        try:
            return _verdict("forward", Proof(experts.with_moe(module), ("moe",)))
        except UnprovenError as error:
            obstacle = str(error)
    is_eager = module.config._experts_implementation in (None, "eager")
    if getattr(module, "has_gate", True) and (not is_eager or "_apply_gate" in substitution.names_in(module.forward)):
        with contextlib.suppress(UnprovenError):
            return _verdict("_apply_gate", prove(type(module)._apply_gate, module, ops), obstacle)
    return Verdict(obstacle=obstacle)


def _decoder(cls: Any, ops: frozenset[str]) -> Verdict:
    """Decide for the stack of layers in a Transformers model, which builds the masks."""
    is_listed = cls.__name__ in _MASKLESS and cls.__module__.startswith("transformers.models.")
    unmasked = substitution.without_needless_mask(cls.forward) if is_listed and MASK in ops else None
    packing_forward = packing.decoder_forward(cls.forward, unmasked or cls.forward) if ATTENTION in ops else None
    used = tuple(op for op, function in ((MASK, unmasked), (ATTENTION, packing_forward)) if function)
    return _verdict("forward", Proof(packing_forward or unmasked, used)) if used else Verdict()  # type: ignore[arg-type]


def _model(model: Any, ops: frozenset[str], low_memory: bool) -> Verdict:
    """Decide for a Transformers model itself: its head, its loss and its causal mask."""
    cls, forward = type(model), type(model).forward
    generates = is_language_model(model)
    if not generates and model.get_output_embeddings() is None:
        return _decoder(cls, ops)
    names = {name for base in cls.__mro__ for name in substitution.names_in(vars(base).get("forward"))}
    names_loss = "loss_function" in names and isinstance(getattr(cls, "loss_function", None), property)
    if "loss_function" in names and not (names_loss and is_usual(model.loss_function)):
        raise UnprovenError("it has a loss function of its own")
    proof = substitution.substituted(forward, ops & {LOSS})
    replaces_loss = not proof and LOSS in ops and generates and names_loss and is_replaceable(model.loss_function)
    forward, obstacle = proof.function if proof else forward, None
    used: tuple[str, ...] = (LOSS,) if proof or replaces_loss else ()
    if HEAD in ops and generates:
        try:
            if names.isdisjoint(_LOSS_NAMES):
                raise UnprovenError("its forward method names no cross entropy")
            forward, used = head.with_fused_head(model, forward, low_memory, names_loss), (HEAD, *used)
        except UnprovenError as error:
            obstacle = str(error)
    if not used:
        return Verdict(obstacle=obstacle)
    track_labels(model)
    recipe = ",".join(used) + (":low_memory" if low_memory else "")
    return Verdict(used, Change(recipe, with_label_tracking(forward), replaces_loss=bool(replaces_loss)), obstacle)
