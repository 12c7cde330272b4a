"""TRL's real trainers, on tiny models and a few sentences."""

import datasets
import peft
import tokenizers
import transformers
import trl

from ops.helpers import DEVICE
from ops.models import VOCABULARY, build

KINDS = ("SFT", "DPO", "KTO", "GRPO", "Distillation")


def tokenizer():
    """Each number is a word."""
    words = ["<pad>", "<eos>", *map(str, range(2, VOCABULARY))]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "2"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>", eos_token="<eos>")


def _counting(first, length):
    return "".join(f" {first + step}" for step in range(length))


def _rows(kind, prompt_length):
    for index in range(8):
        prompt, good, bad = (
            _counting(9 * index + 2, prompt_length),
            _counting(9 * index + 5, 3 + index % 3),
            _counting(99, 4),
        )
        yield {"prompt": prompt} | {
            "SFT": {"completion": good},
            "DPO": {"chosen": good, "rejected": bad},
            "KTO": {"completion": bad if index % 2 else good, "label": not index % 2},
            "ORPO": {"chosen": good, "rejected": bad},
            "CPO": {"chosen": good, "rejected": bad},
        }.get(kind, {})


def spread_of_tokens(completion_ids, **unused):
    return [float(sum(ids) % 7) for ids in completion_ids]


def model_for(model_type="llama", **settings):
    return build(model_type, DEVICE, pad_token_id=0, eos_token_id=1, bos_token_id=None, **settings)


def trainer_for(kind, folder, model=None, lora=False, module=trl, prompt_length=3, **settings):
    """Two steps of SGD, whose updates are in proportion to the gradients."""
    model = model_for() if model is None else model
    model.save_pretrained(folder / "model")  # TRL loads its reference model from here.
    model.config._name_or_path = str(folder / "model")
    given = {}
    if kind in ("GRPO", "Distillation"):
        settings = {"max_completion_length": 5, "temperature": 0.8} | settings
    if kind == "GRPO":
        settings, given = {"num_generations": 2, "beta": 0.1} | settings, {"reward_funcs": spread_of_tokens}
    if kind == "Distillation":
        given = {"teacher_model": model_for("gemma2", hidden_size=32)}
    if lora:
        given["peft_config"] = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    common = {"max_steps": 2, "per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 0.1, "bf16": False}
    quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = getattr(module, f"{kind}Config")(folder, use_cpu=DEVICE == "cpu", **common | quiet | settings)
    data = datasets.Dataset.from_list(list(_rows(kind, prompt_length)))
    transformers.set_seed(0)
    return getattr(module, f"{kind}Trainer")(
        model, args=arguments, train_dataset=data, processing_class=tokenizer(), **given
    )
