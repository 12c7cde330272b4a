"""The DPO, GRPO and JSD losses from hidden states, forward plus backward, beside Liger's with its defaults."""

import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

import measure
import torch
from torch import Tensor

from xpu_core_kernels import linear_jsd

SEQUENCES, LENGTH, HIDDEN, CLASSES = 8, 1024, 4096, 151936
ours = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "preference_losses.py")))
Loss = Callable[[], Tensor]


def _losses(x: Tensor, head: Tensor, other_x: Tensor, other_head: Tensor) -> dict[str, dict[str, Loss]]:
    """The other model is DPO's reference, and the teacher. GRPO has its reference's scores from before, as in TRL."""
    from liger_kernel import chunked_loss as liger

    target = torch.randint(CLASSES, (SEQUENCES, LENGTH), device=x.device)
    counted, advantages = torch.ones_like(target), torch.randn(SEQUENCES, device=x.device)

    def score(x: Tensor, head: Tensor) -> object:
        return ours.Scored(ours.linear_logprobs(x, head, target).logprobs, counted)

    earlier = score(other_x, other_head)
    known = {"ref_per_token_logps": earlier.logprobs, "old_per_token_logps": earlier.logprobs}
    dpo, grpo = liger.LigerFusedLinearDPOLoss(), liger.LigerFusedLinearGRPOLoss(loss_type="grpo")
    jsd = liger.LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0)

    def our_dpo() -> Tensor:
        reference = score(other_x, other_head)
        return ours.dpo(score(x, head), reference)

    return {
        "DPO": {"ours": our_dpo, "Liger": lambda: dpo(head, x, target, None, other_x, other_head)[0]},
        "GRPO": {
            "ours": lambda: ours.grpo(score(x, head), earlier, earlier, advantages),
            "Liger": lambda: grpo(x, head, target, counted, advantages, **known)[0],
        },
        "JSD": {
            "ours": lambda: linear_jsd(x, head, other_x, other_head),
            "Liger": lambda: jsd(x.flatten(0, 1), head, other_x.flatten(0, 1), other_head, target.flatten()),
        },
    }


def run(device: str) -> Iterator[tuple[str, dict[str, dict[str, float]]]]:
    """Memory is the peak beyond the inputs."""
    torch.manual_seed(0)
    x = torch.randn(SEQUENCES, LENGTH, HIDDEN, device=device, dtype=torch.bfloat16)
    head = torch.randn(CLASSES, HIDDEN, device=device, dtype=torch.bfloat16) * HIDDEN**-0.5
    other = x + 0.3 * torch.randn_like(x), head.clone()
    leaves = x.requires_grad_(), head.requires_grad_()
    for name, losses in _losses(*leaves, *other).items():
        steps = {who: lambda loss=loss: torch.autograd.grad(loss(), leaves) for who, loss in losses.items()}
        times = measure.wall_ms(steps, device, repeats=2, rounds=3)
        yield (
            name,
            {
                who: {"loss": losses[who]().item(), "ms": times[who], "peak_gib": measure.extra_gib(step, device)}
                for who, step in steps.items()
            },
        )
