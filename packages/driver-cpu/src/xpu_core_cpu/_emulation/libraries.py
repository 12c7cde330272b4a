"""Libraries that bring compiled SYCL kernels for `xpu`. Those need a real GPU, so each is steered to its other path."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterator
from unittest import mock

import torch

from xpu_core import Runtime
from xpu_core_cpu._emulation.places import GPU, put_storage

#: Unless this says no, Transformers downloads kernels from the Hub for each model that it loads onto `xpu`.
_HUB_KERNELS = "USE_HUB_KERNELS"


@contextlib.contextmanager
def without_sycl_kernels(runtime: Runtime) -> Iterator[None]:
    runtime.when_imported("bitsandbytes.backends.xpu", _without_native_library)
    runtime.when_imported("bitsandbytes", _with_xpu_kernels)
    is_unset = _HUB_KERNELS not in os.environ
    os.environ.setdefault(_HUB_KERNELS, "NO")
    try:
        yield
    finally:
        if is_unset:
            os.environ.pop(_HUB_KERNELS, None)


def _without_native_library() -> contextlib.AbstractContextManager[object]:
    """bitsandbytes takes any library that it has loaded, even its CPU's, for SYCL. With none it registers Triton."""
    module = importlib.import_module("bitsandbytes.cextension")
    return mock.patch.object(module, "lib", module.ErrorHandlerMockBNBNativeLibrary("The GPU is emulated."))


def _with_xpu_kernels() -> contextlib.AbstractContextManager[object]:
    # If it was imported before the emulation began, it saw no GPU and registered no kernels for one.
    importlib.import_module("bitsandbytes.backends.xpu.ops")
    return mock.patch.multiple(
        "bitsandbytes.functional", get_paged=_paged, fill=lambda state, value: state.fill_(value)
    )


def _paged(*shape: int, dtype: torch.dtype = torch.float32, device: object = None) -> torch.Tensor:
    """The state of a paged optimizer. The GPU can reach it, but it is not the allocator's and may lie on the host."""
    state = torch.empty(shape, dtype=dtype, device="cpu")
    put_storage(state.untyped_storage(), GPU, is_counted=False)
    return state
