"""Modules and the kernels in them."""

from __future__ import annotations

import ctypes

from xpu_core_l0._ze import api, loader
from xpu_core_l0._ze.handle import Owned


class Module(Owned):
    """Native code on one device, loaded or built from SPIR-V. A build can crash the process, so do it in a worker."""

    DESTROY = "zeModuleDestroy"

    def __init__(self, context: int, device: int, code: bytes, *, spirv_flags: str | None = None) -> None:
        description = api.ModuleDesc(
            format=api.Flag.MODULE_FORMAT_NATIVE if spirv_flags is None else api.Flag.MODULE_FORMAT_IL_SPIRV,
            inputSize=len(code),
            pInputModule=code,
            pBuildFlags=(spirv_flags or "").encode(),
        )
        handle, log = ctypes.c_void_p(), ctypes.c_void_p()
        try:
            loader.call("zeModuleCreate", context, device, description, handle, log)
        except loader.ZeError as error:
            raise loader.ZeError(error.call, error.code, _take_log(log.value)) from None
        super().__init__(handle.value or 0)
        self.log = _take_log(log.value)

    def native_binary(self) -> bytes:
        return loader.read_bytes("zeModuleGetNativeBinary", self.handle)


class Kernel(Owned):
    """An entry point of a module. Close it before the module."""

    DESTROY = "zeKernelDestroy"

    def __init__(self, module: Module, name: str) -> None:
        try:
            super().__init__(loader.create("zeKernelCreate", module.handle, api.KernelDesc(pKernelName=name.encode())))
        except loader.ZeError as error:
            # Only the module's build log names an unresolved symbol.
            raise loader.ZeError(error.call, error.code, module.log) from None

    def properties(self) -> api.KernelProperties:
        return loader.query("zeKernelGetProperties", self.handle, api.KernelProperties)


def _take_log(handle: int | None) -> str:
    if not handle:
        return ""
    try:
        return loader.read_bytes("zeModuleBuildLogGetString", handle).rstrip(b"\0").decode(errors="replace")
    finally:
        loader.call("zeModuleBuildLogDestroy", handle)
