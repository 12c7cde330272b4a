"""What a linear head's distribution says of each token: a log-probability, or a divergence from a teacher's."""

from xpu_core_kernels._ops.losses.distributions.divergences import linear_jsd, linear_kl_div
from xpu_core_kernels._ops.losses.distributions.logprobs import Logprobs, linear_logprobs

__all__ = ["Logprobs", "linear_jsd", "linear_kl_div", "linear_logprobs"]
