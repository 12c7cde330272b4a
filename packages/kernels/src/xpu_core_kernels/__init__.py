"""Fused Triton kernels for training language models."""

from xpu_core_kernels import _old_pickles

# Saved models name `causal_lm_loss` and `new_patched_module`, so they stay here. Programs have no use for them.
from xpu_core_kernels._hf.loss import causal_lm_loss as causal_lm_loss
from xpu_core_kernels._hf.patch import PatchReport, patch, unpatch
from xpu_core_kernels._hf.patch import new_patched_module as new_patched_module
from xpu_core_kernels._lib.errors import InputError, InputTypeError, UnsupportedError
from xpu_core_kernels._ops.activations.glu import GEGLUMLP, SwiGLUMLP, geglu, swiglu
from xpu_core_kernels._ops.activations.relu_squared import relu_squared
from xpu_core_kernels._ops.activations.softmax import Softmax, softmax
from xpu_core_kernels._ops.attention.cached import attention
from xpu_core_kernels._ops.embeddings.rope import RoPE, rope
from xpu_core_kernels._ops.experts.moe import moe
from xpu_core_kernels._ops.linears.linear_4bit import linear_4bit
from xpu_core_kernels._ops.losses.cross_entropy import CrossEntropyLoss, cross_entropy
from xpu_core_kernels._ops.losses.distributions import Logprobs, linear_jsd, linear_kl_div, linear_logprobs
from xpu_core_kernels._ops.losses.linear_cross_entropy import LinearCrossEntropyLoss, linear_cross_entropy
from xpu_core_kernels._ops.norms.gated import gated_rms_norm
from xpu_core_kernels._ops.norms.layer_norm import LayerNorm, layer_norm
from xpu_core_kernels._ops.norms.rms_norm import FusedAddRMSNorm, RMSNorm, fused_add_rms_norm, rms_norm

__all__ = [
    "GEGLUMLP",
    "CrossEntropyLoss",
    "FusedAddRMSNorm",
    "InputError",
    "InputTypeError",
    "LayerNorm",
    "LinearCrossEntropyLoss",
    "Logprobs",
    "PatchReport",
    "RMSNorm",
    "RoPE",
    "Softmax",
    "SwiGLUMLP",
    "UnsupportedError",
    "attention",
    "cross_entropy",
    "fused_add_rms_norm",
    "gated_rms_norm",
    "geglu",
    "layer_norm",
    "linear_4bit",
    "linear_cross_entropy",
    "linear_jsd",
    "linear_kl_div",
    "linear_logprobs",
    "moe",
    "patch",
    "relu_squared",
    "rms_norm",
    "rope",
    "softmax",
    "swiglu",
    "unpatch",
]

_old_pickles.register(globals())
