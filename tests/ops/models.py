"""Tiny Hugging Face models with random weights."""

from collections import Counter

import torch
import transformers

DECODERS = ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2"]
VOCABULARY = 128


def build(model_type, device, dtype=torch.float32, **settings):
    """The same model on every call, in training mode and without dropout."""
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    if model_type == "albert":
        auto, own = transformers.AutoModelForMaskedLM, {"embedding_size": 32}
    else:
        auto, own = transformers.AutoModelForCausalLM, {"num_key_value_heads": 1, "head_dim": 32}
    if model_type == "phi3":
        own["pad_token_id"] = 0
    if model_type == "mixtral":
        own["num_local_experts"] = 4
    if model_type == "gemma2":
        own["final_logit_softcapping"] = 2.0
    config = transformers.AutoConfig.for_model(model_type, num_attention_heads=2, **sizes | own | settings)
    torch.manual_seed(0)
    model = auto.from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name.lower():
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.to(device, dtype).train()


def batch(device, step=0, size=4):
    """Sequences that count upwards, which a model can learn, with the first labels ignored."""
    starts = torch.randint(VOCABULARY, (size, 1), generator=torch.Generator().manual_seed(step))
    tokens = ((starts + torch.arange(16)) % VOCABULARY).to(device)
    return {"input_ids": tokens, "labels": torch.where(torch.arange(16, device=device) < 3, -100, tokens)}


def gradients(model, **inputs):
    """The loss and every parameter's gradient, by name."""
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: parameter.grad for name, parameter in model.named_parameters()}


def fused_ops_in(loss):
    """How often each of our ops occurs in the graph behind `loss`."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    ours = [node for node in seen if isinstance(node, torch.autograd.function.BackwardCFunction)]
    return Counter(type(node).__name__.removesuffix("Backward") for node in ours)
