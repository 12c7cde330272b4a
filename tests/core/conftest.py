import pytest

import xpu_core
from support.kernels import run_norm


@pytest.fixture
def decide():
    """Run the norm kernel for pvc, check its result, and give its record."""

    def decide(width, options=None, **settings):
        with xpu_core.activate(**{"target": "pvc", **settings}) as runtime:
            run_norm(width, **options or {})
        (record,) = runtime.report().kernels
        return record

    return decide
