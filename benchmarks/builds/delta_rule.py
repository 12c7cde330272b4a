"""flash-linear-attention's chunked gated delta rule, forward and backward, at Qwen3.5's head size of 128.

    xpu-core run --target bmg --emulate-xpu --autotune best --policy fit --profile benchmarks/builds/delta_rule.py

It needs `pip install fla-core`. The result is checked against that library's plain PyTorch recurrence.
"""

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule

torch.manual_seed(0)
q, k, v = (torch.randn(1, 128, 2, 128, device="xpu").bfloat16() for _ in range(3))
q, k = (torch.nn.functional.normalize(each, dim=-1) for each in (q, k))
gate, beta = torch.rand(1, 128, 2, device="xpu").log() / 16, torch.rand(1, 128, 2, device="xpu").bfloat16()
inputs = {"q": q, "k": k, "v": v, "g": gate, "beta": beta}
leaves = [each.requires_grad_() for each in inputs.values()]
upstream = torch.randn_like(v)

results = []
for function in (chunk_gated_delta_rule, naive_recurrent_gated_delta_rule):
    output = function(**inputs)[0]
    results.append([output, *torch.autograd.grad(output, leaves, upstream.to(output.dtype))])
errors = [
    float((a.detach() - b.detach()).float().norm() / b.detach().float().norm()) for a, b in zip(*results, strict=True)
]
print(f"Largest relative error of the output and the gradients: {max(errors):.4f}")
assert max(errors) < 0.02
