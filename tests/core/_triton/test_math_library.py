"""A kernel that is linked with an extract of Triton's math library has the code that the whole library gives it."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from support.stand_ins import without_native_builds
from xpu_core._triton import lowering, stages


@triton.jit
def calls(x, KIND: tl.constexpr):
    value = tl.load(x + tl.arange(0, 64))
    if KIND == "several":
        value = libdevice.tanh(value) + libdevice.pow(value, value) + libdevice.erfinv(value).to(tl.bfloat16)
    elif KIND == "assert":
        tl.device_assert(value > 0, "not positive")
    tl.store(x + tl.arange(0, 64), value + tl.sum(value))


@pytest.mark.parametrize("kind", ["none", "several", "assert"])
def test_the_code_is_the_same(kind, monkeypatch, tmp_path):
    requests, run_stages = [], lowering.run_stages
    monkeypatch.setattr(lowering, "run_stages", lambda *args: requests.append(args[:2]) or run_stages(*args))
    with without_native_builds("bmg", build_only=True, cache_dir=tmp_path):
        spirv = calls.warmup(torch.float32, kind, grid=(1,), debug=True).asm["spv"]
    ((request, text),) = requests
    del request["sharing"]
    facts, whole = stages.lower(request, text)
    assert spirv == whole[: facts["spirv_bytes"]]
    (extract,) = tmp_path.rglob("*.library")
    assert extract.stat().st_size < 200_000
