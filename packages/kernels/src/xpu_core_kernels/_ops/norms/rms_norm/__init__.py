"""RMSNorm, alone and after a residual add."""

from functools import partial
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor, nn

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.checks import check_float, check_vector, common_shape, last_size, number, promoted
from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._lib.layout import dense
from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._lib.sharding import has_dtensor, on_shards
from xpu_core_kernels._lib.shortcuts import with_shortcuts
from xpu_core_kernels._ops.norms.rms_norm.operators import Options, add_and_normalise, normalise

CastingMode = Literal["llama", "gemma", "none"]


@public
def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: CastingMode = "llama",
    *,
    in_place: bool = False,
) -> Tensor:
    """`x * rsqrt(mean(x**2) + eps) * (offset + weight)` over the last dimension.

    Args:
        x: Any shape with at least one dimension.
        weight: One entry per column, or None for no scaling.
        eps: Added to the mean square.
        offset: Added to the weight. Gemma uses 1.
        casting_mode: Sums are always taken in float32. "llama" rounds to the dtype of `x` before it applies the weight,
            "gemma" after. "none" rounds once, to the dtype that `x * weight` has.
        in_place: Let the backward pass overwrite the incoming gradient, which nothing else may then need.
    """
    return _rms_norm(x, weight, eps, offset, casting_mode, in_place)


@with_shortcuts(tensors=2)
def _rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, casting_mode: CastingMode, in_place: bool
) -> Tensor:
    if has_dtensor(x, weight):
        local = partial(rms_norm, eps=eps, offset=offset, casting_mode=casting_mode, in_place=in_place)
        return on_shards("rms_norm", local, ".", (x, "."), (weight, "."))
    check_float("rms_norm", "x", x)
    check_vector("rms_norm", "weight", weight, last_size("rms_norm", "x", x), x)
    dtype, round_first = _casting("rms_norm", casting_mode, x, x.dtype, weight)
    eps, offset = number("rms_norm", "eps", eps), number("rms_norm", "offset", offset)
    return normalise(x, weight, Options(eps, offset, round_first, dtype, in_place))


@public
def fused_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: CastingMode = "llama",
    *,
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(x + residual, ...), x + residual)` in one pass. The other arguments are those of `rms_norm`."""
    return _fused_add_rms_norm(x, residual, weight, eps, offset, casting_mode, in_place)


@with_shortcuts(tensors=3)
def _fused_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    casting_mode: CastingMode,
    in_place: bool,
) -> tuple[Tensor, Tensor]:
    op = "fused_add_rms_norm"
    if has_dtensor(x, residual, weight):
        local = partial(fused_add_rms_norm, eps=eps, offset=offset, casting_mode=casting_mode, in_place=in_place)
        return on_shards(op, local, ".", (x, "."), (residual, "."), (weight, "."))
    check_float(op, "x", x)
    check_float(op, "residual", residual, x)
    sum_dtype = promoted(x, residual)
    if x.shape != residual.shape:
        shape = common_shape(op, "x and residual", x.shape, residual.shape)
        x, residual = x.expand(shape), residual.expand(shape)
    check_vector(op, "weight", weight, last_size(op, "x", x), x)
    dtype, round_first = _casting(op, casting_mode, x, sum_dtype, weight)
    eps, offset = number(op, "eps", eps), number(op, "offset", offset)
    return add_and_normalise(x, residual, weight, sum_dtype, Options(eps, offset, round_first, dtype, in_place))


class FusedNorm(NamedTuple):
    """An RMS norm as the argument of another op's kernel."""

    weight_ptr: Tensor | None
    eps: float
    offset: float


class Norm(NamedTuple):
    """The arguments of `rms_norm`, for an op that fuses it. A fused norm is not rounded, whatever the casting mode."""

    weight: Tensor | None
    eps: float
    offset: float = 0.0
    casting_mode: str = "llama"

    def checked(self, op: str, x: Tensor) -> "Norm":
        check_vector(op, "the norm's weight", self.weight, x.shape[-1], x)
        _casting(op, self.casting_mode, x, x.dtype, self.weight)
        return Norm(self.weight, number(op, "eps", self.eps), number(op, "offset", self.offset), self.casting_mode)

    def keeps_dtype(self, x: Tensor) -> bool:
        return _casting("rms_norm", self.casting_mode, x, x.dtype, self.weight)[0] == x.dtype

    def as_argument(self) -> FusedNorm:
        return FusedNorm(dense(self.weight), self.eps, self.offset)

    def apply(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, self.offset, cast(CastingMode, self.casting_mode))

    def formula(self, x: Tensor) -> Tensor:
        return _rms_norm_formula(x, self.weight, self.eps, self.offset, self.casting_mode)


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


@public
class RMSNorm(_RMSNormBase):
    """`rms_norm` with a learnt `weight`."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, self.eps, self.offset, self.casting_mode, in_place=self.in_place)


@public
class FusedAddRMSNorm(_RMSNormBase):
    """`fused_add_rms_norm` with a learnt `weight`."""

    def forward(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return fused_add_rms_norm(
            hidden_states, residual, self.weight, self.eps, self.offset, self.casting_mode, in_place=self.in_place
        )


@formula_of("rms_norm")
def _rms_norm_formula(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, offset: float = 0.0, casting_mode: str = "llama"
) -> Tensor:
    wide = x if casting_mode == "none" else x.to(torch.promote_types(x.dtype, torch.float32))
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    if casting_mode == "llama":
        normed = normed.to(x.dtype)
    if weight is not None:
        scale = weight.to(wide.dtype) if casting_mode == "gemma" else weight
        normed = normed * (offset + scale if offset else scale)
    return normed.to(x.dtype) if casting_mode == "gemma" else normed


@formula_of("fused_add_rms_norm")
def _fused_add_rms_norm_formula(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: str = "llama",
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_norm_formula(total, weight, eps, offset, casting_mode), total


def _casting(op: str, mode: str, x: Tensor, dtype: torch.dtype, weight: Tensor | None) -> tuple[torch.dtype, bool]:
    """The result's dtype for an input of `dtype`, and whether to round before the weight is applied."""
    weighted = dtype if weight is None or weight.dtype == dtype else torch.float32
    if mode == "llama":
        return weighted, weight is not None and dtype != torch.float32
    if mode == "gemma":
        return dtype, False
    if mode == "none":
        return torch.float32 if autocast.widens(x) else weighted, False
    raise InputError(f'{op}: casting_mode is {mode!r}; use "llama", "gemma" or "none".')
