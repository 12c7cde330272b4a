"""Things that programs exchange for the whole process, each with a tiny model on which it has an effect."""

import functools
import sys
from unittest import mock

import peft
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.integrations import moe
from transformers.loss import loss_utils
from transformers.models.gemma import modeling_gemma as gemma
from transformers.models.llama import modeling_llama as llama
from transformers.models.mixtral import modeling_mixtral as mixtral

from ops.helpers import DEVICE
from ops.models import build


def scaled(function, factor=1.25):
    """Another function under the same name. Of several results, it changes the first."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (factor * result[0], *result[1:]) if isinstance(result, tuple) else factor * result

    return wrapper


def _scaling(holder, name):
    if isinstance(holder, dict):
        return lambda: mock.patch.dict(holder, {name: scaled(holder[name])})
    return lambda: mock.patch.object(holder, name, scaled(getattr(holder, name)))


def _model(model_type, **settings):
    return functools.partial(build, model_type, DEVICE, num_hidden_layers=1, initializer_range=0.1, **settings)


def _adapted():
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj", "lm_head"], init_lora_weights=False)
    return peft.get_peft_model(_model("llama")(), config).train()


def _interleaved(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def _halving_the_loss(forward):
    @functools.wraps(forward)
    def wrapper(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.loss = None if output.loss is None else output.loss / 2
        return output

    return wrapper


def _on_leaves(module, args, result):
    return 1.25 * result if isinstance(module, nn.Linear | transformers.activations.SiLUActivation) else None


def _before_leaves(module, args):
    return (1.25 * args[0],) if isinstance(module, nn.Linear) else None


_LLAMA, _MIXTRAL = (
    _model("llama", attn_implementation="eager"),
    _model("mixtral", experts_implementation="grouped_mm"),
)
_hooks = sys.modules["torch.nn.modules.module"]
EXCHANGES = {
    "attention function": (_LLAMA, _scaling(llama, "eager_attention_forward")),
    "rotate_half": (_LLAMA, lambda: mock.patch.object(llama, "rotate_half", _interleaved)),
    "rotary function": (_LLAMA, _scaling(llama, "apply_rotary_pos_emb")),
    "norm's forward": (_LLAMA, _scaling(llama.LlamaRMSNorm, "forward")),
    "norm's helper": (_model("gemma"), _scaling(gemma.GemmaRMSNorm, "_norm")),
    "MLP's forward": (_LLAMA, _scaling(llama.LlamaMLP, "forward")),
    "attention's forward": (_LLAMA, _scaling(llama.LlamaAttention, "forward")),
    "model's forward": (
        _LLAMA,
        lambda: mock.patch.object(llama.LlamaForCausalLM, "forward", _halving_the_loss(llama.LlamaForCausalLM.forward)),
    ),
    "activation's forward": (_LLAMA, _scaling(transformers.activations.SiLUActivation, "forward")),
    "linear's forward": (_LLAMA, _scaling(nn.Linear, "forward")),
    "F.linear": (_LLAMA, _scaling(functional, "linear")),
    "F.silu": (_LLAMA, _scaling(functional, "silu")),
    "F.layer_norm": (_model("albert"), _scaling(functional, "layer_norm")),
    "F.cross_entropy": (_LLAMA, _scaling(functional, "cross_entropy")),
    "CrossEntropyLoss": (_model("albert"), _scaling(nn.CrossEntropyLoss, "forward")),
    "fixed_cross_entropy": (_LLAMA, _scaling(loss_utils, "fixed_cross_entropy")),
    "table of losses": (_LLAMA, _scaling(loss_utils.LOSS_MAPPING, "ForCausalLM")),
    "experts' forward": (_MIXTRAL, _scaling(mixtral.MixtralExperts, "forward")),
    "experts' gate": (_MIXTRAL, _scaling(mixtral.MixtralExperts, "_apply_gate")),
    "table of experts": (_MIXTRAL, _scaling(moe.ExpertsInterface._global_mapping, "grouped_mm")),
    "LoRA's forward": (_adapted, _scaling(peft.tuners.lora.Linear, "forward")),
    "linear's forward under LoRA": (_adapted, _scaling(nn.Linear, "forward")),
    "global hook": (_LLAMA, lambda: _hooks.register_module_forward_hook(_on_leaves)),
    "global pre-hook": (_adapted, lambda: _hooks.register_module_forward_pre_hook(_before_leaves)),
}
