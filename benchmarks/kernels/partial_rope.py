"""Rope's kernels inside a patched attention layer whose heads turn by a quarter, beside Liger's on the same shapes."""

import cases
import measure
import torch
import verify
from report import Results
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextAttention, Qwen3NextConfig

import xpu_core_kernels

_HIDDEN = 512


def patched_step(case: cases.Case, device: str) -> measure.Step:
    """Forward plus backward of the layer. Its result is first compared with the unpatched layer's."""
    batch, length, size = case.shape
    heads = {"num_attention_heads": cases.HEADS, "num_key_value_heads": cases.KEY_HEADS, "head_dim": size}
    config = Qwen3NextConfig(hidden_size=_HIDDEN, attn_implementation="sdpa", **heads)
    layer, tables = Qwen3NextAttention(config, 0).to(device, case.dtype), case.inputs(device)[2:]
    x = torch.randn(batch, length, _HIDDEN, device=device, dtype=case.dtype, requires_grad=True)

    def step() -> torch.Tensor:
        return torch.autograd.grad(layer(x, tables, None)[0].sum(), x)[0].float()

    expected = step()
    xpu_core_kernels.patch(layer)
    if (step() - expected).norm() > 8 * torch.finfo(case.dtype).eps * expected.norm():
        raise SystemExit(f"{case.name}: the patched layer's gradient is wrong.")
    return step


def run(device: str) -> Results:
    results = {}
    for width in (96, 128, 256):
        case = cases.sized("rope", width, torch.bfloat16, "rope, partial")
        contenders = case.contenders()
        ms = {
            name: measure.device_ms(verify.step(case, contenders[name], device), device) for name in ("Liger", "ours")
        }
        results[case.name] = ms | {"patched": measure.device_ms(patched_step(case, device), device, named="rope")}
    return results
