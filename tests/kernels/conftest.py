# This folder has no __init__.py: Transformers needs a package called `kernels`, which it would then hide.

import pytest
import torch

pytest.register_assert_rewrite(f"{__package__}.helpers", f"{__package__}.spills")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
