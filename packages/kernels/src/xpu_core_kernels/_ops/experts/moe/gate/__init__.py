"""The gated unit between the two projections. Its input is a sorted matrix whose rows hold the gate and then up."""

from torch import Tensor

from xpu_core_kernels._lib.activations import ACTIVATIONS
from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import ceil_div, dense
from xpu_core_kernels._lib.tiles import Budget, Tiling
from xpu_core_kernels._ops.experts.moe.gate.kernels import moe_gate_backward, moe_gate_forward
from xpu_core_kernels._ops.experts.moe.routing import Order, expert_count

_GATE = Tiling(cuda=lambda gpu: [Budget(8, 1, 4, min_columns=256)], intel=lambda gpu: gpu.single_rows(2, 8))


def forward(projected: Tensor, bounds: Tensor, activation: str) -> Tensor:
    height, width = projected.shape[0], projected.shape[1] // 2
    product = projected.new_empty((height, width))
    if product.numel():
        device, vector = device_of(projected), 1 if width % 8 else 8
        tile = device.tile(_GATE, width, projected.itemsize, vector)
        blocks = ceil_div(width, tile.columns)
        tensors, scalars = (dense(projected), product, bounds), (expert_count(bounds), width, blocks)
        constants = ACTIVATIONS[activation].code, tile.columns, vector
        device.launch(moe_gate_forward, height * blocks, tile, tensors, scalars, constants)
    return product


def backward(
    dproduct: Tensor | None,
    projected: Tensor,
    weights: Tensor,
    order: Order,
    activation: str,
    dprojected: Tensor | None,
    dweights: Tensor | None,
    product: Tensor | None,
) -> None:
    """Fill those of the last three that are given. The first two need `dproduct`, which `product` may overwrite.

    `dproduct` comes without the weights, and `product` leaves with them. So no expert's answer needs to be saved.
    """
    height, width = projected.shape[0], projected.shape[1] // 2
    if not projected.numel():
        if dweights is not None:
            dweights.zero_()
        return
    device, vector = device_of(projected), 1 if width % 8 else 8
    tile = device.tile(_GATE, width, projected.itemsize, vector)
    tensors = dproduct, dense(projected), dense(weights), *order, dprojected, dweights, product
    constants = ACTIVATIONS[activation].code, tile.columns, vector
    device.launch(moe_gate_backward, height, tile, tensors, (expert_count(order.bounds), width), constants)
