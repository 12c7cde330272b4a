"""Fused Triton kernels for training language models."""

from ._errors import InputError, InputTypeError, UnsupportedError
from ._modules import (
    GEGLUMLP,
    CrossEntropyLoss,
    FusedAddRMSNorm,
    LayerNorm,
    LinearCrossEntropyLoss,
    RMSNorm,
    RoPE,
    Softmax,
    SwiGLUMLP,
)
from ._ops.cross_entropy import cross_entropy
from ._ops.glu import geglu, swiglu
from ._ops.layer_norm import layer_norm
from ._ops.linear_cross_entropy import linear_cross_entropy
from ._ops.rms_norm import fused_add_rms_norm, rms_norm
from ._ops.rope import rope
from ._ops.softmax import softmax
from ._patch.patch import PatchReport, patch

__all__ = [
    "GEGLUMLP",
    "CrossEntropyLoss",
    "FusedAddRMSNorm",
    "InputError",
    "InputTypeError",
    "LayerNorm",
    "LinearCrossEntropyLoss",
    "PatchReport",
    "RMSNorm",
    "RoPE",
    "Softmax",
    "SwiGLUMLP",
    "UnsupportedError",
    "cross_entropy",
    "fused_add_rms_norm",
    "geglu",
    "layer_norm",
    "linear_cross_entropy",
    "patch",
    "rms_norm",
    "rope",
    "softmax",
    "swiglu",
]
