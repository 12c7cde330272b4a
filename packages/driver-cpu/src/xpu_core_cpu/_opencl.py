"""The few OpenCL calls that the CPU device needs, on Intel's runtime library."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import os
from ctypes import POINTER, byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from xpu_core import BuildError, LaunchError, MissingComponentError

INSTALL = "Install it: pip install intel-opencl-rt intel-cmplr-lib-rt (x86-64 only)"

_DEVICE_TYPE_CPU = 1 << 1
_PROGRAM_BINARY_SIZES, _PROGRAM_BINARIES, _PROGRAM_BUILD_LOG = 0x1165, 0x1166, 0x1183
_STATUS_NAMES = {
    -1: "CL_DEVICE_NOT_FOUND",
    -2: "CL_DEVICE_NOT_AVAILABLE",
    -3: "CL_COMPILER_NOT_AVAILABLE",
    -4: "CL_MEM_OBJECT_ALLOCATION_FAILURE",
    -5: "CL_OUT_OF_RESOURCES",
    -6: "CL_OUT_OF_HOST_MEMORY",
    -11: "CL_BUILD_PROGRAM_FAILURE",
    -30: "CL_INVALID_VALUE",
    -42: "CL_INVALID_BINARY",
    -44: "CL_INVALID_PROGRAM",
    -45: "CL_INVALID_PROGRAM_EXECUTABLE",
    -46: "CL_INVALID_KERNEL_NAME",
    -48: "CL_INVALID_KERNEL",
    -49: "CL_INVALID_ARG_INDEX",
    -50: "CL_INVALID_ARG_VALUE",
    -51: "CL_INVALID_ARG_SIZE",
    -52: "CL_INVALID_KERNEL_ARGS",
    -54: "CL_INVALID_WORK_GROUP_SIZE",
    -55: "CL_INVALID_WORK_ITEM_SIZE",
    -59: "CL_INVALID_OPERATION",
    -63: "CL_INVALID_GLOBAL_WORK_SIZE",
}
_P, _STATUS = c_void_p, POINTER(c_int32)
# Those whose last parameter receives the status return a handle. The others return the status.
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "clGetPlatformIDs": (c_uint32, _P, _P),
    "clGetDeviceIDs": (_P, c_uint64, c_uint32, _P, _P),
    "clCreateContext": (_P, c_uint32, _P, _P, _P, _STATUS),
    "clCreateCommandQueueWithProperties": (_P, _P, _P, _STATUS),
    "clCreateProgramWithIL": (_P, c_char_p, c_size_t, _STATUS),
    "clCreateProgramWithBinary": (_P, c_uint32, _P, _P, _P, _P, _STATUS),
    "clBuildProgram": (_P, c_uint32, _P, c_char_p, _P, _P),
    "clGetProgramBuildInfo": (_P, _P, c_uint32, c_size_t, _P, _P),
    "clGetProgramInfo": (_P, c_uint32, c_size_t, _P, _P),
    "clCreateKernel": (_P, c_char_p, _STATUS),
    "clSetKernelArg": (_P, c_uint32, c_size_t, c_char_p),
    "clSetKernelArgMemPointerINTEL": (_P, c_uint32, _P),
    "clEnqueueNDRangeKernel": (_P, _P, c_uint32, _P, _P, _P, c_uint32, _P, _P),
    "clFinish": (_P,),
    "clReleaseKernel": (_P,),
    "clReleaseProgram": (_P,),
}


@functools.cache
def find_library() -> Path | None:
    """The runtime from its wheel. The wheel's `.icd` file has a wrong path, so no loader is used."""
    try:
        wheel = importlib.metadata.distribution("intel-opencl-rt")
    except importlib.metadata.PackageNotFoundError:
        return None
    paths = (Path(str(wheel.locate_file(file))) for file in wheel.files or () if file.name == "libintelocl.so")
    return next((path.resolve() for path in paths if path.exists()), None)


class OpenCl:
    """One context and one in-order queue, for the life of the process."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        path = find_library()
        if path is None:
            raise MissingComponentError(f"Intel's OpenCL CPU runtime is absent. {INSTALL}")
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise MissingComponentError(f"Intel's OpenCL CPU runtime does not load ({error}). {INSTALL}") from None
        self._functions = {name: getattr(library, name) for name in _PARAMETERS}
        for name, function in self._functions.items():
            function.argtypes = _PARAMETERS[name]
            function.restype = c_void_p if _PARAMETERS[name][-1] is _STATUS else c_int32
        platform, self._device = c_void_p(), c_void_p()
        self.call("clGetPlatformIDs", 1, byref(platform), None)
        self.call("clGetDeviceIDs", platform, _DEVICE_TYPE_CPU, 1, byref(self._device), None)
        self._context = self.create("clCreateContext", None, 1, byref(self._device), None, None)
        self.queue = self.create("clCreateCommandQueueWithProperties", self._context, self._device, None)

    def call(self, name: str, *args: object) -> None:
        if status := self._functions[name](*args):
            raise _failure(name, status)

    def create(self, name: str, *args: object) -> int:
        status = c_int32()
        handle: int = self._functions[name](*args, byref(status))
        if status.value:
            raise _failure(name, status.value)
        return handle

    def compile(self, spirv: bytes, kernel_name: str, flags: str) -> bytes:
        """Build SPIR-V into a program binary, which loads in milliseconds."""
        program = self.create("clCreateProgramWithIL", self._context, spirv, len(spirv))
        try:
            self.call("clReleaseKernel", self._finish(program, kernel_name, flags))
            size = c_size_t()
            self.call("clGetProgramInfo", program, _PROGRAM_BINARY_SIZES, 8, byref(size), None)
            binary = ctypes.create_string_buffer(size.value)
            self.call("clGetProgramInfo", program, _PROGRAM_BINARIES, 8, byref(ctypes.cast(binary, c_void_p)), None)
            return binary.raw
        except LaunchError as error:
            raise BuildError(str(error), log=self._build_log(program)) from None
        finally:
            self.call("clReleaseProgram", program)

    def load(self, binary: bytes, kernel_name: str) -> int:
        """A kernel handle, which keeps its program alive."""
        sizes, binaries = byref(c_size_t(len(binary))), byref(c_char_p(binary))
        program = self.create("clCreateProgramWithBinary", self._context, 1, byref(self._device), sizes, binaries, None)
        try:
            return self._finish(program, kernel_name)
        finally:
            self.call("clReleaseProgram", program)

    def _finish(self, program: int, kernel_name: str, flags: str = "") -> int:
        self.call("clBuildProgram", program, 1, byref(self._device), flags.encode(), None, None)
        return self.create("clCreateKernel", program, kernel_name.encode())

    def _build_log(self, program: int) -> str:
        size = c_size_t()
        self.call("clGetProgramBuildInfo", program, self._device, _PROGRAM_BUILD_LOG, 0, None, byref(size))
        log = ctypes.create_string_buffer(size.value + 1)
        self.call("clGetProgramBuildInfo", program, self._device, _PROGRAM_BUILD_LOG, size, log, None)
        return log.value.decode(errors="replace")


def _failure(call: str, status: int) -> LaunchError:
    return LaunchError(f"{call} failed with {_STATUS_NAMES.get(status, 'status')} ({status}) on the CPU device")
