"""Adapters that call the fused ops with arguments in the shapes that model code uses."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from xpu_core_kernels._hf.leaves import leaf, tracing
from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._ops.activations.glu import geglu, mlp, swiglu
from xpu_core_kernels._ops.embeddings.rope import rope as fused_rope
from xpu_core_kernels._ops.embeddings.rope import rope_of_private
from xpu_core_kernels._ops.norms.layer_norm import layer_norm as fused_layer_norm
from xpu_core_kernels._ops.norms.rms_norm import rms_norm as fused_rms_norm


def cast(x: Tensor, *sources: Tensor | torch.dtype | float) -> Tensor:
    dtypes = [each.dtype if isinstance(each, Tensor) else each for each in sources if not isinstance(each, int | float)]
    return x.to(functools.reduce(torch.promote_types, dtypes))


def gated_unit(a: Tensor, b: Tensor | float | None = None, *, activation: str) -> Tensor:
    """`activation(a) * b`. A trace cannot tell if `b` is a float tensor, so masks and numbers are handled here."""
    approximate: Literal["none", "tanh"] = "none" if activation == "gelu" else "tanh"
    if b is None or (isinstance(b, Tensor) and b.is_floating_point()):
        return swiglu(a, b) if activation == "silu" else geglu(a, b, approximate=approximate)
    return (functional.silu(a) if activation == "silu" else functional.gelu(a, approximate=approximate)) * b


def feed_forward(x: Tensor, gate: nn.Module, up: nn.Module | None, down: nn.Module, activation: str) -> Tensor:
    # A patched layer may offer an op for a whole block of its kind.
    if not is_compiling() and (as_block := getattr(type(gate).forward, "as_gated_block", None)):
        fused: Tensor | None = as_block(x, (gate, down) if up is None else (gate, up, down), activation)
        if fused is not None:
            return fused
    if is_compiling() or not tracing.is_on:
        return mlp.feed_forward(x, gate, up, down, activation)
    y: Tensor = down(leaf(gated_unit)(gate(x), None if up is None else up(x), activation=activation))
    return y


def layer_norm(
    x: Tensor, shape: Sequence[int] | None, weight: Tensor | None, bias: Tensor | None, eps: float = 1e-5
) -> Tensor:
    if shape is None or _dimensions("layer_norm", x, shape) == 1:
        return fused_layer_norm(x, weight, bias, eps)
    return fused_layer_norm(x.flatten(-len(shape)), _flat(weight), _flat(bias), eps).view(x.shape)


def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Tensor:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    rows = x.flatten(-_dimensions("rms_norm", x, shape))
    return fused_rms_norm(rows, _flat(weight), eps, casting_mode="gemma").view(x.shape)


def _dimensions(op: str, x: Tensor, shape: Sequence[int]) -> int:
    if x.shape[-len(shape) :] != tuple(shape):
        raise InputError(f"{op}: the input has shape {tuple(x.shape)}; pass one that ends in {tuple(shape)}.")
    return len(shape)


def _flat(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.flatten()


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, size: int | None, interleaved: bool) -> Tensor:
    """`cos` and `sin` broadcast against the first `size` elements of `x`, which may have any dimensions."""
    size = len(range(x.shape[-1])[:size]) if size is not None and size < 0 else min(size or x.shape[-1], x.shape[-1])
    if x.ndim > 4 or cos.shape != sin.shape or cos.ndim > x.ndim or cos.shape[-1] != size:
        shape = torch.broadcast_shapes(x.shape[:-1], cos.shape[:-1], sin.shape[:-1])
        rows = x.expand(*shape, -1).reshape(1, 1, -1, x.shape[-1])
        cos, sin = (each.expand(*shape, size).reshape(1, -1, size) for each in (cos, sin))
        return fused_rope(rows, rows[:, :0], cos, sin, interleaved=interleaved)[0].reshape(*shape, -1)
    extra = 4 - x.ndim
    x, cos, sin = (each[(None,) * (4 - each.ndim)] for each in (x, cos, sin))
    heads = next((dim for dim in (1, 2, 0) if cos.shape[dim] == 1), None)
    if heads is None:
        return rope(x[None], cos, sin, size=size, interleaved=interleaved)[0]
    x, cos, sin = (each.transpose(1, heads) for each in (x, cos, sin))
    rotated = fused_rope(x, x[:, :0], cos.squeeze(1), sin.squeeze(1), interleaved=interleaved)[0]
    return rotated.transpose(1, heads)[(0,) * extra]


def rope_both(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, is_private: bool = False, **options: Any
) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys in one launch if they are (batch, heads, tokens, size), or else in two.

    `is_private` says that nothing else can see their memory.
    """
    size = options["size"] or q.shape[-1]
    is_usual = q.ndim == k.ndim == cos.ndim == sin.ndim == 4 and cos.shape[1] == sin.shape[1] == 1
    if is_usual and cos.shape[3] == sin.shape[3] == size and q.shape[3] == k.shape[3]:
        rotate = rope_of_private if is_private else fused_rope
        return rotate(q, k, cos.squeeze(1), sin.squeeze(1), interleaved=options["interleaved"])
    return rope(q, cos, sin, **options), rope(k, cos, sin, **options)


def rope_by_angles(x: Tensor, cos: Tensor, sin: Tensor, *, from_pairs: bool) -> Tensor:
    """The tables have one entry for two elements. With `from_pairs`, neighbours go to the two halves of the result."""
    if from_pairs:
        x = x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
    return rope(x, torch.cat((cos, cos), -1), torch.cat((sin, sin), -1), size=None, interleaved=False)


def complex_rope(x: Tensor, turns: Tensor, start: int) -> Tensor:
    cos, sin = (each.repeat_interleave(2, -1) for each in torch.view_as_real(turns).unbind(-1))
    return torch.unflatten(rope(x, cos, sin, size=None, interleaved=True).to(x.dtype), -1, (-1, 2)).flatten(start)
