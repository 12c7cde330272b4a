"""The experts for the few tokens of a decoding step. Nothing is sorted: each choice reads its own expert's weights."""

from torch import Tensor

from xpu_core_kernels._lib.activations import ACTIVATIONS
from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import ceil_div
from xpu_core_kernels._ops.experts.moe.few_tokens.kernels import moe_few_down, moe_few_up
from xpu_core_kernels._ops.linears import tiles
from xpu_core_kernels._ops.linears.weights import Matrix, is_aligned


def serves(gate_up: Tensor, down: Tensor, experts: Tensor) -> bool:
    """With more choices than experts, it is faster to sort them, so that each expert is read once."""
    is_few = len(experts) <= tiles.MAX_ROWS and 0 < experts.numel() <= len(gate_up)
    return is_few and gate_up.numel() > 0 and gate_up.is_contiguous() and down.is_contiguous()


def forward(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor, activation: str) -> Tensor:
    (count, hidden, inner), (tokens, k) = down.shape, experts.shape
    device, choices, experts = device_of(x), tokens * k, experts.contiguous()
    product, answers = down.new_empty((choices, inner)), x.new_empty((tokens, k, hidden))

    rows = gate_up.view(-1, hidden)
    gates, ups = (Matrix(rows[first:], inner, hidden) for first in (0, inner))
    aligned = is_aligned(gates, hidden)
    plan = tiles.plan_for(x, tiles.Problem(1, choices * 2 * inner, hidden, False, aligned, gated=True))
    tensors: tuple[object, ...] = x.to(gate_up.dtype).contiguous(), gates, ups, experts, product
    constants = ACTIVATIONS[activation].code, hidden, aligned, *plan.constants
    device.launch(moe_few_up, choices * ceil_div(inner, plan.outs), plan.tile, tensors, (choices, count, k), constants)

    downs = Matrix(down, hidden, inner)
    aligned = is_aligned(downs, inner)
    plan = tiles.plan_for(x, tiles.Problem(1, choices * hidden, inner, False, aligned, gated=False))
    tensors = product, downs, experts, weights.contiguous(), answers
    programs = choices * ceil_div(hidden, plan.outs)
    device.launch(moe_few_down, programs, plan.tile, tensors, (choices, count), (inner, aligned, *plan.constants))
    return answers.sum(1, dtype=x.dtype)
