"""Patching each model that a program makes."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from transformers.modeling_utils import PreTrainedModel

from xpu_core_kernels._hf.patch import patch_quietly


def patching_new_models(note: Callable[[str], None]) -> AbstractContextManager[object]:
    """Transformers has no hook for a new model, but each calls `post_init` last in its constructor."""
    stock: Any = PreTrainedModel.post_init

    @functools.wraps(stock)
    def post_init(model: Any) -> None:
        stock(model)
        report, name = patch_quietly(model), type(model).__name__
        lines = [f"Patched {name}" if report.replaced else f"{name} was left as it is", *str(report).splitlines()]
        note(f"{'; '.join(lines)}.")

    return mock.patch.object(PreTrainedModel, "post_init", post_init)
