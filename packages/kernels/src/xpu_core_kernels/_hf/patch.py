"""Patching a model, undoing that, and loading a model that was saved patched."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from xpu_core_kernels._hf import generation, layers, packing, trl
from xpu_core_kernels._hf import memory as activations
from xpu_core_kernels._hf.classes import Change, patched_class, set_class, stock_class
from xpu_core_kernels._hf.evaluation import watch_evaluation
from xpu_core_kernels._hf.head import ENCLOSED
from xpu_core_kernels._hf.labels import raise_label_errors
from xpu_core_kernels._hf.layers.memo import MEMO, forget_all
from xpu_core_kernels._hf.loss import restore_loss
from xpu_core_kernels._hf.peft import inside_adapters, is_adapted
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.recognise import (
    ATTENTION,
    DIVERGENCE,
    GENERATE,
    HEAD,
    LINEAR_4BIT,
    LOGPROBS,
    LORA,
    LORA_LAYER,
    LOSS,
    MASK,
    Verdict,
    is_language_model,
    recognise,
)
from xpu_core_kernels._hf.rehearsal import likely_calls
from xpu_core_kernels._hf.warn import reset_warnings, warn_once
from xpu_core_kernels._hf.wrappers import rewrap, stock_function
from xpu_core_kernels._lib import rehearsal
from xpu_core_kernels._lib.errors import InputError, InputTypeError, UnsupportedError
from xpu_core_kernels._lib.public import public

if TYPE_CHECKING:
    from transformers import Trainer

_HEADS = frozenset({HEAD, LOGPROBS, DIVERGENCE})
_GENERATION = frozenset({GENERATE, ATTENTION})
_OFFLOAD = "offload"
OPS = _HEADS | {
    "rms_norm",
    "gated_rms_norm",
    "layer_norm",
    "swiglu",
    "geglu",
    "relu_squared",
    "rope",
    "moe",
    LOSS,
    LORA,
    LORA_LAYER,
    MASK,
    GENERATE,
    ATTENTION,
    LINEAR_4BIT,
    _OFFLOAD,
}


@public
@dataclass(frozen=True)
class PatchReport:
    """What `patch` did, by the names that `model.named_modules()` gives. The model's own name is ""."""

    replaced: dict[str, str]
    """The op that each patched module now uses."""
    skipped: dict[str, str]
    """Why a module of a kind that is usually patched was left alone, or got a lesser op."""
    also: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The other ops of a module that uses several, such as the loss of a model in the calls that make logits."""
    generation: dict[str, str] = field(default_factory=dict, compare=False)
    """How each model's latest `generate` ran: by replay, or in Transformers' loop and why. Each call updates this."""
    packing: dict[str, str] = field(default_factory=dict, compare=False)
    """How each decoder ran the latest batch that had tokens to leave out: how many it kept, or why it kept all."""
    layers: dict[str, str] = field(default_factory=dict, compare=False)
    """Whether each decoder layer with adapters runs as one op, or why not. Each call updates this."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"also": {}, "generation": {}, "packing": {}, "layers": {}} | state)

    def __str__(self) -> str:
        counts = Counter([*self.replaced.values(), *(op for ops in self.also.values() for op in ops)])
        lines = [f"{op}: {count} replaced" for op, count in counts.items()]
        lines += [f"skipped {names}: {why}" for why, names in _by_phrase(self.skipped).items()]
        lines += [f"{names}: {how}" for how, names in _by_phrase(self.layers).items()]
        lines += [f"the last generate of {name or 'the model'} {how}" for name, how in self.generation.items()]
        lines += [f"the last padded batch of {name or 'the model'} {how}" for name, how in self.packing.items()]
        return "\n".join(lines)


def _by_phrase(phrases: dict[str, str]) -> dict[str, str]:
    """The modules that have each phrase, as the first one's name and the number of the others."""
    names = defaultdict(list)
    for name, phrase in phrases.items():
        names[phrase].append(name or "the model")
    return {phrase: f"{first} and {len(rest)} more" if rest else first for phrase, (first, *rest) in names.items()}


