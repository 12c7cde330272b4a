"""Whether one of Transformers' attention functions computes the formula of our attention ops."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from xpu_core_kernels._hf.wrappers import is_transformers_own, stock_function
from xpu_core_kernels._lib.origins import is_pytorchs


class Trials:
    """Remembers its answers. Make one for each call of a model, as a program may exchange a function's helpers."""

    def __init__(self) -> None:
        self._caps: dict[object, list[float | None]] = {}

    def soft_caps(self, function: Any, size: int, has_sinks: bool, options: dict[str, Any]) -> list[float | None]:
        """The soft caps with which our formula gives the results of `function`: one, or none if it is another formula.

        Most models have their own eager function, and some of those ignore the `softcap` that they are given.
        """
        key, function = (function, size, has_sinks, *options.items()), stock_function(function)
        if key not in self._caps:
            is_stock = is_transformers_own(function) and is_pytorchs(torch.nn.functional.scaled_dot_product_attention)
            caps = dict.fromkeys([options.get("softcap"), None]) if is_stock else ()
            # Checkpointing must not see the trial, which it would not find again when it repeats the layer.
            with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.autocast("cpu", enabled=False):
                self._caps[key] = [
                    cap for cap in caps if _computes_our_formula(function, size, has_sinks, cap, options)
                ]
        return self._caps[key]


def _computes_our_formula(
    function: Any, size: int, has_sinks: bool, cap: float | None, options: dict[str, Any]
) -> bool:
    """Try `function` on the CPU, with two heads that share five tokens. It gets a module with no other settings."""
    generator, scale = torch.Generator().manual_seed(0), options.get("scaling") or size**-0.5
    numbers = torch.randn(12, size, generator=generator, dtype=torch.float64, device="cpu")
    q, keys, values = numbers[:2] * (3 / (scale * math.sqrt(size))), numbers[2:7], numbers[7:]
    sinks, mask = numbers[:2, 0] + 3, numbers.new_tensor([0, -math.inf, 0, 0, 0])
    scores = q @ keys.T * scale
    scores = (scores if cap is None else cap * torch.tanh(scores / cap)) + mask
    expected = (torch.cat([scores, sinks[:, None]], 1) if has_sinks else scores).softmax(1)[:, :5] @ values
    module = SimpleNamespace(num_key_value_groups=2, training=False, head_dim=size)
    if has_sinks:
        module.sinks, options = sinks, options | {"s_aux": sinks}
    try:
        operands = q[None, :, None], keys[None, None], values[None, None], mask[None, None, None]
        return torch.allclose(function(module, *operands, **options)[0][0, 0], expected, rtol=0, atol=1e-5)
    except (AttributeError, TypeError, ValueError, RuntimeError):  # It needs more than plain attention does.
        return False
