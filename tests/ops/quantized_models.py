"""Tiny models with PEFT's adapters over bitsandbytes' 4-bit layers."""

import copy

import bitsandbytes
import peft
import torch
import transformers

from ops.helpers import DEVICE, F32
from ops.models import build


def lora(**settings):
    return peft.LoraConfig(
        **{"r": 8, "lora_alpha": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    )


def load_4bit(folder, model_type="llama", dtype=F32, kind="nf4", nested=True, prepare=lambda model: model, **settings):
    build(model_type, "cpu", num_hidden_layers=1).save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested, bnb_4bit_compute_dtype=dtype
    )
    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, quantization_config=config, device_map=DEVICE, dtype=dtype)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # On such a CPU, bitsandbytes would repack and round to bfloat16.
    prepare(model)
    torch.manual_seed(0)
    return peft.get_peft_model(model, lora(**settings)).train()


def dense_twin(model):
    """The same model in float64."""
    twin = copy.deepcopy(model)
    for layer in list(twin.modules()):
        if isinstance(base := getattr(layer, "base_layer", None), bitsandbytes.nn.Linear4bit):
            layer.base_layer = torch.nn.Linear(base.in_features, base.out_features, False).requires_grad_(False)
            layer.base_layer.weight.data = bitsandbytes.functional.dequantize_4bit(
                base.weight.data, base.weight.quant_state
            )
            layer.base_layer.bias = base.bias
    return twin.double()