@public
def patch(
    model: "nn.Module | Trainer",
    *,
    fuse_head: bool = True,
    low_memory: bool = False,
    memory: int | str | None = None,
    only: Iterable[str] | None = None,
    skip: Iterable[str] | None = None,
) -> PatchReport:
    """Make each module of a model use a fused op, where it provably computes what that op does.

    Only this model changes, in place. Its parameters and their names stay, so checkpoints load both ways. A second
    call takes the place of the first.

    Args:
        model: A model of Transformers, a module that wraps one, a model of your own, or a trainer of
            Transformers or TRL with all its models.
        fuse_head: Use `linear_cross_entropy` when a language model in training mode is given labels. Its logits are
            then made only if they are read. With False, the head stays and `cross_entropy` follows it.
        low_memory: Keep no logits for the backward pass, as with that option of `linear_cross_entropy`.
        memory: The most that a training step may hold on each GPU, weights included: a size such as "11GiB", a number
            of bytes, or "auto" for what is free. Layers are computed again in the backward pass only where they do
            not fit. By default, the model's own gradient checkpointing stands.
        only: The names of the ops to use. By default, all.
        skip: The names of ops not to use.
    """
    ops = (OPS if only is None else _named("only", only)) - _named("skip", skip or ())
    ops = ops if fuse_head else ops - _HEADS
    ops = ops if {LORA, "rope"} <= ops else ops - {LORA_LAYER}
    module = trl.models_of(model) if trl.is_trainer(model) else _checked("patch", model)
    limit = activations.checked_limit(module, memory)
    if trl.is_trainer(model):
        return _patch_trainer(model, ops, low_memory, limit)
    return _patch_model(module, ops, low_memory, limit)


def _patch_trainer(trainer: Any, ops: frozenset[str], low_memory: bool, limit: activations.Limit | None) -> PatchReport:
    models, replaced, skipped = trl.models_of(trainer), {}, {}
    _restore_trainer(trainer)
    if trl.is_trls(trainer):
        ops -= {HEAD, LOSS}  # TRL computes the loss itself. Where it asks the model for one, it also reads the logits.
        try:
            if trl.distills(trainer):
                if DIVERGENCE in ops:
                    trl.use_divergence(trainer, low_memory)
                    replaced[""] = DIVERGENCE
            elif LOGPROBS in ops and not any(map(trl.added_forward, models.modules())):
                raise UnprovenError("it reaches the head in a way that xpu-core does not know")
        except UnprovenError as error:
            skipped[""] = str(error)
            warn_once(trainer, f"{type(trainer).__name__} keeps its own loss, because {error}.")
    report = _patch_model(models, ops, low_memory, limit)
    if trainer.model_init is not None:
        trainer.call_model_init = functools.partial(_new_model, trainer.call_model_init, ops, low_memory, limit)
    return replace(report, replaced=replaced | report.replaced, skipped=skipped | report.skipped)


def _new_model(
    model_init: Callable[..., nn.Module],
    ops: frozenset[str],
    low_memory: bool,
    limit: activations.Limit | None,
    *trial: Any,
    **named: Any,
) -> Any:
    """Make and patch a model for a trainer with `model_init`, which makes a new one for each run."""
    model = model_init(*trial, **named)
    _patch_model(model, ops, low_memory, limit)
    return model


def _restore_trainer(trainer: Any) -> None:
    trl.restore_trainer(trainer)
    if getattr(vars(trainer).get("call_model_init"), "func", None) is _new_model:
        trainer.call_model_init = trainer.call_model_init.args[0]


