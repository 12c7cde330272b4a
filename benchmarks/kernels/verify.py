"""Checks a contender's outputs and gradients before it is timed."""

import torch
from cases import Case, Op
from measure import Step
from torch import Tensor


def outputs_of(op: Op, inputs: list[Tensor]) -> tuple[Tensor, ...]:
    outputs = op(*inputs)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def gradients_for(outputs: tuple[Tensor, ...]) -> list[Tensor]:
    """Incoming gradients, laid out like the outputs: 1 for a loss, otherwise the same random values on every call."""
    torch.manual_seed(1)
    return [
        torch.empty_like(each).copy_(torch.randn(each.shape, device=each.device).bfloat16() if each.dim() else 1)
        for each in outputs
    ]


def step(case: Case, op: Op, device: str) -> Step:
    """Forward plus backward, on inputs of its own."""
    inputs = case.inputs(device)
    leaves = [each for each in inputs if each.requires_grad]
    grads = gradients_for(outputs_of(op, inputs))
    return lambda: torch.autograd.grad(outputs_of(op, inputs), leaves, grads)


def _results(op: Op, inputs: list[Tensor]) -> list[Tensor]:
    outputs = outputs_of(op, inputs)
    kept = [each.detach().clone() for each in outputs]
    leaves = [each for each in inputs if each.requires_grad]
    return [*kept, *torch.autograd.grad(outputs, leaves, gradients_for(outputs))]


def errors(case: Case, contenders: dict[str, Op], device: str) -> dict[str, float]:
    """Each one's worst error against float64, as a share of what is allowed: twice the formula's, plus one rounding."""
    wide = [
        each.detach().double().requires_grad_(each.requires_grad) if each.is_floating_point() else each
        for each in case.inputs(device)
    ]
    formula = case.formula_and_ours()[0]
    exact = _results(formula, wide)
    del wide

    def distances(op: Op) -> list[float]:
        results = _results(op, case.inputs(device))
        return [(got - want).abs_().max().item() for got, want in zip(results, exact, strict=True)]

    rounding = [torch.finfo(case.dtype).eps * each.abs().max().item() for each in exact]
    allowed = torch.tensor([2 * own + unit for own, unit in zip(distances(formula), rounding, strict=True)])
    return {name: (torch.tensor(distances(op)) / allowed).max().item() for name, op in contenders.items()}


def wrong(errors_by_case: dict[str, dict[str, float]]) -> list[str]:
    return [
        f"{case}: {name} is wrong, with {share:.2f} times the allowed error."
        for case, shares in errors_by_case.items()
        for name, share in shares.items()
        if name.startswith("ours") and not share <= 1
    ]
