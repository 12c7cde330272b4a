"""Tiny Hugging Face models with random weights."""

import contextlib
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


def assert_same_model(ours, theirs, original, run, dtype=torch.float32):
    """`theirs` is `run(original)`: tensors by name. Each of `ours` differs from it only by rounding in `dtype`.

    That is little beside the tensor's own size, however small it is beside the others. Where terms cancel, as in the
    gradient of a key's bias, it is what moving the original's weights by one unit of rounding does to the tensor.
    """
    assert {name: each is None for name, each in ours.items()} == {name: each is None for name, each in theirs.items()}
    excess = {}
    for name, expected in theirs.items():
        if expected is None:
            continue
        assert (ours[name].shape, ours[name].dtype) == (expected.shape, expected.dtype), name
        assert expected.isfinite().all(), f"{name} is not finite even unpatched"
        if not expected.is_floating_point():
            assert torch.equal(ours[name], expected), name
            continue
        allowed = max(1e-4, torch.finfo(expected.dtype).eps) * _largest(expected)
        if not (error := _largest(ours[name] - expected)) <= allowed:
            excess[name] = error - allowed
    generator, unit = torch.Generator().manual_seed(0), torch.finfo(dtype).eps

    def jittered(data):
        return data * (1 + unit * torch.randint(-1, 2, data.shape, generator=generator).to(data))

    # With at most twice the original's error against float32, ours is within three times that of the original.
    for change, factor in [(torch.Tensor.float, 3)] * (dtype.itemsize < 4) + [(jittered, 4)] * 4:
        if excess:
            with _weights_changed(original, change):
                moved = run(original)
            excess = {n: each for n, each in excess.items() if not each <= factor * _largest(moved[n] - theirs[n])}
    assert not excess, {name: f"off by {each:.3g} of {_largest(theirs[name]):.3g}" for name, each in excess.items()}


def _largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


@contextlib.contextmanager
def _weights_changed(model, change):
    kept = [(each, each.data) for each in model.parameters() if each.is_floating_point()]
    for parameter, data in kept:
        parameter.data = change(data)
    try:
        yield
    finally:
        for parameter, data in kept:
            parameter.data = data


def has_made_logits(output):
    """Asking the output for them would make them."""
    return type(dict(output.items()).get("logits")) is torch.Tensor


def fused_ops_in(loss):
    """How often each of our ops occurs in the graph behind `loss`."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    ours = [node for node in seen if isinstance(node, torch.autograd.function.BackwardCFunction)]
    names = [type(node).__name__.removesuffix("Backward") for node in ours]
    return Counter(name for name in names if name not in ("_Tie", "_Head"))  # the nodes of lazy logits are no ops
