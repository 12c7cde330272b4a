"""A label out of range in a patched model."""

import pytest
import torch
import transformers

from ops.helpers import DEVICE
from ops.models import VOCABULARY, batch, build
from xpu_core_kernels import InputError, patch


def patched(model_type="llama", **options):
    model = build(model_type, DEVICE)
    patch(model, **options)
    return model


@pytest.mark.parametrize(
    ("model_type", "fuse_head", "label"), [("llama", True, VOCABULARY), ("llama", False, -1), ("albert", True, 999)]
)
def test_trainer_ends_in_an_error_that_names_it_before_a_checkpoint(tmp_path, model_type, fuse_head, label):
    rows = [{name: tensor[0] for name, tensor in batch("cpu", step).items()} for step in range(2)]
    rows[1]["labels"][5] = label
    options = {"per_device_train_batch_size": 2, "save_steps": 1, "use_cpu": DEVICE == "cpu", "report_to": []}
    model = patched(model_type, fuse_head=fuse_head)
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows)
    with pytest.raises(InputError, match=f"label {label}, but the model has {VOCABULARY} classes"):
        trainer.train()
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.gpu("cuda")
def test_no_good_step_waits_and_a_bad_one_is_found_by_state_dict():
    from xpu_core_kernels._hf.loss import causal_lm_loss

    model, labels = patched(), batch(DEVICE)["labels"]
    logits = torch.randn(*labels.shape, VOCABULARY, device=DEVICE, requires_grad=True)
    causal_lm_loss(logits, labels, VOCABULARY).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for shift in (0, 0, 1000):
            loss = causal_lm_loss(logits, labels + shift, VOCABULARY)
            loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with pytest.raises(InputError, match="A batch has the label"):
        model.state_dict()
    assert loss.isnan()
    assert logits.grad.isfinite().all()
