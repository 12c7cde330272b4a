"""Mixtures of experts. A class that takes Transformers' exchangeable implementations declares what it computes."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from xpu_core_kernels._hf.proof.formulas import PACKED_UNIT, activation_of
from xpu_core_kernels._hf.proof.guards import Guard, all_hold
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.proof.terms import Terms, matches
from xpu_core_kernels._hf.proof.trace import Tracer
from xpu_core_kernels._hf.warn import warn_once
from xpu_core_kernels._lib.checks import FLOATS
from xpu_core_kernels._lib.device import leaves_matrix_engine_idle
from xpu_core_kernels._ops.experts.moe import moe

_PLAIN_IMPLEMENTATIONS = (None, "auto", "eager", "batched_mm", "grouped_mm")
_IDLE_ENGINE = "PyTorch's products use this GPU's matrix engine, and Triton's cannot"
_NEEDED = {"has_gate": True, "has_bias": False, "is_concatenated": True, "has_post_expert_norm": False}


def is_experts(module: nn.Module) -> bool:
    return getattr(type(module).forward, "__globals__", {}).get("__name__") == "transformers.integrations.moe"


def with_moe(module: Any) -> Callable[..., Tensor]:
    for name, needed in _NEEDED.items():
        if getattr(module, name, needed) != needed:
            raise UnprovenError(f"moe takes only experts with {name}={needed}")
    if (implementation := module.config._experts_implementation) not in _PLAIN_IMPLEMENTATIONS:
        raise UnprovenError(f"it is set to the implementation {implementation}")
    if module.gate_up_proj.dtype not in FLOATS:
        raise UnprovenError(f"its weights are {module.gate_up_proj.dtype}")
    if leaves_matrix_engine_idle(module.gate_up_proj.device):
        raise UnprovenError(_IDLE_ENGINE)
    tracer, terms = Tracer(), Terms()
    gate = type(module)._apply_gate
    *_, output = tracer.run(gate, module, {gate.__code__.co_varnames[1]: True}).nodes
    for found in matches(PACKED_UNIT, terms.of(output.args[0]), {}):
        if found["a"].node.op == "placeholder":
            return _forward(type(module).forward, _Guards(tracer.guards.values()), activation_of(found))
    raise UnprovenError("its gate is not SiLU or GELU of one half times the other")


class _Guards(tuple[Guard, ...]):
    """A guard may expect a value that has no hash."""

    def __hash__(self) -> int:
        return len(self)


@functools.cache
def _forward(original: Callable[..., Tensor], read: _Guards, activation: str) -> Callable[..., Tensor]:
    guards = tuple(read)

    @functools.wraps(original)
    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        gate_up, down = self.gate_up_proj, self.down_proj
        if not all_hold(guards, self) or gate_up.dtype not in FLOATS:
            warn_once(original, f"a {type(self).__name__} has changed since it was patched; call patch again.")
            return original(self, hidden_states, top_k_index, top_k_weights)
        if leaves_matrix_engine_idle(hidden_states.device):  # the model has moved there since
            warn_once(original, f"a {type(self).__name__} keeps its own code, because {_IDLE_ENGINE}.")
            return original(self, hidden_states, top_k_index, top_k_weights)
        if self.is_transposed:
            gate_up, down = gate_up.mT, down.mT
        return moe(hidden_states, gate_up, down, top_k_index, top_k_weights, activation=activation)

    return forward
