"""What the host passes for a matrix, given the way that a kernel moves its blocks."""

from enum import IntEnum
from typing import Any

from torch import Tensor

from xpu_core_kernels._ops.experts.moe.matmul.blocks import kernels


class Access(IntEnum):
    POINTERS = kernels.POINTERS.value
    BLOCK_IO = kernels.BLOCK_IO.value
    TMA = kernels.TMA.value


_ALIGNMENT = {Access.POINTERS: 1, Access.BLOCK_IO: 64, Access.TMA: 16}
#: The rows of a 2D block message lie less than 2**24 bytes apart. These keep a padded transpose within that.
_LONGEST_SIDE, _MOST_MATRICES = 2**22, 2**16


def allows(access: Access, tensor: Tensor) -> bool:
    """Whether `access` can move this matrix or stack, whose last stride is 1."""
    *stacked, height, width = tensor.shape
    places = tensor.data_ptr() | width * tensor.itemsize
    for stride in tensor.stride()[:-1]:
        places |= stride * tensor.itemsize if stride >= width else 1
    if access is Access.BLOCK_IO and (max(height, tensor.stride(-2)) > _LONGEST_SIDE or sum(stacked) > _MOST_MATRICES):
        return False
    return not places % _ALIGNMENT[access]


def sorted_matrix(matrix: Tensor, rows: int, columns: int, access: Access) -> Any:
    if access is not Access.TMA:
        return matrix
    from triton.tools.ragged_tma import create_ragged_descriptor

    return create_ragged_descriptor(matrix, [rows, columns])


def stack(matrices: Tensor, rows: int, columns: int, access: Access) -> Any:
    if access is not Access.TMA:
        return matrices
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(matrices, [1, rows, columns])
