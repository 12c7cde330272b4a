"""The one operator behind `linear_logprobs`, `linear_kl_div` and `linear_jsd`, and the checks of its arguments."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.checks import check_float, check_vector, last_size, number
from xpu_core_kernels._lib.errors import InputError, InputTypeError
from xpu_core_kernels._lib.layout import as_matrix
from xpu_core_kernels._lib.operator import define, is_plain
from xpu_core_kernels._lib.sharding import Vocabulary
from xpu_core_kernels._ops.losses.distributions import launch, passes
from xpu_core_kernels._ops.losses.distributions.launch import Objective, Rows, Softmax
from xpu_core_kernels._ops.losses.distributions.passes import Head, Slopes
from xpu_core_kernels._ops.losses.linear_cross_entropy import most_kept


class Model(NamedTuple):
    """A head, and how its logits become a distribution."""

    head: Head
    softmax: Softmax


class Scores(NamedTuple):
    """One entry for each token. An ignored one has zeros, and the class -1."""

    value: Tensor
    """The target's log-probability, or the divergence from the teacher."""
    entropy: Tensor
    predicted: Tensor
    summary: Tensor


def checked_model(
    op: str, head: Head, temperature: float, softcap: float | None, prefix: str = "", like: Tensor | None = None
) -> Model:
    """Check one head's arguments, whose names start with `prefix`, and flatten its hidden states."""
    x, weight, bias = head
    check_float(op, f"{prefix}x", x, like)
    check_float(op, f"{prefix}weight", weight, x)
    hidden = last_size(op, f"{prefix}x", x)
    if weight.dim() != 2 or weight.shape[1] != hidden or weight.shape[0] == 0:
        raise InputError(
            f"{op}: {prefix}weight has shape {tuple(weight.shape)} and {prefix}x has {tuple(x.shape)}; "
            f"pass {prefix}x first, then a weight of shape (classes, {hidden}), with at least one class."
        )
    check_vector(op, f"{prefix}bias", bias, weight.shape[0], x)
    if autocast.is_on(x):
        x = autocast.operand(x)
    else:
        for name, tensor in (("weight", weight), ("bias", bias)):
            if tensor is not None and tensor.dtype != x.dtype:
                raise InputTypeError(
                    f"{op}: {prefix}{name} is {tensor.dtype} but {prefix}x is {x.dtype}; convert one, or use autocast."
                )
    cap = 0.0 if softcap is None else _positive(op, f"{prefix}softcap", softcap)
    # cuBLAS reads out of bounds when rows lie 2**30 elements apart.
    x = as_matrix(x).contiguous()
    return Model(Head(x, weight, bias), Softmax(1.0 / _positive(op, "temperature", temperature), cap))


def _positive(op: str, name: str, value: float) -> float:
    value = number(op, name, value)
    if not 0.0 < value < math.inf:
        raise InputError(f"{op}: {name} is {value}; pass a positive finite value.")
    return value


def score(
    student: Model,
    target: Tensor,
    ignore_index: int,
    teacher: Model | None = None,
    beta: float = 0.0,
    *,
    moments: bool = False,
    low_memory: bool = False,
    vocabulary: Vocabulary | None = None,
) -> Scores:
    """For a vector of int64 targets. With `moments`, all of the summary is filled in."""
    x, weight, bias = student.head
    has_slopes = torch.is_grad_enabled() and x.dtype != torch.float16
    for_x, for_weight = has_slopes and x.requires_grad, has_slopes and weight.requires_grad
    keep = most_kept(x, weight) if for_weight and not low_memory else 0
    # A compiled graph may not reuse a saved tensor as an output, so only eager mode borrows.
    borrow = for_weight and is_plain(x, weight, bias) and x.shape[0] * weight.shape[0] > keep
    fixed = [None if each is None else each.detach() for each in (teacher.head if teacher else (None, None, None))]
    softmaxes = (*student.softmax, *(teacher or student).softmax)
    tensors: Any = (x, weight, bias, *fixed, target.contiguous())
    options = (ignore_index, *softmaxes, beta, *(vocabulary or (0, weight.shape[0], "")), moments, for_x, keep, borrow)
    value, entropy, predicted, summary = _operator(*tensors, *options)[:4]
    return Scores(value, entropy, predicted, summary)


def _problem(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Head, Head | None, Tensor, Objective]:
    """From the arguments that both operators start with."""
    teacher, (target, ignore_index), softmaxes, beta = Head(*rest[:3]), rest[3:5], rest[5:9], rest[9]
    has_teacher = rest[0] is not None
    pair = Softmax(*softmaxes[:2]), Softmax(*softmaxes[2:]) if has_teacher else None
    first_class, classes, group = rest[10:13]
    objective = Objective(classes, ignore_index, *pair, beta, first_class, group)
    return Head(x, weight, bias), teacher if has_teacher else None, target, objective


