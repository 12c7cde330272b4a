"""Mixtures of experts.

Their `forward` loops over experts and cannot be traced. But a class that supports Transformers'
`experts_implementation` setting declares its layout in attributes, and we rely on that declaration.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from xpu_core_kernels._hf.leaves import leaf
from xpu_core_kernels._hf.proof.bindings import bind_all_globals, checker
from xpu_core_kernels._hf.proof.formulas import PACKED_UNIT, activation_of
from xpu_core_kernels._hf.proof.guards import Guard, all_hold
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.proof.terms import Terms, matches
from xpu_core_kernels._hf.proof.trace import Tracer
from xpu_core_kernels._hf.quantized_experts import in_parts, stack_of
from xpu_core_kernels._hf.warn import warn_once
from xpu_core_kernels._hf.wrappers import is_transformers_own, replaces
from xpu_core_kernels._lib.checks import FLOATS
from xpu_core_kernels._lib.device import leaves_matrix_engine_idle
from xpu_core_kernels._lib.origins import home_of, is_pytorchs
from xpu_core_kernels._ops.experts.moe import moe

_HOME = "transformers.integrations.moe"
_EAGER = (None, "eager")
_PLAIN_IMPLEMENTATIONS = (*_EAGER, "auto", "batched_mm", "grouped_mm")
_NEEDED = (("has_gate", True), ("has_bias", False), ("is_concatenated", True), ("has_post_expert_norm", False))
_IDLE_ENGINE = "PyTorch's products use this GPU's matrix engine, and Triton's cannot"
_known: dict[object, list[tuple[Callable[[Any], str | None], Callable[..., Tensor]]]] = {}
_moe = leaf(moe)


def is_experts(module: nn.Module) -> bool:
    return home_of(type(module).forward) == _HOME


def with_moe(module: Any) -> Callable[..., Tensor]:
    """A `forward` that calls `moe`. Layers with the same layout share one."""
    original: Any = type(module).forward
    known = _known.setdefault(original, [])
    if fitting := next((forward for obstacle_in, forward in known if obstacle_in(module) is None), None):
        return fitting
    tracer = Tracer()
    activation = _activation(module, tracer)
    obstacle_in = _obstacles(module, tracer)
    if obstacle := obstacle_in(module):
        raise UnprovenError(obstacle)

    @replaces(original)
    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if obstacle := obstacle_in(self):
            warn_once(original, f"a {type(self).__name__} keeps its own code, because {obstacle}.")
            return original(self, hidden_states, top_k_index, top_k_weights)  # type: ignore[no-any-return]

        def mix(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
            gate_up, down = (gate_up.mT, down.mT) if self.is_transposed else (gate_up, down)
            return _moe(x, gate_up, down, ids, shares, activation=activation)  # type: ignore[no-any-return]

        return in_parts(self, ("gate_up_proj", "down_proj"), mix, hidden_states, top_k_index, top_k_weights)

    known.append((obstacle_in, forward))
    return forward


def _unfit_weights(module: Any) -> str | None:
    for name, needed in _NEEDED:
        if getattr(module, name, needed) != needed:
            return f"moe takes only experts with {name}={needed}"
    if stack := stack_of(module, "gate_up_proj"):  # Reading it would dequantize it.
        device, dtype = stack.packed.device, stack.state.dtype
    else:
        device, dtype = module.gate_up_proj.device, module.gate_up_proj.dtype
    if leaves_matrix_engine_idle(device):
        return _IDLE_ENGINE
    return None if dtype in FLOATS else f"its weights are {dtype}"


def _activation(module: Any, tracer: Tracer) -> str:
    if obstacle := _unfit_weights(module):
        raise UnprovenError(obstacle)
    gate = type(module)._apply_gate
    *_, output = tracer.run(gate, module, {gate.__code__.co_varnames[1]: True}).nodes
    for found in matches(PACKED_UNIT, Terms().of(output.args[0]), {}):
        if found["a"].node.op == "placeholder":
            return activation_of(found)
    raise UnprovenError("its gate is not SiLU or GELU of one half times the other")


def _obstacles(module: Any, tracer: Tracer) -> Callable[[Any], str | None]:
    """Make the check that each call runs: it returns why a layer cannot use `moe` now, or None if it can."""
    dispatching, gate = type(module).forward, type(module)._apply_gate
    eager, table = inspect.unwrap(dispatching), inspect.getclosurevars(dispatching).nonlocals["experts_interface"]
    # Trust the declaration for an eager `forward` only if Transformers wrote it. Most inline the gate's formula.
    has_gate = "_apply_gate" in eager.__code__.co_names or is_transformers_own(gate)
    is_eager_declared = has_gate and is_transformers_own(dispatching)
    guards = (*tracer.guards.values(), Guard(("_apply_gate",), gate))
    are_bound = checker([*tracer.bindings, *bind_all_globals(eager)])

    def obstacle_in(experts: Any) -> str | None:
        name = experts.config._experts_implementation
        if name not in _PLAIN_IMPLEMENTATIONS:
            return f"it is set to the implementation {name}"
        if not (
            is_eager_declared and is_pytorchs(functional.linear) if name in _EAGER else home_of(table[name]) == _HOME
        ):
            return f"its implementation {name or 'eager'} is not as Transformers wrote it"
        if not (are_bound() and all_hold(guards, experts)):
            return "it has changed since it was patched"
        return _unfit_weights(experts)

    return obstacle_in
