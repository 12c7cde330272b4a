"""Decides what one module gets."""

import contextlib
import inspect
import re
from typing import Any, NamedTuple

from torch import nn

from xpu_core_kernels._hf import experts, head, peft, substitution, trl
from xpu_core_kernels._hf.classes import Change, stock_class
from xpu_core_kernels._hf.loss import has_usual_loss, replace_loss
from xpu_core_kernels._hf.proof.guards import has_own_forward
from xpu_core_kernels._hf.proof.programs import Proof, prove
from xpu_core_kernels._hf.proof.purity import UnprovenError

HEAD, LOSS, LORA = "linear_cross_entropy", "cross_entropy", "lora"
LOGPROBS, DIVERGENCE = "linear_logprobs", "linear_jsd"
_LOSS_NAMES = {"loss_function", "CrossEntropyLoss", "cross_entropy"}
_USUAL_KINDS = {
    r"Norm(Gated|1P)?$": {"rms_norm", "layer_norm", "gated_rms_norm"},
    r"(MLP|Mlp|FeedForward)$": {"swiglu", "geglu"},
    r"Experts$": {"moe"},
}
_MASKLESS = tuple(f"{name}Model" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2"))
"""Decoders that are known to give their mask to SDPA alone. A trace cannot show that."""


class Verdict(NamedTuple):
    op: str | None = None
    change: Change | None = None
    obstacle: str | None = None
    """Why it does not get the op that one would expect."""


def is_language_model(module: Any) -> bool:
    """Whether it is a model of Transformers that generates text, and computes a loss if it is given labels."""
    generates = hasattr(type(module), "can_generate") and module.can_generate()
    return generates and "labels" in inspect.signature(type(module).forward).parameters


def recognise(module: nn.Module, ops: frozenset[str], low_memory: bool) -> Verdict:
    """`module` must not be patched. A model may get its `loss_function` here."""
    try:
        if added := trl.added_forward(module):
            if LOGPROBS not in ops:
                return Verdict()
            trl.use_logprobs(added, low_memory)
            return Verdict(LOGPROBS)
        if has_own_forward(module):
            raise UnprovenError("something else has replaced its forward method")
        if peft.is_adapted(module):
            return _verdict("forward", Proof(peft.lora_forward(module), (LORA,))) if LORA in ops else Verdict()
        if hasattr(type(module), "get_output_embeddings"):
            return _model(module, ops, low_memory)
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
    """Only this goes by names."""
    expected = {op for name, ops in _USUAL_KINDS.items() if re.search(name, type(module).__name__) for op in ops}
    if peft.is_adapted(module):
        return {LORA}
    if getattr(module._parameters.get("weight"), "ndim", 0) == 1:
        return {"rms_norm", "layer_norm"}
    if substitution.names_a_rope(type(module).forward):
        return {"rope"}
    return set() if any(stock_class(type(child)) is not type(child) for child in module.children()) else expected


def _verdict(method: str, proof: Proof, obstacle: str | None = None) -> Verdict:
    return Verdict(proof.ops[0], Change(method, proof.function, ",".join(proof.ops)), obstacle)


def _layer(module: nn.Module, ops: frozenset[str]) -> Verdict:
    forward = type(module).forward
    try:
        return _verdict("forward", prove(forward, module, ops))
    except UnprovenError:
        if proof := substitution.substituted(forward, ops):
            return _verdict("forward", proof)
        if substitution.names_a_rope(forward):
            raise UnprovenError("its rotary function is not one of rope's formulas") from None
        raise


def _experts(module: Any, ops: frozenset[str]) -> Verdict:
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


def _model(model: Any, ops: frozenset[str], low_memory: bool) -> Verdict:
    cls, forward = type(model), type(model).forward
    if cls.__name__ in _MASKLESS and cls.__module__.startswith("transformers.models."):
        unmasked = substitution.without_needless_mask(forward)
        return Verdict(change=Change("forward", unmasked, "decoder") if unmasked else None)
    generates = is_language_model(model)
    if not generates and model.get_output_embeddings() is None:
        return Verdict()
    names = {name for base in cls.__mro__ for name in substitution.names_in(vars(base).get("forward"))}
    if "loss_function" in names and not has_usual_loss(model):
        raise UnprovenError("it has a loss function of its own")
    verdict = Verdict()
    if proof := substitution.substituted(forward, ops & {LOSS}):
        verdict, forward = _verdict("forward", proof), proof.function
    elif LOSS in ops and generates and "loss_function" in names and replace_loss(model):
        verdict = Verdict(LOSS)
    if HEAD not in ops or not generates:
        return verdict
    try:
        if names.isdisjoint(_LOSS_NAMES):
            raise UnprovenError("its forward method names no cross entropy")
        fused = head.with_fused_head(forward, head.path_to_head(model), low_memory)
    except UnprovenError as error:
        return verdict._replace(obstacle=str(error))
    recipe = f"{HEAD}{f',{LOSS}' if verdict.op else ''}{':low_memory' if low_memory else ''}"
    return Verdict(HEAD, Change("forward", fused, recipe))
