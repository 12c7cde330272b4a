"""Patching each model that a program makes."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from transformers.modeling_utils import PreTrainedModel

from xpu_core_kernels._hf.patch import patch
from xpu_core_kernels._lib.errors import UnsupportedError


def patching_new_models(note: Callable[[str], None]) -> AbstractContextManager[object]:
    """Transformers has no hook for a new model, but each calls `post_init` last in its constructor."""
    stock: Any = PreTrainedModel.post_init

    @functools.wraps(stock)
    def post_init(model: Any) -> None:
        stock(model)
        try:
            report = patch(model)
        except UnsupportedError as error:
            note(f"A model was left as it is. {error}")
        else:
            note(f"Patched {type(model).__name__}. {'; '.join(str(report).splitlines())}.")

    return mock.patch.object(PreTrainedModel, "post_init", post_init)
