"""What rules out replay before any step is traced: a call, or a model, whose Python has to run for every token."""

import inspect
from typing import Any

import torch
from torch import nn

from xpu_core_kernels._hf.proof.purity import UnprovenError, require_pure
from xpu_core_kernels._hf.substitution import names_in
from xpu_core_kernels._hf.wrappers import is_compiled, stock_function, wrappers_of
from xpu_core_kernels._lib.modules import has_global_hooks
from xpu_core_kernels._lib.origins import home_of
from xpu_core_kernels._lib.sharding import has_dtensor

FEWEST_TOKENS = 5
"""Tracing and recording a step take about as long as four of Transformers' steps."""
_LIBRARIES = frozenset(
    {"torch", "transformers", "transformers_modules", "peft", "trl", "accelerate", "bitsandbytes", "xpu_core_kernels"}
    | {"fla", "kernels", "causal_conv1d", "mamba_ssm", "einops"}
)
"""Their code has no effect that a user would miss. What it computes is checked by the trace, like any other."""


def in_call(model: Any, config: Any, new_tokens: int, synced_gpus: bool) -> str | None:
    reasons = {
        "it has an encoder": model.config.is_encoder_decoder,
        "it uses no cache": not config.use_cache,
        "it is another model's assistant": getattr(config, "is_assistant", False),
        "the call returns attentions or hidden states": config.output_attentions or config.output_hidden_states,
        "the call keeps several GPUs in step": synced_gpus,
        f"the call asks for fewer than {FEWEST_TOKENS} tokens": new_tokens < FEWEST_TOKENS,
        "a hook is registered for all modules": has_global_hooks(),
        "it runs under torch.compile": torch.compiler.is_compiling(),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def in_modules(modules: dict[str, nn.Module], device: torch.device) -> str | None:
    of_class: dict[type, str | None] = {}
    for name, module in modules.items():
        if type(module) not in of_class:
            of_class[type(module)] = _in_class(type(module))
        if obstacle := of_class[type(module)] or _in_instance(module, device):
            return f"{name or 'the model'} {obstacle}"
    return None


def side_effects_of(function: Any) -> str | None:
    """Why a function of the program's own may have to run for every token. None if it is pure, or a library's."""
    try:
        if not _is_from_a_library(function):
            require_pure(function, [])
    except UnprovenError as error:
        return f"may have side effects: {error}"
    return None


def _in_class(cls: Any) -> str | None:
    """Looks at its `forward`, and at the methods and global functions that this names, which programs replace."""
    forward = stock_function(cls.forward)
    if effects := side_effects_of(forward):
        return f"has a forward method that {effects}"
    scope = getattr(inspect.unwrap(forward), "__globals__", {})
    for name in names_in(forward):
        helper = stock_function(getattr(cls, name, None) or scope.get(name))
        if inspect.isfunction(helper) and (effects := side_effects_of(helper)):
            return f"calls {name}, which {effects}"
    return None


def _in_instance(module: nn.Module, device: torch.device) -> str | None:
    if not all(map(_is_from_a_library, [*module._forward_pre_hooks.values(), *module._forward_hooks.values()])):
        return "has a hook"
    if is_compiled(module):
        return "is compiled"
    if not all(map(_is_from_a_library, wrappers_of(module))):
        return "has a wrapper around its forward method"
    for weight in module._parameters.values():
        if weight is None:
            continue
        if weight.device != device or has_dtensor(weight):
            return "is offloaded, sharded or on another device"
        if weight.dtype == torch.float64:
            return "is in float64"
    return None


def _is_from_a_library(function: Any) -> bool:
    function = getattr(function, "func", function)
    home = home_of(getattr(function, "__func__", function)) or type(function).__module__
    return home.partition(".")[0] in _LIBRARIES and not home.startswith("torch.distributed")
