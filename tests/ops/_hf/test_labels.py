"""A label out of range in a patched model."""

import copy

import pytest
import torch
import transformers

from ops.helpers import DEVICE
from ops.models import VOCABULARY, batch, build
from xpu_core_kernels import InputError, patch, unpatch


def patched(model_type="llama", fuse_head=True, **settings):
    model = build(model_type, DEVICE, **settings)
    patch(model, fuse_head=fuse_head)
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


@pytest.mark.parametrize(("model_type", "fuse_head"), [("llama", True), ("llama", False), ("albert", True)])
@pytest.mark.parametrize("finder", ["loss", "optimizer", "state_dict", "deepcopy", "unpatch"])
def test_a_finding_belongs_to_its_own_model(model_type, fuse_head, finder, monkeypatch):
    # Without a GPU, the CPU stands in for one whose answer comes later.
    monkeypatch.setattr("xpu_core_kernels._hf.labels._is_on_host", lambda labels: False)

    def look(model):
        torch.get_device_module(DEVICE).synchronize()
        {
            "loss": lambda: model(**good),
            "optimizer": lambda: torch.optim.SGD(model.parameters()).step(),
            "state_dict": model.state_dict,
            "deepcopy": lambda: copy.deepcopy(model),
            "unpatch": lambda: unpatch(model),
        }[finder]()

    culprit, bystander, good = build(model_type, DEVICE), build(model_type, DEVICE), batch(DEVICE)
    for model in (culprit, bystander):
        patch(model, only=["cross_entropy", "linear_cross_entropy"], fuse_head=fuse_head)
    assert culprit(**good | {"labels": good["input_ids"] * 0 + 1000}).loss.isnan()
    look(bystander)
    with pytest.raises(InputError, match="has the label 1000"):
        look(culprit)
    look(culprit)


@pytest.mark.gpu("cuda")
def test_no_good_step_waits_and_a_bad_one_is_found_by_state_dict():
    model, inputs = patched(attn_implementation="eager"), batch(DEVICE)
    inputs["attention_mask"] = torch.zeros(4, 1, 16, 16, device=DEVICE)  # Transformers would wait to make one.
    model(**inputs).loss.backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for shift in (0, 0, 1000):
            loss = model(**inputs | {"labels": inputs["labels"] + shift}).loss
            loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with pytest.raises(InputError, match="A batch has the label"):
        model.state_dict()
    assert loss.isnan()
    assert model.lm_head.weight.grad.isfinite().all()
