import pytest
import torch

import xpu_core


@pytest.fixture(scope="module", params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu("cuda"))])
def gpu(request):
    """The emulated GPU, and a real one that shows the expected values to be right."""
    if request.param == "cuda":
        yield torch.device("cuda", 0)
        return
    with xpu_core.activate(target="bmg", emulate_xpu=True):
        yield torch.device("xpu", 0)
