"""examples/preference_losses.py against the losses of TRL's trainers, and the other examples as a user runs them."""

import importlib
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ops.trainers import trainer_for

EXAMPLES = Path(__file__).parents[3] / "examples"
losses = SimpleNamespace(**runpy.run_path(EXAMPLES / "preference_losses.py"))
pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")


def ready(kind, folder, **settings):
    """A trainer whose policy has left its reference, and its first batch."""
    trainer = trainer_for(kind, folder, gradient_checkpointing=False, **settings)
    for parameter in trainer.model.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    trainer.current_gradient_accumulation_steps = 1
    return trainer, trainer._prepare_inputs(next(iter(trainer.get_train_dataloader())))


def scored(model, tokens, attention, counted, **options):
    hidden = model.model(tokens, attention).last_hidden_state
    return losses.score(hidden, model.lm_head.weight, tokens.masked_fill(counted == 0, -100), **options)


def assert_is_trls(loss, trainer, batch):
    theirs, parameters = trainer.compute_loss(trainer.model, batch), list(trainer.model.parameters())
    torch.testing.assert_close(*((each, torch.autograd.grad(each, parameters)) for each in (loss, theirs)))


def test_dpo(tmp_path):
    trainer, batch = ready("DPO", tmp_path)
    inputs = [batch[name] for name in ("input_ids", "attention_mask", "completion_mask")]
    assert_is_trls(losses.dpo(scored(trainer.model, *inputs), scored(trainer.ref_model, *inputs)), trainer, batch)


def test_kto(tmp_path):
    trainer, batch = ready("KTO", tmp_path)
    matched, mismatched = (
        [
            scored(model, *(batch[prefix + name] for name in ("input_ids", "attention_mask", "completion_mask")))
            for model in (trainer.model, trainer.ref_model)
        ]
        for prefix in ("", "KL_")
    )
    kl = (mismatched[0].sums() - mismatched[1].sums()).mean().clamp(min=0).detach()
    assert_is_trls(losses.kto(*matched, batch["label"].bool(), kl), trainer, batch)


def test_grpo(tmp_path):
    trainer, batch = ready("GRPO", tmp_path, loss_type="grpo", use_bias_correction_kl=False)
    tokens, attention = (
        torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], 1) for name in ("ids", "mask")
    )
    inputs = tokens, attention, torch.cat([0 * batch["prompt_mask"], batch["completion_mask"]], 1)
    policy, reference = (scored(model, *inputs, temperature=0.8) for model in (trainer.model, trainer.ref_model))
    old = policy._replace(logprobs=policy.logprobs.detach() + 0.3 * torch.randn_like(policy.logprobs))
    batch["old_per_token_logps"] = old.logprobs[:, -batch["completion_ids"].shape[1] :]
    assert_is_trls(losses.grpo(policy, old, reference, batch["advantages"], beta=0.1), trainer, batch)


@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [("orpo", "ORPO", {}), ("cpo", "CPO", {}), ("simpo", "CPO", {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.0})],
)
def test_those_without_a_reference(name, kind, settings, tmp_path):
    module = importlib.import_module(f"trl.experimental.{kind.lower()}")
    trainer, batch = ready(kind, tmp_path, module=module, **settings)
    for side in ("chosen", "rejected"):  # TRL's ORPO counts the prompt in its likelihood, so here all terms do.
        batch[f"{side}_labels"] = batch[f"{side}_input_ids"].masked_fill(batch[f"{side}_attention_mask"] == 0, -100)
    both = trainer.concatenated_inputs(batch, device=trainer.model.device)
    tokens, attention = both["concatenated_input_ids"], both["concatenated_attention_mask"]
    assert_is_trls(getattr(losses, name)(scored(trainer.model, tokens, attention, attention)), trainer, batch)


def test_the_losses_example_runs(capsys):
    losses.main()
    assert len(re.findall(r"loss -?\d+\.\d+, gradient norm (?!0\.0000)\d", capsys.readouterr().out)) == 6


@pytest.mark.slow
def test_the_lora_example_learns_and_nothing_spills():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "lora.py"], text=True)
    first, *_, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first / 4
    assert "lora: " in printed
    assert set(re.findall(r": (\w+ registers, \w+) bytes spilled", printed)) == {"128 registers, 0"}


@pytest.mark.slow
def test_the_chat_example_answers_by_replay():
    command = [sys.executable, EXAMPLES / "chat.py", "--max-new-tokens", "8"]
    printed = subprocess.check_output(command, input="What is the capital of France?\n", text=True)
    assert "Paris" in printed
    assert "replayed its step, with our attention in 30 of 30 layers" in printed
