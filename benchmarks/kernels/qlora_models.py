"""Models with the sizes of well-known ones and random weights, saved in folders that every contender can load."""

from pathlib import Path
from typing import Any

import bitsandbytes
import torch
import transformers
import words

_LLAMA = {"model_type": "llama", "vocab_size": 128256}
_QWEN = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128}
SIZES: dict[str, tuple[dict[str, Any], int, int, int, int, bool]] = {
    # hidden, intermediate, layers, heads, tied embeddings
    "3B": (_LLAMA, 3072, 8192, 28, 24, True),
    "3B-bf16": (_LLAMA, 3072, 8192, 28, 24, True),
    "8B": (_LLAMA, 4096, 14336, 32, 32, False),
    "14B": (_QWEN, 5120, 17408, 40, 40, False),
    "0.6B": (_QWEN, 1024, 3072, 28, 16, True),
}
_TINY = {"vocab_size": 1024, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def is_quantized(name: str) -> bool:
    return name not in ("0.6B", "3B-bf16")


def save(name: str, folder: Path, device: str, **changes: Any) -> None:
    """In NF4 with nested scales, unless it is in bfloat16. On the CPU, which only tries the script, it is tiny."""
    family, hidden, inner, layers, heads, is_tied = SIZES[name]
    settings = family | {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    settings |= {"num_attention_heads": heads, "num_key_value_heads": 8, "tie_word_embeddings": is_tied}
    settings |= {"max_position_embeddings": 131072, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.AutoConfig.for_model(**settings | (_TINY if device == "cpu" else {}) | changes)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if is_quantized(name):
        _quantize(model)
    model.save_pretrained(folder)
    words.tokenizer().save_pretrained(folder)


def _quantize(model: Any) -> None:
    for parent in list(model.model.modules()):
        for name in set(PROJECTIONS) & set(parent._modules):
            dense = getattr(parent, name).weight.data
            layer = bitsandbytes.nn.Linear4bit(*dense.shape[::-1], False, dense.dtype, quant_type="nf4", device="meta")
            layer.weight = bitsandbytes.nn.Params4bit(dense, False, quant_type="nf4", module=layer).to(dense.device)
            setattr(parent, name, layer)
    model.config.quantization_config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="bfloat16"
    )


def load(name: str, folder: Path, side: str, device: str, checkpoints: bool = True) -> Any:
    """With LoRA of rank 16 on all projections, and the contender's own gradient checkpointing."""
    lora = {"r": 16, "lora_alpha": 16, "lora_dropout": 0.0, "target_modules": PROJECTIONS}
    if side == "Unsloth":
        from unsloth import FastLanguageModel

        model, _ = FastLanguageModel.from_pretrained(
            str(folder), max_seq_length=65536, dtype=torch.bfloat16, load_in_4bit=is_quantized(name)
        )
        return FastLanguageModel.get_peft_model(
            model, use_gradient_checkpointing=checkpoints and "unsloth", **lora
        ).train()
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map=device)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora)).train()
