"""The calls of ops that a patched model's step is likely to make, on stand-ins. None of the model's own code runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from xpu_core_kernels._hf.recognise import HEAD
from xpu_core_kernels._lib.rehearsal import Step
from xpu_core_kernels._ops.activations.glu.mlp import feed_forward
from xpu_core_kernels._ops.embeddings.rope import rope
from xpu_core_kernels._ops.experts.moe import moe
from xpu_core_kernels._ops.losses.linear_cross_entropy import linear_cross_entropy_with
from xpu_core_kernels._ops.losses.options import LossOptions
from xpu_core_kernels._ops.norms.layer_norm import layer_norm
from xpu_core_kernels._ops.norms.rms_norm import rms_norm

#: Sizes on which no kernel's build depends: the tokens, and the inputs of linear layers.
_TOKENS, _FEATURES = 16, 16


def likely_calls(
    ops: Mapping[str, Sequence[str]], low_memory: bool, model: nn.Module, step: Step
) -> Iterator[Callable[[], Any]]:
    """One call for each kind of patched module. `ops` has the ops of each module by its name."""
    stand_ins, seen = _StandIns(step, low_memory), set()

    def place(named: tuple[str, nn.Module]) -> tuple[bool, bool]:
        """The order of need, which is not that of the names: the step is waiting for a norm, and the head runs last."""
        own = ops.get(named[0], ())
        return HEAD in own, not any(op.endswith("_norm") for op in own)

    for name, module in sorted(model.named_modules(), key=place):
        for op in ops.get(name, ()):
            kind = (op, *((each.shape, each.dtype, each.requires_grad) for each in module.parameters()))
            if hasattr(stand_ins, op) and kind not in seen:
                seen.add(kind)
                if call := getattr(stand_ins, op)(module):
                    yield call


class _StandIns:
    """A method for each op, which gives its call for a module, or None if the module's sizes are not evident."""

    def __init__(self, step: Step, low_memory: bool) -> None:
        self._step, self._low_memory = step, low_memory

    def rms_norm(self, module: Any) -> Callable[[], Any] | None:
        if (weight := self._vector(module, "weight")) is None:
            return None
        is_gemmas = "Gemma" in type(module).__name__
        x = self._tensor(_TOKENS, len(weight))
        return partial(rms_norm, x, weight, 1e-6, float(is_gemmas), "gemma" if is_gemmas else "llama")

    def layer_norm(self, module: Any) -> Callable[[], Any] | None:
        if (weight := self._vector(module, "weight")) is None:
            return None
        return partial(layer_norm, self._tensor(_TOKENS, len(weight)), weight, self._vector(module, "bias"))

    def swiglu(self, module: Any, activation: str = "silu") -> Callable[[], Any] | None:
        layers = [each for each in module.children() if hasattr(each, "in_features")]
        if len(layers) not in (2, 3):
            return None
        width, is_packed = layers[-1].in_features, len(layers) == 2
        trains = layers[-1].weight.requires_grad and layers[-1].bias is None
        gate, down = self._linear(_FEATURES, width << is_packed, trains), self._linear(width, _FEATURES, trains)
        return partial(
            feed_forward, self._tensor(_TOKENS, _FEATURES), gate, None if is_packed else gate, down, activation
        )

    def geglu(self, module: Any) -> Callable[[], Any] | None:
        return self.swiglu(module, "gelu_tanh")

    def moe(self, module: Any) -> Callable[[], Any] | None:
        """Views of two of the experts stand in, as tensors of that size would be costly. No kernel runs on them."""
        owns = [module._parameters.get(name) for name in ("gate_up_proj", "down_proj")]
        if any(type(own) is not nn.Parameter or own.device != self._step.device for own in owns):
            return None
        views = [own.detach()[:2].requires_grad_(own.requires_grad) for own in owns]
        gate_up, down = [each.mT for each in views] if module.is_transposed else views
        shape = _TOKENS, getattr(module.config, "num_experts_per_tok", 2)
        experts = torch.zeros(shape, dtype=torch.int64, device=self._step.device)
        return partial(moe, self._tensor(_TOKENS, down.shape[1]), gate_up, down, experts, self._tensor(*shape))

    def rope(self, module: Any) -> Callable[[], Any] | None:
        size, heads = getattr(module, "head_dim", 0), getattr(getattr(module, "config", None), "num_attention_heads", 0)
        if not size or not heads:
            return None
        counts, dtype = (heads, heads // getattr(module, "num_key_value_groups", 1)), self._step.autocast
        q, k = (self._tensor(1, _TOKENS, count, size, dtype=dtype).transpose(1, 2) for count in counts)
        angles = self._tensor(1, _TOKENS, size, trains=False)
        return partial(rope, q, k, angles, angles)

    def linear_cross_entropy(self, module: Any) -> Callable[[], Any] | None:
        weight = getattr(getattr(module, "lm_head", None), "weight", None)
        if weight is None or not (module.training and self._step.needs_gradients):
            return None
        x, weight = self._tensor(_TOKENS, _FEATURES), self._tensor(len(weight), _FEATURES, trains=weight.requires_grad)
        labels = torch.zeros(_TOKENS, dtype=torch.int64, device=self._step.device)
        options = LossOptions(None, -100, "mean", float32=True)
        return partial(linear_cross_entropy_with, x, weight, None, labels, options, self._low_memory)

    def _tensor(self, *shape: int, dtype: torch.dtype | None = None, trains: bool = True) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self._step.dtype, device=self._step.device, requires_grad=trains)

    def _vector(self, module: Any, name: str) -> Tensor | None:
        own = module._parameters.get(name)
        if own is None or own.ndim != 1:
            return None
        return self._tensor(len(own), dtype=own.dtype, trains=own.requires_grad)

    def _linear(self, inputs: int, outputs: int, trains: bool) -> nn.Linear:
        layer = nn.Linear(inputs, outputs, bias=False, device="meta")  # there, it draws no random numbers
        layer.weight = nn.Parameter(self._tensor(outputs, inputs, trains=False), trains)
        return layer
