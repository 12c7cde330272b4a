import pytest
import torch
import transformers
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.llama import modeling_llama

import xpu_core_kernels as kernels
from ops.helpers import DEVICE, arguments, assert_identical, randn, results

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
PAIRS = {
    "llama norm": lambda: (kernels.RMSNorm(64), modeling_llama.LlamaRMSNorm(64)),
    "gemma norm": lambda: (kernels.RMSNorm(64, offset=1.0, casting_mode="gemma"), modeling_gemma2.Gemma2RMSNorm(64)),
    "layer norm": lambda: (kernels.LayerNorm(64), torch.nn.LayerNorm(64)),
    "layer norm over two dimensions": lambda: (kernels.LayerNorm((2, 64)), torch.nn.LayerNorm((2, 64))),
    "swiglu": lambda: (kernels.SwiGLUMLP(64, 128), modeling_llama.LlamaMLP(transformers.LlamaConfig(**SIZES))),
    "geglu": lambda: (kernels.GEGLUMLP(64, 128), modeling_gemma2.Gemma2MLP(transformers.Gemma2Config(**SIZES))),
    "softmax": lambda: (kernels.Softmax(), torch.nn.Softmax(-1)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_module_stands_in_for_its_original(name):
    ours, original = (module.to(DEVICE) for module in PAIRS[name]())
    if "norm" in name:
        assert_identical(ours.state_dict(), original.state_dict())
    for parameter in original.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    ours.load_state_dict(original.state_dict())
    x = randn(5, 2, 64)
    torch.testing.assert_close(results(ours, [x]), results(original, [x]))


def test_fused_add_rms_norm_passes_its_options():
    x, residual, _ = arguments("fused_add_rms_norm")
    module = kernels.FusedAddRMSNorm(64, 0.5, 2.0, device=DEVICE)
    assert_identical(module(x, residual), kernels.fused_add_rms_norm(x, residual, module.weight, 0.5, 2.0))


def test_a_norm_without_a_weight_has_no_parameters():
    assert not kernels.RMSNorm(64, elementwise_affine=False).state_dict()


def test_layer_norm_checks_its_shape():
    with pytest.raises(kernels.InputError, match=r"ends in \(32,\)"):
        kernels.LayerNorm(32, elementwise_affine=False)(randn(4, 64))


def test_rope():
    args = arguments("rope")
    assert_identical(kernels.RoPE()(*args), kernels.rope(*args))


def test_losses_pass_their_options():
    options = {"ignore_index": 3, "reduction": "none", "label_smoothing": 0.1, "softcap": 2.0, "z_loss": 0.01}
    weight, bias, target = torch.rand(64), randn(64), torch.arange(6, device=DEVICE)
    logits, (x, head, _) = randn(6, 64), arguments("linear_cross_entropy")
    assert_identical(
        kernels.CrossEntropyLoss(weight, **options).to(DEVICE)(logits, target),
        kernels.cross_entropy(logits, target, weight=weight.to(DEVICE), **options),
    )
    assert_identical(
        kernels.LinearCrossEntropyLoss(weight, **options).to(DEVICE)(x, head, target, bias),
        kernels.linear_cross_entropy(x, head, target, bias=bias, class_weight=weight.to(DEVICE), **options),
    )