def _patch_model(
    model: nn.Module, ops: frozenset[str], low_memory: bool, limit: activations.Limit | None
) -> PatchReport:
    report = patch_quietly(model, ops, low_memory, limit)
    modules = dict(model.named_modules())
    fuses_something = bool(set(report.replaced.values()) - _GENERATION)
    if not fuses_something and ops - _GENERATION - {_OFFLOAD}:
        nothing = f"no module of {type(model).__name__} provably computes one of the fused ops"
        if ops == OPS and not any(hasattr(getattr(each, "config", None), "model_type") for each in modules.values()):
            raise UnsupportedError(f"patch: {nothing}; use the modules of xpu_core_kernels in it directly.")
        warn_once(model, f"{nothing}. {report}")
    for name, obstacle in report.skipped.items():
        module = modules[name]
        if trl.added_forward(module):
            _warn_of_trl(module, obstacle)
        elif HEAD in ops and fuses_something and HEAD not in report.replaced.values() and is_language_model(module):
            warn_once(module, f"{type(module).__name__} makes all its logits, because {obstacle}.")
            break
    return report


def _warn_of_trl(model: nn.Module, obstacle: str) -> None:
    warn_once(model, f"{type(model).__name__} keeps TRL's own log-probabilities, because {obstacle}.")


@public
def unpatch(model: "nn.Module | Trainer") -> None:
    """Undo `patch`: each module of a model, or of a trainer's models, runs its own code again."""
    if trl.is_trainer(model):
        _restore_trainer(model)
        model = trl.models_of(model)
    modules = list(_checked("unpatch", model).modules())
    for module in modules:
        raise_label_errors(module)
    for module in modules:
        rehearsal.expect(module, None)
        restore_loss(module)
        activations.restore(module)
        vars(module).pop(ENCLOSED, None)
        vars(module).pop(MEMO, None)
        rewrap(module, stock_function)
        if stock_class(type(module)) is not type(module):
            module.__class__ = stock_class(type(module))


def _checked(function: str, model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"{function}: model is a {type(model).__name__}; pass a torch.nn.Module or a Trainer.")
    return model


def _named(argument: str, names: Iterable[str]) -> frozenset[str]:
    if not isinstance(names, Iterable):
        raise InputTypeError(f"patch: {argument} is a {type(names).__name__}; pass a list of the ops' names.")
    listed = [names] if isinstance(names, str) else list(names)
    for name in listed:
        if not isinstance(name, str) or name not in OPS:
            raise InputError(f"patch: {argument} has {name!r}; choose from {', '.join(sorted(OPS))}.")
    return frozenset(listed)


def patch_quietly(
    model: nn.Module, ops: frozenset[str] = OPS, low_memory: bool = False, limit: activations.Limit | None = None
) -> PatchReport:
    """Patch every module of `model`. Unlike `patch`, do not warn or raise if little could be patched."""
    unpatch(model)
    reset_warnings()
    inner = inside_adapters(model)
    modules = [(name, module) for name, module in model.named_modules() if module not in inner]
    how_layers_run: dict[str, str] = {}
    for name, module in modules:
        if layers.is_layer(module):
            layers.report_to(module, functools.partial(how_layers_run.__setitem__, name))
    # Patch children before parents, so that a parent's trace calls a patched child instead of inlining its code.
    verdicts = [(name, _apply(module, ops, low_memory)) for name, module in reversed(modules)][::-1]
    outer_models = [module for _, module in modules if hasattr(type(module), "get_output_embeddings")]
    parts = {part for outer in outer_models for part in outer.modules() if part is not outer}
    for (_, module), (_, verdict) in zip(modules, verdicts, strict=True):
        if HEAD in verdict.ops and module in parts:
            vars(module)[ENCLOSED] = True
    rehearsal.expect(model, functools.partial(likely_calls, {name: each.ops for name, each in verdicts}, low_memory))
    if limit is not None or _OFFLOAD in ops:
        for each in activations.manage(model, limit, trl.added_forward):
            if limit is not None and stock_class(type(each)) is type(each):  # Only our class follows its checkpointing.
                callback = _assignment_callback(frozenset(), False)
                base: Any = type(each)
                set_class(each, patched_class(base, Change(""), new_patched_module, callback))
    report = PatchReport(
        {name: verdict.ops[0] for name, verdict in verdicts if verdict.ops},
        {name: verdict.obstacle for name, verdict in verdicts if verdict.obstacle},
        {name: verdict.ops[1:] for name, verdict in verdicts if verdict.ops[1:]},
        layers=how_layers_run,
    )
    for (name, module), (_, verdict) in zip(modules, verdicts, strict=True):
        if GENERATE in verdict.ops:
            generation.report_to(module, functools.partial(report.generation.__setitem__, name))
        elif ATTENTION in verdict.ops:
            packing.report_to(module, functools.partial(report.packing.__setitem__, name))
    return report