def _stores(x: Tensor, weight: Tensor, has_teacher: bool, for_x: bool, keep: int, borrow: bool) -> list[Tensor]:
    """Room for `Rows` without the target, and for `Slopes`."""
    height = x.shape[0]
    widths = (launch.FIELDS, launch.FIELDS, 2) if has_teacher else (launch.FIELDS, 0, 0)
    shapes = (x.shape if for_x else 0, weight.shape if borrow else 0, torch.sym_min(height * weight.shape[0], keep))
    return [x.new_empty((height, width), dtype=torch.float32) for width in widths] + [x.new_empty(s) for s in shapes]


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None, teacher_x: Tensor | None, *rest: Any) -> Any:
    vectors = [x.new_empty(x.shape[0], dtype=dtype) for dtype in (torch.float32, torch.float32, torch.int64)]
    return (*vectors, *_stores(x, weight, teacher_x is not None, *rest[-3:]))


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher_x: Tensor | None,
    teacher_weight: Tensor | None,
    teacher_bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    sharpness: float,
    softcap: float,
    teacher_sharpness: float,
    teacher_softcap: float,
    beta: float,
    first_class: int,
    classes: int,
    group: str,
    moments: bool,
    for_x: bool,
    keep: int,
    borrow: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    tensors = (teacher_x, teacher_weight, teacher_bias, target)
    options = (ignore_index, sharpness, softcap, teacher_sharpness, teacher_softcap, beta, first_class, classes, group)
    student, teacher, _, objective = _problem(x, weight, bias, *tensors, *options)
    stores = _stores(x, weight, teacher is not None, for_x, keep, borrow)
    rows, slopes = Rows(target, *stores[:3]), Slopes(*stores[3:])
    passes.forward(student, teacher, rows, objective, moments, slopes)
    predicted = rows.summary.view(torch.int32)[:, launch.PREDICTED].long().masked_fill_(target == ignore_index, -1)
    return (*passes.results(rows, objective), predicted, *rows[1:], *slopes)


def _allocate_gradients(dvalue: Tensor, dentropy: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    x, weight = rest[5:7]
    shapes = (x.shape, weight.shape, weight.shape[:1])
    return tuple(x.new_empty(shape if wanted else 0) for shape, wanted in zip(shapes, rest[-1], strict=True))


def _gradients(
    dvalue: Tensor,
    dentropy: Tensor | None,
    summary: Tensor,
    teacher_summary: Tensor,
    terms: Tensor,
    x_slopes: Tensor,
    kept: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher_x: Tensor | None,
    teacher_weight: Tensor | None,
    teacher_bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    sharpness: float,
    softcap: float,
    teacher_sharpness: float,
    teacher_softcap: float,
    beta: float,
    first_class: int,
    classes: int,
    group: str,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    tensors = (teacher_x, teacher_weight, teacher_bias, target)
    options = (ignore_index, sharpness, softcap, teacher_sharpness, teacher_softcap, beta, first_class, classes, group)
    student, teacher, _, objective = _problem(x, weight, bias, *tensors, *options)
    rows, slopes = Rows(target, summary, teacher_summary, terms), Slopes(x_slopes, x.new_empty(0), kept)
    return passes.backward(dvalue, dentropy, student, teacher, rows, objective, slopes, wanted)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *known, borrowed, kept = output[3:]
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*known, kept, *inputs[:7])
    ctx.options, ctx.has_borrowed = inputs[7:-4], inputs[-1]
    ctx.borrowed = borrowed if ctx.has_borrowed else None


def _backward(ctx: Any, dvalue: Tensor | None, dentropy: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    summary, teacher_summary, terms, x_slopes, kept, *tensors = ctx.saved_tensors
    known, wanted = (summary, teacher_summary, terms), list(ctx.needs_input_grad[:3])
    dvalue = summary.new_zeros(summary.shape[0]) if dvalue is None else dvalue
    borrowed, ctx.borrowed = ctx.borrowed, None
    if borrowed is not None and is_plain(dvalue, dentropy):
        student, teacher, target, objective = _problem(*tensors, *ctx.options)
        rows, slopes = Rows(target, *known), Slopes(x_slopes, borrowed, kept)
        grads = passes.backward(dvalue, dentropy, student, teacher, rows, objective, slopes, wanted)
    else:
        # After borrowing, `kept` holds other chunks than it would alone, so a second backward pass starts afresh.
        kept = kept[:0] if ctx.has_borrowed else kept
        grads = _gradients_op(dvalue, dentropy, *known, x_slopes, kept, *tensors, *ctx.options, wanted)
    return tuple(grad if want else None for grad, want in zip(grads, wanted, strict=True))


_gradients_op: Any = define("linear_distribution_backward", _gradients, _allocate_gradients, 14)
_operator: Any = define("linear_distribution", _forward, _allocate, 7, _save, _backward)
