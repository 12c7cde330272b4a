"""Preference and reinforcement losses, each a few lines on top of `linear_logprobs`. None of them holds the logits.

    python examples/preference_losses.py

A batch of pairs has the chosen sequences first, and then the rejected ones. `labels` are -100 outside completions.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from xpu_core_kernels import linear_logprobs


class Scored(NamedTuple):
    logprobs: Tensor
    """(sequences, positions), with 0 where a token does not count."""
    counted: Tensor

    def sums(self) -> Tensor:
        return self.logprobs.sum(1)

    def means(self) -> Tensor:
        return self.sums() / self.counted.sum(1)


def score(hidden: Tensor, head: Tensor, labels: Tensor, temperature: float = 1.0) -> Scored:
    """Each position predicts the next one's label."""
    target = labels[:, 1:]
    return Scored(linear_logprobs(hidden[:, :-1], head, target, temperature=temperature).logprobs, target != -100)


def _margin(values: Tensor) -> Tensor:
    chosen, rejected = values.chunk(2)
    return chosen - rejected


def _likelihood_loss_of_chosen(policy: Scored) -> Tensor:
    return -policy.logprobs.chunk(2)[0].sum() / policy.counted.chunk(2)[0].sum()


def dpo(policy: Scored, reference: Scored, beta: float = 0.1) -> Tensor:
    return -logsigmoid(beta * _margin(policy.sums() - reference.sums())).mean()


def cpo(policy: Scored, beta: float = 0.1, alpha: float = 1.0) -> Tensor:
    return alpha * _likelihood_loss_of_chosen(policy) - logsigmoid(beta * _margin(policy.sums())).mean()


def simpo(policy: Scored, beta: float = 2.0, gamma: float = 0.5) -> Tensor:
    return -logsigmoid(beta * _margin(policy.means()) - gamma).mean()


def orpo(policy: Scored, beta: float = 0.1) -> Tensor:
    log_odds = policy.means() - torch.log(-torch.expm1(policy.means()))
    return _likelihood_loss_of_chosen(policy) - beta * logsigmoid(_margin(log_odds)).mean()


def kto(policy: Scored, reference: Scored, is_good: Tensor, kl: Tensor | float = 0.0, beta: float = 0.1) -> Tensor:
    """Sequences come singly. `kl` estimates the policy's divergence from the reference, from mismatched completions."""
    gain = beta * (policy.sums() - reference.sums() - kl)
    return torch.where(is_good, -gain, gain).sigmoid().mean()


def grpo(
    policy: Scored, old: Scored, reference: Scored, advantages: Tensor, beta: float = 0.04, epsilon: float = 0.2
) -> Tensor:
    """`old` is the policy that sampled the completions. There is one advantage for each."""
    ratio, gap = (policy.logprobs - old.logprobs).exp(), reference.logprobs - policy.logprobs
    gains = torch.minimum(ratio * advantages[:, None], ratio.clamp(1 - epsilon, 1 + epsilon) * advantages[:, None])
    return Scored((beta * (gap.exp() - gap - 1) - gains) * policy.counted, policy.counted).means().mean()


def main() -> None:
    torch.manual_seed(0)
    with torch.device(torch.accelerator.current_accelerator(check_available=True) or "cpu"):
        hidden, head, labels = torch.randn(4, 16, 32), torch.randn(1000, 32) / 8, torch.randint(1000, (4, 16))
        advantages = torch.tensor([1.0, 0.5, -0.5, -1.0])
    labels[:, :4] = -100
    reference, policy = score(hidden, 0.9 * head, labels), score(hidden, head.requires_grad_(), labels)
    losses = {
        "DPO": dpo(policy, reference),
        "CPO": cpo(policy),
        "SimPO": simpo(policy),
        "ORPO": orpo(policy),
        "KTO": kto(policy, reference, advantages > 0),
        "GRPO": grpo(policy, reference, reference, advantages),
    }
    for name, loss in losses.items():
        (gradient,) = torch.autograd.grad(loss, head, retain_graph=True)
        print(f"{name}: loss {loss:.4f}, gradient norm {gradient.norm():.4f}")


if __name__ == "__main__":
    main()
