import pytest

import xpu_core
from support.hostile import HOSTILE
from support.kernels import run_norm


@pytest.fixture(scope="module")
def report():
    with xpu_core.activate(target="pvc,dg2") as runtime:
        run_norm(1024), run_norm(4096)
    return runtime.report()


@pytest.fixture(scope="module")
def hostile(report):
    texts = dict.fromkeys(("name", "location", "signature", "reason", "advice", "target", "decided_by"), HOSTILE)
    trial = report.kernels[-1].trials[0].model_copy(update={"error": HOSTILE, "mode": HOSTILE})
    kernel = report.kernels[-1].model_copy(update={**texts, "notes": (HOSTILE,), "trials": (trial,)})
    return report.model_copy(update={"kernels": (*report.kernels, kernel), "notes": (HOSTILE,), "device": HOSTILE})
