"""Seeded sequences of what users do to a model, done to a patched one and to its unpatched twin alike.

`python -m ops.sequences FIRST LAST`, in `tests`, runs a range of seeds and prints the counts.
"""

import contextlib
import copy
import functools
import io
import random
import sys
import tempfile
import warnings
from collections import Counter

import peft
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from ops.exchanges import EXCHANGES, scaled
from ops.helpers import BF16, DEVICE, F16, F32
from ops.models import assert_same_model, batch, build, fused_ops_in
from xpu_core_kernels import patch, unpatch

TYPES = ("llama", "llama", "gemma2", "qwen3", "mixtral", "phi3", "olmo", "albert")
LENGTH = 8
DEEDS = []
"""Each takes a model and a generator of choices. It returns the model that takes its place, or None."""


def deed(function):
    DEEDS.append(function)
    return function


def _some(model, choose, kind=nn.Module, suffix=""):
    """The head is chosen more often than its share."""
    found = [(name, each) for name, each in model.named_modules() if isinstance(each, kind) and name.endswith(suffix)]
    heads = [(name, each) for name, each in found if each is model.get_output_embeddings()]
    return choose.choice(heads if heads and choose.random() < 0.25 else found)


def _norm(model, choose):
    return choose.choice([(name, each) for name, each in model.named_modules() if "Norm" in type(each).__name__])


def _scale_result(module, args, result):
    return 1.25 * result if torch.is_tensor(result) and result.is_floating_point() else None


def _scale_input(module, args):
    return (1.25 * args[0], *args[1:]) if args and torch.is_tensor(args[0]) and args[0].is_floating_point() else None


def _scale_gradient(module, inputs, outputs):
    return tuple(None if each is None else 1.25 * each for each in inputs)


@deed
def hook(model, choose):
    _, module = _some(model, choose)
    if choose.random() < 0.5:
        module.register_forward_hook(_scale_result)
    else:
        module.register_forward_pre_hook(_scale_input)


@deed
def backward_hook(model, choose):
    _, module = _norm(model, choose) if choose.random() < 0.3 else _some(model, choose, nn.Linear)
    module.register_full_backward_hook(_scale_gradient)


def _break_graph(*call):
    torch._dynamo.graph_break()


@deed
def hook_that_breaks_a_graph(model, choose):
    _some(model, choose)[1].register_forward_hook(_break_graph)


@deed
def gradient_hook(model, choose):
    choose.choice([each for each in model.parameters() if each.requires_grad]).register_hook(torch.neg)


@deed
def remove_hooks(model, choose):
    for module in model.modules():
        for hooks in (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks):
            for key in [key for key, each in hooks.items() if each in (_scale_result, _scale_input, _scale_gradient)]:
                del hooks[key]


@deed
def wrap_forward(model, choose):
    _, module = _norm(model, choose) if choose.random() < 0.5 else _some(model, choose, nn.Linear)
    module.forward = scaled(module.forward)


@deed
def exchange_activation(model, choose):
    holders = [(each, name) for each in model.modules() for name in each._modules if name.startswith("act")]
    setattr(*choose.choice(holders), choose.choice([nn.Tanh, nn.GELU, nn.SiLU, nn.ReLU])())


@deed
def exchange_norm(model, choose):
    name, norm = _norm(model, choose)
    new = choose.choice([nn.LayerNorm, nn.RMSNorm])(len(norm.weight), 0.01)
    model.set_submodule(name, new.to(norm.weight))


class Sharper(nn.Linear):
    def forward(self, x):
        return 1.25 * super().forward(x)


@deed
def exchange_linear(model, choose):
    name, old = _some(model, choose, nn.Linear)
    new = choose.choice([nn.Linear, Sharper])(old.in_features, old.out_features, bias=choose.random() < 0.5)
    model.set_submodule(name, new.to(old.weight))


@deed
def set_epsilon(model, choose):
    _, norm = _norm(model, choose)
    setattr(norm, "eps" if hasattr(norm, "eps") else "variance_epsilon", 0.01)


