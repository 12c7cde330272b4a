"""The ops as modules, with the parameter names that Hugging Face's models use."""

from typing import Any

import torch
from torch import Tensor, nn

from ._errors import InputError
from ._ops.cross_entropy import cross_entropy
from ._ops.glu import geglu, swiglu
from ._ops.layer_norm import layer_norm
from ._ops.linear_cross_entropy import linear_cross_entropy
from ._ops.loss_options import Reduction
from ._ops.rms_norm import CastingMode, fused_add_rms_norm, rms_norm
from ._ops.rope import rope
from ._ops.softmax import softmax


class _RMSNormBase(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: CastingMode = "llama",
        *,
        elementwise_affine: bool = True,
        in_place: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.eps = eps
        self.offset = offset
        self.casting_mode = casting_mode
        self.in_place = in_place
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype)) if elementwise_affine else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Make `offset + weight` one."""
        if self.weight is not None:
            nn.init.constant_(self.weight, 1.0 - self.offset)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}, offset={self.offset}, casting_mode={self.casting_mode!r}"


class RMSNorm(_RMSNormBase):
    """`rms_norm` with a learnt `weight`."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, self.eps, self.offset, self.casting_mode, in_place=self.in_place)


class FusedAddRMSNorm(_RMSNormBase):
    """`fused_add_rms_norm` with a learnt `weight`."""

    def forward(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return fused_add_rms_norm(
            hidden_states, residual, self.weight, self.eps, self.offset, self.casting_mode, in_place=self.in_place
        )


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, computed by `layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        dimensions = len(self.normalized_shape)
        if input.shape[-dimensions:] != self.normalized_shape:
            raise InputError(
                f"LayerNorm: the input has shape {tuple(input.shape)}; pass one that ends in {self.normalized_shape}."
            )
        if dimensions == 1:
            return layer_norm(input, self.weight, self.bias, self.eps)
        weight, bias = (None if each is None else each.flatten() for each in (self.weight, self.bias))
        return layer_norm(input.flatten(-dimensions), weight, bias, self.eps).view(input.shape)


class _GatedMLP(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias, device, dtype)


class SwiGLUMLP(_GatedMLP):
    """The feed-forward block of Llama, Mistral and Qwen."""

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))
        return y


class GEGLUMLP(_GatedMLP):
    """The feed-forward block of Gemma."""

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down_proj(geglu(self.gate_proj(x), self.up_proj(x)))
        return y


class Softmax(nn.Module):
    """`softmax` over the last dimension."""

    def forward(self, x: Tensor) -> Tensor:
        return softmax(x)


class RoPE(nn.Module):
    """`rope`."""

    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rope(q, k, cos, sin)


class _Loss(nn.Module):
    def __init__(
        self, ignore_index: int, reduction: Reduction, label_smoothing: float, softcap: float | None, z_loss: float
    ) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.softcap = softcap
        self.z_loss = z_loss

    def _options(self) -> dict[str, Any]:
        return {
            "ignore_index": self.ignore_index,
            "reduction": self.reduction,
            "label_smoothing": self.label_smoothing,
            "softcap": self.softcap,
            "z_loss": self.z_loss,
        }


class CrossEntropyLoss(_Loss):
    """`cross_entropy` with its options fixed."""

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        in_place: bool = False,
    ) -> None:
        super().__init__(ignore_index, reduction, label_smoothing, softcap, z_loss)
        self.register_buffer("weight", weight)
        self.in_place = in_place

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(logits, target, weight=self.weight, in_place=self.in_place, **self._options())


class LinearCrossEntropyLoss(_Loss):
    """`linear_cross_entropy` with its options fixed. The layer's weight stays the model's, which may tie it."""

    class_weight: Tensor | None

    def __init__(
        self,
        class_weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        low_memory: bool = False,
    ) -> None:
        super().__init__(ignore_index, reduction, label_smoothing, softcap, z_loss)
        self.register_buffer("class_weight", class_weight)
        self.low_memory = low_memory

    def forward(self, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear_cross_entropy(
            x, weight, target, bias=bias, class_weight=self.class_weight, low_memory=self.low_memory, **self._options()
        )
