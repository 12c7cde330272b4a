"""A tiny Llama's loss and gradients, patched against unpatched. Its weights are one argument, end to end."""

from typing import Any

import torch
from torch import Tensor, nn

from xpu_core import SelfTest
from xpu_core_kernels._hf.patch import patch
from xpu_core_kernels._hf.recognise import HEAD
from xpu_core_kernels._lib.errors import UnsupportedError

_VOCABULARY = 512
_EXPECTED = {HEAD, "rms_norm", "rope", "swiglu"}


def _llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes: dict[str, Any] = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    model: nn.Module = LlamaForCausalLM(LlamaConfig(vocab_size=_VOCABULARY, num_attention_heads=2, **sizes))
    return model.train()


def _arguments(large: bool) -> list[Tensor]:
    return [nn.utils.parameters_to_vector(_llama().parameters()), torch.randint(_VOCABULARY, (2, 33))]


def _call(model: nn.Module, weights: Tensor, **inputs: Tensor) -> Any:
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    parts = weights.split([shape.numel() for shape in shapes.values()])
    parameters = {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
    return torch.func.functional_call(model.to(weights.device), parameters, kwargs=inputs)


def _patched(weights: Tensor, tokens: Tensor) -> Tensor:
    report = patch(model := _llama())
    if missing := _EXPECTED - set(report.replaced.values()):
        raise UnsupportedError(f"patch has not given a Llama {', '.join(sorted(missing))}. {report}")
    loss: Tensor = _call(model, weights, input_ids=tokens, labels=tokens).loss
    return loss


def _stock(weights: Tensor, tokens: Tensor) -> Tensor:
    """Transformers' own loss would round the reference to float32."""
    logits = _call(_llama(), weights, input_ids=tokens).logits[:, :-1]
    return nn.functional.cross_entropy(logits.mT.to(torch.promote_types(logits.dtype, torch.float32)), tokens[:, 1:])


TINY_LLAMA = SelfTest(_patched, _stock, _arguments)