@deed
def set_softcap(model, choose):
    model.config.final_logit_softcapping = choose.choice([None, 0.5])


def _own_loss(logits, labels, **rest):
    return logits.float().logsumexp(-1).mean()


@deed
def set_loss(model, choose):
    _bare(model).loss_function = _own_loss


@deed
def resize_embeddings(model, choose):
    model.resize_token_embeddings(choose.choice([136, 131]), mean_resizing=False)


class Squashed(nn.Module):
    def forward(self, weight):
        return weight.tanh()


@deed
def reparametrize(model, choose):
    _, module = _norm(model, choose) if choose.random() < 0.5 else _some(model, choose, nn.Linear)
    if choose.random() < 0.5:
        parametrize.register_parametrization(module, "weight", Squashed())
    else:
        prune.random_unstructured(module, "weight", 0.25)


@deed
def remove_parametrizations(model, choose):
    for module in [each for each in model.modules() if parametrize.is_parametrized(each)]:
        parametrize.remove_parametrizations(module, "weight")


@deed
def freeze(model, choose):
    for parameter in list(model.parameters())[1:]:
        parameter.requires_grad_(choose.random() < 0.6)


@deed
def convert(model, choose):
    model.to(choose.choice([BF16, F16, torch.float64, F32, F32]))


@deed
def switch_mode(model, choose):
    model.train(not model.training)


@deed
def set_attention(model, choose):
    model.set_attn_implementation(choose.choice(["eager", "sdpa"]))


@deed
def set_experts(model, choose):
    model.set_experts_implementation(choose.choice(["eager", "batched_mm", "grouped_mm"]))


def _bare(model):
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def add_adapter(model, choose):
    layers = {name.split(".")[-1] for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    layers = sorted(layers - {"base_layer", "default", "other", "original_module"})
    settings = choose.choice([{}, {}, {"lora_dropout": 0.25}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}])
    targets = choose.sample(layers, min(3, len(layers)))
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False, **settings)
    if not isinstance(model, peft.PeftModel):
        return peft.get_peft_model(model, config).train(model.training)
    model.add_adapter("other", config)
    model.base_model.set_adapter(choose.choice([["other"], ["default", "other"]]))
    return None


DEEDS += [add_adapter] * 3


@deed
def switch_adapters(model, choose):
    ways = ["merge_adapter", "unmerge_adapter", "disable_adapter_layers", "enable_adapter_layers", "merge_and_unload"]
    return getattr(model.base_model, choose.choice(ways))()


def checkpoint(model, choose):
    kept = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default][: choose.randint(1, 2)]
    selective = {"context_fn": functools.partial(create_selective_checkpoint_contexts, kept)}
    model.gradient_checkpointing_enable(
        choose.choice([{"use_reentrant": True}, *({"use_reentrant": False} | each for each in ({}, selective))])
    )


DEEDS += [checkpoint] * 2


@deed
def duplicate(model, choose):
    if choose.random() < 0.5:
        return copy.deepcopy(model)
    torch.save(model, saved := io.BytesIO())
    return torch.load(io.BytesIO(saved.getvalue()), weights_only=False)


