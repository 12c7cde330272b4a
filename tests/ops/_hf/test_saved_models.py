"""Models and modules that are saved whole. Each file in `stored` was written by the release that it is named for."""

import dataclasses
import io
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch
import transformers

import xpu_core_kernels
from ops.helpers import DEVICE
from ops.models import has_made_logits

every_release = pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda p: p.stem
)


@every_release
def test_they_load_and_compute_what_they_did(path):
    stored = torch.load(path, weights_only=False)
    tokens = torch.arange(12, device=DEVICE).view(1, 12)
    for name, model in stored["models"].items():
        # Transformers' attention has an attribute only where the package `kernels` is, and pickles do not travel.
        fresh = transformers.AutoModelForCausalLM.from_config(model.config)
        for module, twin in zip(model.modules(), fresh.modules(), strict=True):
            vars(module).update({key: value for key, value in vars(twin).items() if key == "_kernel_funcs"})
        output = model.to(DEVICE).train()(input_ids=tokens, labels=tokens)
        assert not has_made_logits(output)  # the head is still fused
        torch.testing.assert_close(output.loss.item(), stored["losses"][name], rtol=1e-6, atol=0)
    report = xpu_core_kernels.patch(stored["models"]["llama"], skip=("causal_mask", "attention"))
    assert (report.replaced, report.skipped, {}, {}, {}, {}) == dataclasses.astuple(stored["report"])
    exported = [*map(type, stored["modules"]), *stored["functions"]]
    assert len(exported) == 19
    assert all(each is getattr(xpu_core_kernels, each.__name__) for each in exported)


@every_release
def test_saved_again_they_name_public_paths_only(path):
    torch.save(torch.load(path, weights_only=False), saved := io.BytesIO())
    with zipfile.ZipFile(saved) as archive:
        pickled = archive.read("archive/data.pkl")
    named = {name for operation, name, _ in pickletools.genops(pickled) if operation.name == "GLOBAL"}
    ours = {tuple(name.split()) for name in named if name.startswith("xpu_core")}
    assert len(ours - {("xpu_core_kernels", "causal_lm_loss")}) == 21
    assert {(module, name[0] == "_") for module, name in ours} == {("xpu_core_kernels", False)}
