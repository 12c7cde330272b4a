"""Replacements for TRL's autograd functions.

Each constructor runs TRL's function on a small problem, and raises unless the result matches our formula.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xpu_core_kernels._hf.labels import checked_labels
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.warn import warn_once
from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.checks import FLOATS
from xpu_core_kernels._lib.public import FORMULAS
from xpu_core_kernels._ops.losses.distributions.launch import PLAIN, SQUARES, TOTAL, Softmax
from xpu_core_kernels._ops.losses.distributions.operator import Model, score
from xpu_core_kernels._ops.losses.head import Head

_IGNORED = -100
_EXTRAS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


class Logprobs:
    def __init__(self, stock: Any, low_memory: bool) -> None:
        self._stock, self._low_memory = stock, low_memory
        x, weight, bias = _small_head(4)
        z = 3.0 * torch.tanh(0.5 * functional.linear(x, weight, bias) / 3.0) / 2.0
        p, target = z.softmax(-1), z.argsort(-1).diagonal(2)
        log_p = p.log()
        expected = [log_p.gather(1, target[:, None])[:, 0], -(p * log_p).sum(-1), (p * p).sum(-1).log(), z.mean(-1)]
        given = (x, weight, bias, target, 2.0, 8, 3.0, 0.5, _EXTRAS, None, None)
        _require_alike(stock, self, given, (*expected, z.argmax(-1) == target, None))

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None,
        logit_scale: float,
        outputs: Sequence[str],
        support_ids: Tensor | None,
        score_ids: Tensor | None,
    ) -> Any:
        head, softcap = Head(hidden, weight, bias), final_logit_softcapping
        has_ids = support_ids is not None or score_ids is not None
        if (
            obstacle := "the trainer asks for a set of tokens at each place"
            if has_ids
            else _obstacle(head, logit_scale)
        ):
            warn_once(self._stock, f"TRL's own log-probabilities run, because {obstacle}.")
            rest = (temperature, chunk_size, softcap, logit_scale, outputs, support_ids, score_ids)
            return self._stock.apply(*head, targets, *rest)
        model, classes = _model(head, temperature, softcap, logit_scale), len(weight)
        targets, nan_if_bad = checked_labels(targets, classes, _IGNORED)
        moments = "log_sum_sq_probs" in outputs or "mean_logits" in outputs
        logprobs, entropy, predicted, sums = score(
            model, targets, _IGNORED, moments=moments, low_memory=self._low_memory
        )
        return (
            logprobs + nan_if_bad,
            entropy if "entropy" in outputs else None,
            sums[:, SQUARES].log() - 2 * sums[:, TOTAL].log() if "log_sum_sq_probs" in outputs else None,
            sums[:, PLAIN] * (model.softmax.sharpness / classes) if "mean_logits" in outputs else None,
            predicted == targets if "is_top1" in outputs else None,
            None,
        )


class Divergence:
    def __init__(self, stock: Any, low_memory: bool) -> None:
        self._stock, self._low_memory = stock, low_memory
        (x, weight, bias), (y, other, other_bias) = student, teacher = _small_head(4), _small_head(6)
        options = {"bias": bias / 2, "temperature": 2.0, "softcap": 3.0}
        teachers = {"teacher_bias": other_bias * 2, "teacher_softcap": 5.0, "beta": 0.25, "reduction": "none"}
        divergence = FORMULAS["linear_jsd"](x / 2, weight, y * 2, other, **options, **teachers)
        entropy = FORMULAS["linear_logprobs"](x / 2, weight, x.new_zeros(len(x), dtype=torch.int64), **options).entropy
        _require_alike(stock, self, (*student, *teacher, 0.25, 2.0, 0.5, 3.0, 2.0, 5.0), (divergence, entropy))

    def apply(
        self,
        student_hidden: Tensor,
        student_weight: Tensor,
        student_bias: Tensor | None,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        beta: float,
        temperature: float,
        student_logit_scale: float,
        student_final_logit_softcapping: float | None,
        teacher_logit_scale: float,
        teacher_final_logit_softcapping: float | None,
    ) -> Any:
        head, cap = Head(student_hidden, student_weight, student_bias), student_final_logit_softcapping
        other, other_cap = Head(teacher_hidden, teacher_weight, teacher_bias), teacher_final_logit_softcapping
        obstacle = _obstacle(head, student_logit_scale) or _obstacle(other, teacher_logit_scale)
        if obstacle := "the teacher has another vocabulary" if len(other.weight) != len(head.weight) else obstacle:
            warn_once(self._stock, f"TRL's own divergence runs, because {obstacle}.")
            rest = (student_logit_scale, cap, teacher_logit_scale, other_cap)
            return self._stock.apply(*head, *other, beta, temperature, *rest)
        student = _model(head, temperature, cap, student_logit_scale)
        teacher = _model(other, temperature, other_cap, teacher_logit_scale)
        counted = head.x.new_zeros(len(head.x), dtype=torch.int64)
        return score(student, counted, _IGNORED, teacher, float(beta), low_memory=self._low_memory)[:2]


def _obstacle(head: Head, scale: float) -> str | None:
    if hasattr(head.weight, "ds_id"):
        return "DeepSpeed shards the head"
    if head.x.dtype not in FLOATS or head.weight.dtype not in FLOATS:
        return f"the head is {head.weight.dtype} and its input {head.x.dtype}"
    return None if scale > 0 else f"the model scales its logits by {scale}"


def _model(head: Head, temperature: float, softcap: float | None, scale: float) -> Model:
    """`softcap * tanh(scale * z / softcap)` is `scale` times `z` under a cap of `softcap / scale`."""
    x = autocast.operand(head.x)
    return Model(head._replace(x=x.contiguous()), Softmax(scale / temperature, (softcap or 0.0) / scale))


def _small_head(hidden: int) -> tuple[Tensor, Tensor, Tensor]:
    """Three tokens and five classes, without random numbers."""
    values = torch.arange(9 * hidden, dtype=torch.float32, device="cpu").square().sin().view(9, hidden)
    return values[:3], values[3:8], values[:5, 0].cos()


def _require_alike(stock: Any, ours: Any, given: tuple[Any, ...], expected: tuple[Tensor | None, ...]) -> None:
    unknown = UnprovenError(f"this release of TRL has a {stock.__name__} that xpu-core does not know")
    if list(inspect.signature(stock.forward).parameters)[1:] != list(inspect.signature(ours.apply).parameters):
        raise unknown
    try:
        torch.testing.assert_close(stock.apply(*given), expected, atol=1e-4, rtol=1e-4)
    except (AssertionError, TypeError) as error:
        raise unknown from error
