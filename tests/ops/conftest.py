import sys

import pytest
import torch

# The TRL that we serve needs Python 3.11.
collect_ignore = ["_hf/test_examples.py", "_hf/test_trl.py"] if sys.version_info < (3, 11) else []


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
