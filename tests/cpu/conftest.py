import pytest

import xpu_core


@pytest.fixture(autouse=True, scope="module")
def runtime():
    with xpu_core.activate(device="cpu") as runtime:
        yield runtime
