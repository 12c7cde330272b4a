"""What all norms plan alike: how a weight is laid out for the kernels, and how the backward pass shares out rows."""

from torch import Tensor

from xpu_core_kernels._lib.device import Device, device_of
from xpu_core_kernels._lib.layout import ceil_div, dense, empty, padded_width
from xpu_core_kernels._lib.tiles import Tile
from xpu_core_kernels._ops.norms.kernels import shifted_copies


def aligned_parameter(vector: Tensor | None, ends: bool) -> Tensor | None:
    """A weight or a bias as the kernels read it: as it is, or with ENDS as eight copies, each shifted by one more."""
    if vector is None or not ends:
        return dense(vector)
    width = len(vector)
    copies = empty(vector, [8 * padded_width(width)], vector.dtype)
    # There is little to copy, so it is spread over as many lanes as can each move a word.
    tile = Tile(1, 128 * 4 // vector.itemsize, warps=4, whole_rows=False)
    programs = 8 * ceil_div(width, tile.columns)
    device_of(vector).launch(shifted_copies, programs, tile, (vector.contiguous(), copies), (width,), (tile.columns,))
    return copies


def row_shares(device: Device, tile: Tile, height: int, column_blocks: int, ends: bool, float32: bool) -> int:
    """Among how many programs the backward pass shares the rows of each block of columns.

    Each program leaves one row of partial sums for the parameters' gradients, so there are just enough to fill the
    device. With ENDS their number is a multiple of 8, so that all rows of a program are aligned alike. `float32` says
    that a parameter's gradient has that dtype.
    """
    step = 8 if ends else 1
    row_tiles = ceil_div(height, tile.rows * step) * step
    # A long running sum in one register loses digits that a float32 result would show.
    longest_sum = 16 if float32 else 1024
    wave = max(device.cores * tile.programs_per_core // column_blocks // step, 1) * step
    return min(row_tiles, wave * ceil_div(row_tiles, wave * longest_sum))
