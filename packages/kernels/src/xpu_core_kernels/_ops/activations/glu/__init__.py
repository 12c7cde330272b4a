"""GEGLU and SwiGLU."""

from xpu_core_kernels._ops.activations.glu.mlp import GEGLUMLP, SwiGLUMLP
from xpu_core_kernels._ops.activations.glu.units import geglu, swiglu

__all__ = ["GEGLUMLP", "SwiGLUMLP", "geglu", "swiglu"]
