"""An expert's two projections for one choice of one token. `linears/kernels.py` explains the constants."""

import triton
import triton.language as tl

from xpu_core_kernels._lib.kernels import kernel
from xpu_core_kernels._ops.linears.kernels import gated, one_token_sums, weight_rows


@triton.jit
def _locate(experts_ptr, choices, height, OUTS: tl.constexpr):
    """This program's choice, its expert, and its rows of that expert's matrix with their mask.

    Programs that take the same rows are neighbours, so that tokens with one expert share its weights in the cache.
    """
    choice = (tl.program_id(0) % choices.to(tl.int32)).to(tl.int64)
    outs, inside = weight_rows(tl.program_id(0) // choices.to(tl.int32), height, OUTS)
    return choice, tl.load(experts_ptr + choice).to(tl.int64), outs, inside


@kernel
def moe_few_up(
    x_ptr,
    gates,
    ups,
    experts_ptr,
    y_ptr,
    choices: tl.int64,
    count: tl.int64,
    k: tl.int64,
    ACTIVATION: tl.constexpr,
    DEPTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    OUTS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    LANES: tl.constexpr,
):
    """`gates` and `ups` are the first expert's matrices. All experts are stored one after another."""
    choice, expert, outs, inside = _locate(experts_ptr, choices, gates.height, OUTS)
    y = tl.zeros((OUTS, 1), tl.float32)
    if (expert >= 0) & (expert < count):
        token = choice.to(tl.int32) // k.to(tl.int32)
        rows = expert * 2 * gates.height + outs
        sums = one_token_sums(
            x_ptr + token.to(tl.int64) * DEPTH, None, (gates, ups), 2, rows, DEPTH, STEP, STAGES, ALIGNED, LANES
        )
        y = gated(sums[0], sums[1], y_ptr, ACTIVATION)
    tl.store(y_ptr + choice * gates.height + outs, y.to(y_ptr.dtype.element_ty), mask=inside)


@kernel
def moe_few_down(
    x_ptr,
    downs,
    experts_ptr,
    weights_ptr,
    y_ptr,
    choices: tl.int64,
    count: tl.int64,
    DEPTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    OUTS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    LANES: tl.constexpr,
):
    """Writes each choice's weighted answer: zeros for the id `count`, and NaN for any other that is no expert's."""
    choice, expert, outs, inside = _locate(experts_ptr, choices, downs.height, OUTS)
    weight = tl.load(weights_ptr + choice).to(tl.float32)
    y = tl.zeros((OUTS, 1), tl.float32) + tl.where(expert == count, 0.0, float("nan"))
    if (expert >= 0) & (expert < count):
        rows = expert * downs.height + outs
        y = (
            weight
            * one_token_sums(x_ptr + choice * DEPTH, None, (downs,), 1, rows, DEPTH, STEP, STAGES, ALIGNED, LANES)[0]
        )
    tl.store(y_ptr + choice * downs.height + outs, y.to(y_ptr.dtype.element_ty), mask=inside)
