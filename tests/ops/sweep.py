"""Patches a tiny model of each type, and compares it with the unpatched one. As a script, it writes docs/models.md."""

import copy
import functools
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers

from ops import zoo
from ops.helpers import DEVICE
from ops.models import assert_same_model, has_made_logits
from xpu_core_kernels import patch

TYPES = [(name, "causal") for name in zoo.CAUSAL] + [(name, "image-text") for name in zoo.IMAGE_TEXT]
DOC = Path(__file__).parents[2] / "docs/models.md"
_NORMS = {"rms_norm", "layer_norm", "gated_rms_norm"}


class Row(NamedTuple):
    model_type: str
    task: str
    untried: str | None = None
    """Why the unpatched model could not be built or trained."""
    ops: frozenset = frozenset()
    left: tuple = ()
    """The classes of the modules that the report names as skipped."""
    compared: tuple = ()

    @property
    def has_head_and_norms(self):
        return "linear_cross_entropy" in self.ops and bool(self.ops & _NORMS)


def _moved(inputs):
    return {name: value.to(DEVICE) for name, value in inputs.items()}


def _gradients(model, result):
    model.zero_grad()
    result.backward()
    return {"result": result.detach()} | {name: each.grad for name, each in model.named_parameters()}


def _training(model):
    torch.manual_seed(0)
    output = model.train()(**_moved(zoo.inputs_of(model)))
    model.made_logits = has_made_logits(output)
    return _gradients(model, output.loss)


def _generation(new_tokens, model):
    inputs = {name: value for name, value in _moved(zoo.inputs_of(model)).items() if name != "labels"}
    torch.manual_seed(0)
    tokens = model.eval().generate(**inputs, min_new_tokens=new_tokens, max_new_tokens=new_tokens, do_sample=False)
    return {"tokens": getattr(tokens, "sequences", tokens)}


def _images(model):
    for inputs in zoo.pictures(model):
        try:
            output = model.eval().get_image_features(**_moved(inputs))
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            continue  # A guess that the patched model alone refuses ends in a mismatch.
        features = getattr(output, "pooler_output", output)
        features = features if torch.is_tensor(features) else features[0]
        return _gradients(model, (features * torch.linspace(-1, 1, features.shape[-1], device=DEVICE)).square().mean())
    raise LookupError("no guess at its images fits")


def examine(model_type, task, new_tokens=6):
    """Raises if the patched model differs from the unpatched one, or fails where that one does not."""
    # Some models look for attention kernels on the hub.
    with warnings.catch_warnings(), mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        warnings.simplefilter("ignore")
        try:
            original = zoo.build(model_type, task).to(DEVICE)
            model = copy.deepcopy(original)
            expected = _training(original)
        except Exception as error:
            return Row(model_type, task, untried=type(error).__name__)
        state = torch.get_rng_state()
        report = patch(model)
        assert torch.equal(state, torch.get_rng_state())
        assert_same_model(_training(model), expected, original, _training)
        compared = []
        for name, run in (("generation", functools.partial(_generation, new_tokens)), ("images", _images)):
            try:
                expected = run(original)
            except Exception:
                continue
            assert_same_model(run(model), expected, original, run)
            compared.append(name)
        assert "differ from" not in str(report.generation)  # Falling back has hidden a fault in the replayed step.
        if any(how.startswith("replayed") for how in report.generation.values()):
            compared.append("replay")
    ops = (
        set(report.replaced.values())
        - {"causal_mask", "generate", "attention"}
        - ({"linear_cross_entropy"} if model.made_logits else set())
    )
    left = sorted({type(model.get_submodule(name)).__name__ for name in report.skipped})
    return Row(model_type, task, None, frozenset(ops), tuple(left), tuple(compared))


def table(rows):
    """Types that fare alike share a line."""
    lines = [
        "| Task | Types | Tried | Fused head and norms | Generation compared | Replayed | Images compared |",
        "|---" * 7 + "|",
    ]
    for task in ("causal", "image-text"):
        own = [row for row in rows if row.task == task]
        counts = Counter(name for row in own for name in row.compared)
        tried, fused = sum(not row.untried for row in own), sum(row.has_head_and_norms for row in own)
        figures = len(own), tried, fused, counts["generation"], counts["replay"], counts["images"]
        lines.append(f"| {task} | {' | '.join(map(str, figures))} |")
    groups = {}
    for row in rows:
        if not row.untried:
            groups.setdefault(tuple(sorted(row.ops)), set()).add(row.model_type)
    lines += ["", "| Ops | Model types |", "|---|---|"]
    for ops, names in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0])):
        lines.append(f"| {', '.join(f'`{op}`' for op in ops) or 'none'} | {', '.join(sorted(names))} |")
    untried = sorted({row.model_type for row in rows if row.untried})
    return "\n".join([*lines, f"| not tried | {', '.join(untried)} |", ""])


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    introduction = DOC.read_text().partition("| Task |")[0]
    DOC.write_text(introduction + table([examine(*each) for each in TYPES]))
    sys.stdout.write(f"Wrote {DOC}\n")
