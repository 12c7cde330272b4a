"""Transformers' own trainer, which makes models anew and wraps their `forward`."""

import copy

import pytest
import torch
import transformers

from ops.helpers import DEVICE
from ops.models import batch, build, fused_ops_in, gradients, has_made_logits
from xpu_core_kernels import patch, unpatch

pytestmark = pytest.mark.filterwarnings("error:patch")
ROWS = [{name: tensor[0] for name, tensor in batch("cpu", step).items()} for step in range(2)]


def trainer_for(folder, kind=transformers.Trainer, bf16=False, **given):
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": DEVICE == "cpu"}
    arguments = transformers.TrainingArguments(folder, max_steps=1, optim="sgd", learning_rate=0.1, bf16=bf16, **quiet)
    return kind(args=arguments, train_dataset=ROWS, eval_dataset=ROWS, **given)


def ops_in_training(trainer):
    ran, backward = set(), type(trainer.accelerator).backward
    trainer.accelerator.backward = lambda loss, **rest: (
        ran.update(fused_ops_in(loss)) or backward(trainer.accelerator, loss)
    )
    trainer.train()
    return ran


def test_each_model_of_model_init_is_patched_with_the_same_options(tmp_path):
    trainer = trainer_for(tmp_path, model_init=lambda: build("llama", DEVICE))
    patch(trainer)
    patch(trainer, only=["rope", "linear_cross_entropy"])
    assert ops_in_training(trainer) == ops_in_training(trainer) == {"Rope", "LinearCrossEntropy"}
    unpatch(trainer)
    assert not ops_in_training(trainer)


@pytest.mark.parametrize("run", ["train", "evaluate"])
@pytest.mark.parametrize("is_patched_first", [False, True])
def test_patch_and_unpatch_reach_behind_the_wrappers_of_mixed_precision(run, is_patched_first, tmp_path):
    model, inputs = build("llama", DEVICE, num_hidden_layers=1), batch(DEVICE)
    trainer = trainer_for(tmp_path, model=model, bf16=True)
    if is_patched_first:
        patch(trainer)
    getattr(trainer, run)()
    model.train()
    report = patch(trainer)
    assert (report.replaced["model"], report.skipped) == ("linear_cross_entropy", {})
    assert not has_made_logits(model(**inputs))
    unpatch(copy.deepcopy(model))
    assert "LinearCrossEntropy" in fused_ops_in(model(**inputs).loss)
    patch(trainer, fuse_head=False)
    assert "CrossEntropy" in fused_ops_in(model(**inputs).loss)
    unpatch(trainer)
    assert not fused_ops_in(model(**inputs).loss)
    original = build("llama", DEVICE, num_hidden_layers=1)
    original.load_state_dict(model.state_dict())
    with torch.autocast(DEVICE, torch.bfloat16):
        expected = original(**inputs).loss
    assert torch.equal(model(**inputs).loss, expected)
    patch(trainer)
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert "LinearCrossEntropy" in fused_ops_in(model(**inputs).loss)
    torch.testing.assert_close(gradients(model, **inputs), gradients(original, **inputs))


class ZLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        return output.loss + output.logits.logsumexp(-1).square().mean()


def test_a_loss_that_reads_the_logits_trains_the_same_weights(tmp_path):
    ours, theirs = (trainer_for(tmp_path, ZLoss, model=build("llama", DEVICE)) for _ in range(2))
    patch(ours)
    assert "LinearCrossEntropy" in ops_in_training(ours)
    theirs.train()
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())


def logits_made_in_evaluation(trainer):
    made = []
    trainer.model.register_forward_hook(lambda module, args, output: made.append(has_made_logits(output)))
    trainer.evaluate()
    return made


def test_a_trainer_that_is_imported_after_patch_evaluates_without_logits(tmp_path, monkeypatch):
    model = build("llama", DEVICE, num_hidden_layers=1)
    patch(model)
    monkeypatch.setattr(transformers.Trainer, "prediction_step", transformers.Trainer.prediction_step.__wrapped__)
    assert logits_made_in_evaluation(trainer_for(tmp_path, model=model)) == [False]
    assert has_made_logits(model(**batch(DEVICE)))


def test_a_trainer_with_its_own_loss_evaluates_with_logits(tmp_path):
    class Own(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    model = build("llama", DEVICE, num_hidden_layers=1)
    patch(model)
    assert logits_made_in_evaluation(trainer_for(tmp_path, Own, model=model)) == [True]


def test_a_missing_method_of_the_trainer_is_named(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "prediction_step")
    with pytest.warns(UserWarning, match=r"evaluation makes all the logits.*lacks Trainer\.prediction_step"):
        patch(build("llama", DEVICE, num_hidden_layers=1))
