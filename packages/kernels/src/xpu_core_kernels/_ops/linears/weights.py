"""A linear layer's weight, dense or in bitsandbytes' 4-bit format, and the form in which a kernel takes it.

In that format, the matrix is flattened and each element is an index into a table of 16 values. A byte holds two, the
first in its high half. Each block of elements has a scale. Nested scales are themselves 8-bit indices into a table,
with a scale for each block of them and one offset for all.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.checks import check_tensor
from xpu_core_kernels._lib.errors import InputError, InputTypeError, UnsupportedError
from xpu_core_kernels._lib.layout import ceil_div, with_dense_rows

CHUNK = 32
"""The 4-bit weights in 16 bytes. No block is smaller, so they share a scale."""


class NestedScales(NamedTuple):
    table: Tensor
    scales: Tensor
    offset: Tensor
    block: int


class Weight4bit(NamedTuple):
    """A matrix of `height` rows and `depth` columns. All tensors are views of bitsandbytes' own."""

    packed: Tensor
    height: int
    depth: int
    table: Tensor
    scales: Tensor
    block: int
    nested: NestedScales | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.depth

    @classmethod
    def of(cls, packed: Tensor, quant_state: Any) -> "Weight4bit":
        """From what `bitsandbytes.functional.quantize_4bit` returns, or a `Params4bit` and its `quant_state`."""
        op = "linear_4bit"
        check_tensor(op, "the packed weight", packed)
        packed = packed.data  # A Params4bit is a subclass of Tensor, on which every call is slow.
        if getattr(quant_state, "quant_type", None) not in ("nf4", "fp4") or len(quant_state.shape) != 2:
            raise InputTypeError(
                f"{op}: quant_state is not bitsandbytes' QuantState of a matrix in NF4 or FP4; pass one."
            )
        if getattr(quant_state, "packing_format_for_cpu", False):
            raise UnsupportedError(f"{op}: bitsandbytes has repacked this weight for its CPU kernel; load it again.")
        (height, depth), block, nested = quant_state.shape, quant_state.blocksize, None
        blocks = _block_count(height * depth, block)
        if quant_state.nested:
            inner = quant_state.state2
            table = _checked("the nested code", inner.code, torch.float32, 256, packed)
            count = _block_count(blocks, inner.blocksize)
            scales = _checked("the nested absmax", inner.absmax, torch.float32, count, packed)
            nested = NestedScales(
                table, scales, _checked("offset", quant_state.offset, torch.float32, 1, packed), inner.blocksize
            )
        data = packed.reshape(-1).view(torch.uint8)  # For FSDP, the bytes may be stored under another dtype.
        return cls(
            _checked("the packed weight", data, torch.uint8, ceil_div(height * depth, 2), packed),
            height,
            depth,
            _checked("code", quant_state.code, torch.float32, 16, packed),
            _checked("absmax", quant_state.absmax, torch.uint8 if nested else torch.float32, blocks, packed),
            block,
            nested,
        )

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """The whole matrix, by PyTorch's ops: the formula that the kernels are held to."""
        scales, count = self.scales, self.height * self.depth
        if (nested := self.nested) is not None:
            scales = nested.table[scales.long()] * nested.scales.repeat_interleave(nested.block)[: len(scales)]
            scales = scales + nested.offset
        indices = torch.stack([self.packed >> 4, self.packed & 15], 1).flatten()[:count]
        values = self.table[indices.long()].to(torch.promote_types(dtype, torch.float32))
        return (values * scales.repeat_interleave(self.block)[:count]).view(self.shape).to(dtype)


def _block_count(elements: int, block: int) -> int:
    if block < CHUNK or block & (block - 1):
        raise InputError(f"linear_4bit: the block size is {block}; quantize with a power of two from {CHUNK} on.")
    return ceil_div(elements, block)


def _checked(name: str, value: Tensor, dtype: torch.dtype, count: int, packed: Tensor) -> Tensor:
    """A part of a 4-bit weight as a vector. The kernels trust its length, so a wrong one must not reach them."""
    check_tensor("linear_4bit", name, value, packed)
    if value.dtype != dtype or value.numel() != count:
        raise InputError(
            f"linear_4bit: {name} has {value.numel()} elements of {value.dtype}, but this quant_state needs {count} of "
            f"{dtype}; pass a whole weight with its own quant_state."
        )
    return value if value.ndim == 1 and value.is_contiguous() else value.contiguous().view(-1)


class Matrix(NamedTuple):
    """A weight as a kernel's argument. A dense one has only the first three members."""

    ptr: Tensor
    height: int
    stride: int | None
    table_ptr: Tensor | None = None
    scales_ptr: Tensor | None = None
    block_bits: int | None = None
    nested_table_ptr: Tensor | None = None
    nested_scales_ptr: Tensor | None = None
    offset_ptr: Tensor | None = None
    nested_block_bits: int | None = None


def as_argument(weight: Tensor | Weight4bit) -> Matrix:
    """A dense weight is copied only if its rows are not contiguous."""
    if isinstance(weight, Tensor):
        weight = with_dense_rows(weight)
        return Matrix(weight, weight.shape[-2], weight.stride(-2))
    matrix = Matrix(weight.packed, weight.height, None, weight.table, weight.scales, weight.block.bit_length() - 1)
    if (nested := weight.nested) is None:
        return matrix
    return matrix._replace(
        nested_table_ptr=nested.table,
        nested_scales_ptr=nested.scales,
        offset_ptr=nested.offset,
        nested_block_bits=nested.block.bit_length() - 1,
    )


def is_aligned(matrix: Matrix, depth: int) -> bool:
    """Whether a kernel may read its rows 16 bytes at a time. It then counts the chunks of 4-bit ones in 32 bits."""
    if matrix.stride is not None:
        return (depth | matrix.stride) % 8 == 0
    return depth % CHUNK == 0 and matrix.ptr.data_ptr() % 16 == 0 and matrix.height * depth < 2**33