def _apply(module: nn.Module, ops: frozenset[str], low_memory: bool) -> Verdict:
    if type(module).__module__ == "xpu_core_kernels":
        return Verdict()
    verdict = recognise(module, ops, low_memory)
    if change := verdict.change:
        base: Any = type(module)
        later = ops & {LORA, LORA_LAYER, LOGPROBS} - {*verdict.ops}  # for adapters and trainers that come after `patch`
        if HEAD in verdict.ops:
            watch_evaluation()
        change = change._replace(recipe=",".join([*sorted(later), change.recipe]))
        set_class(module, patched_class(base, change, new_patched_module, _assignment_callback(later, low_memory)))
    return verdict


@functools.cache
def _assignment_callback(ops: frozenset[str], low_memory: bool) -> Callable[[nn.Module, str, Any], None]:
    """Make the callback that a patched module runs whenever one of its attributes is assigned.

    It patches the layers and the `forward` that PEFT and TRL add after `patch`.
    """

    def on_assignment(module: nn.Module, name: str, value: Any) -> None:
        if name == "training" and not value and is_language_model(module):
            watch_evaluation()
        if isinstance(value, nn.Module | Tensor):
            forget_all()
        # PEFT assigns each new LoRA layer to its parent module, and at the end assigns `peft_config` to the model.
        if LORA in ops and (isinstance(value, nn.Module) or name == "peft_config"):
            for layer in (value if isinstance(value, nn.Module) else module).modules():
                is_new = is_adapted(layer) and stock_class(type(layer)) is type(layer)
                if is_new and (obstacle := _apply(layer, frozenset([LORA]), False).obstacle):
                    warn_once(type(layer), f"a new adapter runs PEFT's own code, because {obstacle}.")
        for layer in module.modules() if LORA_LAYER in ops and name == "peft_config" else ():
            if layers.is_layer(layer) and stock_class(type(layer)) is type(layer):
                _apply(layer, frozenset([LORA_LAYER]), False)
        is_trls = LOGPROBS in ops and name == "forward" and trl.added_forward(module)
        if is_trls and (obstacle := recognise(module, ops, low_memory).obstacle):
            _warn_of_trl(module, obstacle)

    return on_assignment


@public
def new_patched_module(base: Any, recipe: str) -> nn.Module:
    """Make the empty module that pickle fills when it loads a patched model.

    The module is patched again once it has its state, because its class's code may have changed since it was saved.
    """
    return object.__new__(_loading_class(base, recipe))


@functools.cache
def _loading_class(base: Any, recipe: str) -> type[nn.Module]:
    """A temporary subclass of `base`, whose instances patch themselves when pickle has restored their state."""
    ops, _, variant = recipe.partition(":")
    names = frozenset(MASK if op == "decoder" else op for op in ops.split(","))  # Older files call the mask "decoder".

    def set_state(self: nn.Module, state: Any) -> None:
        self.__class__ = base
        self.__setstate__(state)
        if LOSS in names:
            restore_loss(self)
        _apply(self, names, variant == "low_memory")

    return type(base.__name__, (base,), {"__setstate__": set_state, "__module__": base.__module__})
