"""Extensions of Intel's driver that Level Zero's own header does not declare. A driver that lacks one ignores it."""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_size_t, c_uint32, c_void_p

from xpu_core_l0._ze import api, loader


class _RegisterFileSizes(api.Tagged):
    STYPE = 0x30010
    _fields_ = (("count", c_uint32), ("sizes", c_void_p))


class _Bfloat16Atomics(api.Tagged):
    STYPE = 0x30020
    _fields_ = (("flags", c_uint32),)


def register_sizes(device: int) -> tuple[int, ...]:
    sizes = (c_uint32 * 64)()
    answer = _module_properties(device, _RegisterFileSizes(count=len(sizes), sizes=ctypes.addressof(sizes)))
    return tuple(sorted(filter(None, sizes[: answer.count])))


def has_16_bit_atomics(device: int) -> bool:
    """Whether both float16 and bfloat16 have an atomic add. Triton has one switch for the two."""
    half = _module_properties(device, api.FloatAtomicExtProperties()).fp16Flags
    bfloat = _module_properties(device, _Bfloat16Atomics()).flags
    return bool(half & bfloat & api.Flag.DEVICE_FP_ATOMIC_EXT_FLAG_GLOBAL_ADD)


def driver_version(driver: int) -> str:
    """The version string that SYCL and PyTorch would report."""
    function = c_void_p()
    try:
        loader.call("zeDriverGetExtensionFunctionAddress", driver, b"zeIntelGetDriverVersionString", function)
    except loader.ZeError:
        number = loader.query("zeDriverGetProperties", driver, api.DriverProperties).driverVersion
        return f"{number >> 24}.{number >> 16 & 0xFF}.{number & 0xFFFF}"
    text, size = ctypes.create_string_buffer(256), c_size_t(255)
    ctypes.CFUNCTYPE(c_uint32, c_void_p, c_char_p, c_void_p)(function.value or 0)(driver, text, ctypes.byref(size))
    return text.value.decode()


def _module_properties(device: int, extension: api.Tagged) -> api.Tagged:
    loader.call("zeDeviceGetModuleProperties", device, api.DeviceModuleProperties(pNext=ctypes.addressof(extension)))
    return extension
