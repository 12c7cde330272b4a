"""Checks a contender's outputs and gradients before it is timed."""

import torch
from cases import Case, Op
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


def _results(op: Op, inputs: list[Tensor]) -> list[Tensor]:
    outputs = outputs_of(op, inputs)
    kept = [each.detach().clone() for each in outputs]
    leaves = [each for each in inputs if each.requires_grad]
    return [*kept, *torch.autograd.grad(outputs, leaves, gradients_for(outputs))]


def errors(case: Case, contenders: dict[str, Op], device: str) -> dict[str, float]:
    """Each contender's worst error as a share of the allowed one: twice eager's against float64, plus one rounding."""
    wide = [
        each.detach().double().requires_grad_(each.requires_grad) if each.is_floating_point() else each
        for each in case.inputs(device)
    ]
    exact = _results(contenders["eager"], wide)
    del wide

    def distances(op: Op) -> list[float]:
        results = _results(op, case.inputs(device))
        return [(got - want).abs_().max().item() for got, want in zip(results, exact, strict=True)]

    rounding = [torch.finfo(torch.bfloat16).eps * each.abs().max().item() for each in exact]
    allowed = torch.tensor([2 * own + unit for own, unit in zip(distances(contenders["eager"]), rounding, strict=True)])
    shares = {name: (torch.tensor(distances(op)) / allowed).max().item() for name, op in contenders.items()}
    for name, share in shares.items():
        if name.startswith("ours") and not share <= 1:
            raise SystemExit(f"{case.name}: {name} is wrong, with {share:.2f} times the allowed error.")
    return shares