def run_trainer(model, choose):
    """Its rate is 0, so that the twins keep the same weights. What lasts is how it wraps the model."""
    rows = [{name: tensor[0] for name, tensor in batch("cpu", step).items()} for step in range(2)]
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": DEVICE == "cpu"}
    settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 0, "bf16": choose.random() < 0.4}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = transformers.TrainingArguments(folder, remove_unused_columns=False, **quiet | settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        choose.choice([trainer.train, trainer.evaluate, lambda: trainer.predict(rows)])()
    model.train()


DEEDS += [run_trainer] * 2
_OPTIONS = [
    {},
    {},
    {},
    {"fuse_head": False},
    {"low_memory": True},
    {"skip": ["lora", "rope"]},
    {"skip": "cross_entropy"},
]


def _step(model, *, reads_logits, return_dict, autocast, compiled):
    if compiled:
        torch.compiler.reset()
    model.zero_grad()
    torch.manual_seed(1)
    call = torch.compile(model, backend="eager") if compiled else model
    with torch.autocast(DEVICE, BF16, enabled=autocast):
        output = call(**batch(DEVICE, size=2), return_dict=return_dict)
    results, loss = {"loss": output[0].detach().clone()}, output[0]
    if reads_logits:
        results["logits"], loss = output[1].detach(), loss + output[1].float().square().mean()
    model.__dict__["_fused"] = bool(fused_ops_in(loss))
    if loss.requires_grad:
        loss.backward()
    return results | {name: each.grad for name, each in model.named_parameters()}


def _coarsest_dtype(model, autocast):
    dtypes = {each.dtype for each in model.parameters()} | {F32}
    if autocast or any("_original_forward" in vars(each) for each in model.modules()):
        dtypes.add(BF16)
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def _done(action, model, seed):
    """The model afterwards, or the error."""
    torch.manual_seed(seed)
    try:
        result = action(model, random.Random(seed))
    except Exception as error:
        return error
    return result if isinstance(result, nn.Module) else model


def play(seed, compiles=False):
    """Raises if the twins ever differ, with what was done. Returns counts of what was compared."""
    choose, counts = random.Random(seed), Counter()
    story = [choose.choice(TYPES)]
    ours, theirs = (build(story[0], DEVICE, num_hidden_layers=1, use_cache=False, initializer_range=0.1) for _ in "ab")
    with warnings.catch_warnings(), contextlib.ExitStack() as exchanges:
        warnings.simplefilter("ignore")
        patch(ours)
        for _ in range(LENGTH):
            chance, own_seed = choose.random(), choose.randrange(1 << 30)
            try:
                if chance < 0.15:
                    story.append(f"patch {(options := choose.choice(_OPTIONS))}")
                    patch(ours, **options)
                elif chance < 0.18:
                    story.append("unpatch")
                    unpatch(ours)
                elif chance < 0.28:
                    story.append(f"exchange {(name := choose.choice(sorted(EXCHANGES)))}")
                    exchanges.enter_context(EXCHANGES[name][1]())
                elif chance < 0.31:
                    story.append("undo exchanges")
                    exchanges.close()
                else:
                    story.append((action := choose.choice(DEEDS)).__name__)
                    after, expected = _done(action, ours, own_seed), _done(action, theirs, own_seed)
                    if isinstance(expected, Exception):  # It does not apply to this model.
                        story[-1] += " (refused)"
                        if not isinstance(after, Exception):
                            break
                        continue
                    if isinstance(after, Exception):
                        raise after
                    ours, theirs = after, expected
                if not _compare(ours, theirs, choose, compiles, story):
                    break
            except Exception as error:
                raise AssertionError(f"seed {seed}: {', '.join(story)}: {type(error).__name__}: {error}") from error
            counts.update(comparisons=1, fused=ours.__dict__["_fused"])
    return counts


def _compare(ours, theirs, choose, compiles, story):
    """False if the unpatched model itself no longer trains."""
    chances = {"reads_logits": 0.4, "return_dict": 0.8, "autocast": 0.1, "compiled": 0.03 * compiles}
    way = {name: choose.random() < chance for name, chance in chances.items()}
    story[-1] += f" [{' '.join(name for name in way if way[name])}]"
    run = functools.partial(_step, **way)
    try:
        expected = run(theirs)
    except Exception:
        return False
    assert_same_model(_step(ours, **way), expected, theirs, run, _coarsest_dtype(theirs, way["autocast"]))
    return True


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    total = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            total.update(play(seed, compiles=True), sequences=1)
        except AssertionError as error:
            total.update(sequences=1, failures=1)
            print(str(error)[:700], flush=True)
    print(dict(total))
    sys.exit(bool(total["failures"]))
