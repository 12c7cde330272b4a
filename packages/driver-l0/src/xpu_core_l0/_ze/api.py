"""The constants, structures and functions of Level Zero that this driver uses.

A test holds each against the installed `ze_api.h`, so names follow the header's: a member of an enum lacks only its
class's prefix, and the structure `DeviceProperties` is `ze_device_properties_t`.
"""

from __future__ import annotations

from ctypes import Structure, c_char, c_char_p, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from typing import Any, ClassVar


class Result(IntEnum):
    """`ZE_RESULT_*`."""

    SUCCESS = 0
    NOT_READY = 1
    ERROR_DEVICE_LOST = 0x70000001
    ERROR_OUT_OF_HOST_MEMORY = 0x70000002
    ERROR_OUT_OF_DEVICE_MEMORY = 0x70000003
    ERROR_MODULE_BUILD_FAILURE = 0x70000004
    ERROR_MODULE_LINK_FAILURE = 0x70000005
    ERROR_DEVICE_REQUIRES_RESET = 0x70000006
    ERROR_DEVICE_IN_LOW_POWER_STATE = 0x70000007
    ERROR_INSUFFICIENT_PERMISSIONS = 0x70010000
    ERROR_NOT_AVAILABLE = 0x70010001
    ERROR_DEPENDENCY_UNAVAILABLE = 0x70020000
    WARNING_DROPPED_DATA = 0x70020001
    ERROR_UNINITIALIZED = 0x78000001
    ERROR_UNSUPPORTED_VERSION = 0x78000002
    ERROR_UNSUPPORTED_FEATURE = 0x78000003
    ERROR_INVALID_ARGUMENT = 0x78000004
    ERROR_INVALID_NULL_HANDLE = 0x78000005
    ERROR_HANDLE_OBJECT_IN_USE = 0x78000006
    ERROR_INVALID_NULL_POINTER = 0x78000007
    ERROR_INVALID_SIZE = 0x78000008
    ERROR_UNSUPPORTED_SIZE = 0x78000009
    ERROR_UNSUPPORTED_ALIGNMENT = 0x7800000A
    ERROR_INVALID_SYNCHRONIZATION_OBJECT = 0x7800000B
    ERROR_INVALID_ENUMERATION = 0x7800000C
    ERROR_UNSUPPORTED_ENUMERATION = 0x7800000D
    ERROR_UNSUPPORTED_IMAGE_FORMAT = 0x7800000E
    ERROR_INVALID_NATIVE_BINARY = 0x7800000F
    ERROR_INVALID_GLOBAL_NAME = 0x78000010
    ERROR_INVALID_KERNEL_NAME = 0x78000011
    ERROR_INVALID_FUNCTION_NAME = 0x78000012
    ERROR_INVALID_GROUP_SIZE_DIMENSION = 0x78000013
    ERROR_INVALID_GLOBAL_WIDTH_DIMENSION = 0x78000014
    ERROR_INVALID_KERNEL_ARGUMENT_INDEX = 0x78000015
    ERROR_INVALID_KERNEL_ARGUMENT_SIZE = 0x78000016
    ERROR_INVALID_KERNEL_ATTRIBUTE_VALUE = 0x78000017
    ERROR_INVALID_MODULE_UNLINKED = 0x78000018
    ERROR_INVALID_COMMAND_LIST_TYPE = 0x78000019
    ERROR_OVERLAPPING_REGIONS = 0x7800001A
    WARNING_ACTION_REQUIRED = 0x7800001B
    ERROR_UNKNOWN = 0x7FFFFFFE


class Flag(IntEnum):
    """Other `ZE_*` constants. Equal values make aliases, which is harmless: none is looked up by value."""

    INIT_FLAG_GPU_ONLY = 1
    DEVICE_TYPE_GPU = 1
    DEVICE_PROPERTY_FLAG_SUBDEVICE = 2
    DEVICE_MODULE_FLAG_FP64 = 2
    DEVICE_FP_ATOMIC_EXT_FLAG_GLOBAL_ADD = 2
    MODULE_FORMAT_IL_SPIRV = 0
    MODULE_FORMAT_NATIVE = 1
    KERNEL_INDIRECT_ACCESS_FLAG_HOST = 1
    KERNEL_INDIRECT_ACCESS_FLAG_DEVICE = 2
    KERNEL_INDIRECT_ACCESS_FLAG_SHARED = 4
    COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE = 1
    COMMAND_QUEUE_MODE_ASYNCHRONOUS = 2
    EVENT_POOL_FLAG_HOST_VISIBLE = 1
    EVENT_POOL_FLAG_KERNEL_TIMESTAMP = 4
    EVENT_SCOPE_FLAG_HOST = 4


def _u32(*names: str) -> list[tuple[str, Any]]:
    return [(name, c_uint32) for name in names]


class Tagged(Structure):
    """A structure that starts with its own type and a pointer to an extension."""

    _fields_: ClassVar[Any] = [("stype", c_uint32), ("pNext", c_void_p)]
    STYPE: ClassVar[int]

    def __init__(self, **fields: object) -> None:
        super().__init__(stype=self.STYPE, **fields)


class DriverProperties(Tagged):
    STYPE = 0x1
    _fields_ = [("uuid", c_uint8 * 16), ("driverVersion", c_uint32)]


class DeviceProperties(Tagged):
    STYPE = 0x3
    _fields_ = [
        *_u32("type", "vendorId", "deviceId", "flags", "subdeviceId", "coreClockRate"),
        ("maxMemAllocSize", c_uint64),
        *_u32("maxHardwareContexts", "maxCommandQueuePriority", "numThreadsPerEU", "physicalEUSimdWidth"),
        *_u32("numEUsPerSubslice", "numSubslicesPerSlice", "numSlices"),
        ("timerResolution", c_uint64),
        *_u32("timestampValidBits", "kernelTimestampValidBits"),
        ("uuid", c_uint8 * 16),
        ("name", c_char * 256),
    ]


class DeviceComputeProperties(Tagged):
    STYPE = 0x4
    _fields_ = [
        *_u32("maxTotalGroupSize", "maxGroupSizeX", "maxGroupSizeY", "maxGroupSizeZ"),
        *_u32("maxGroupCountX", "maxGroupCountY", "maxGroupCountZ", "maxSharedLocalMemory", "numSubGroupSizes"),
        ("subGroupSizes", c_uint32 * 8),
    ]


class DeviceModuleProperties(Tagged):
    STYPE = 0x5
    _fields_ = [
        *_u32("spirvVersionSupported", "flags", "fp16flags", "fp32flags", "fp64flags"),
        *_u32("maxArgumentsSize", "printfBufferSize"),
        ("nativeKernelSupported", c_uint8 * 16),
    ]


class DeviceIpVersionExt(Tagged):
    STYPE = 0x1000F
    _fields_ = _u32("ipVersion")


class FloatAtomicExtProperties(Tagged):
    STYPE = 0x10003
    _fields_ = _u32("fp16Flags", "fp32Flags", "fp64Flags")


class CommandQueueGroupProperties(Tagged):
    STYPE = 0x6
    _fields_ = [("flags", c_uint32), ("maxMemoryFillPatternSize", c_size_t), ("numQueues", c_uint32)]


class DeviceMemoryProperties(Tagged):
    STYPE = 0x7
    _fields_ = [*_u32("flags", "maxClockRate", "maxBusWidth"), ("totalSize", c_uint64), ("name", c_char * 256)]


class ContextDesc(Tagged):
    STYPE = 0xD
    _fields_ = _u32("flags")


class CommandQueueDesc(Tagged):
    STYPE = 0xE
    _fields_ = _u32("ordinal", "index", "flags", "mode", "priority")


class CommandListDesc(Tagged):
    STYPE = 0xF
    _fields_ = _u32("commandQueueGroupOrdinal", "flags")


class EventPoolDesc(Tagged):
    STYPE = 0x10
    _fields_ = _u32("flags", "count")


class EventDesc(Tagged):
    STYPE = 0x11
    _fields_ = _u32("index", "signal", "wait")


class DeviceMemAllocDesc(Tagged):
    STYPE = 0x15
    _fields_ = _u32("flags", "ordinal")


class HostMemAllocDesc(Tagged):
    STYPE = 0x16
    _fields_ = _u32("flags")


class ModuleDesc(Tagged):
    STYPE = 0x1B
    _fields_ = [
        ("format", c_uint32),
        ("inputSize", c_size_t),
        ("pInputModule", c_char_p),
        ("pBuildFlags", c_char_p),
        ("pConstants", c_void_p),
    ]


class KernelDesc(Tagged):
    STYPE = 0x1D
    _fields_ = [("flags", c_uint32), ("pKernelName", c_char_p)]


class KernelProperties(Tagged):
    STYPE = 0x1E
    _fields_ = [
        *_u32("numKernelArgs", "requiredGroupSizeX", "requiredGroupSizeY", "requiredGroupSizeZ"),
        *_u32("requiredNumSubGroups", "requiredSubgroupSize", "maxSubgroupSize", "maxNumSubgroups"),
        *_u32("localMemSize", "privateMemSize", "spillMemSize"),
        ("uuid", c_uint8 * 32),
    ]


class KernelTimestampData(Structure):
    _fields_ = [("kernelStart", c_uint64), ("kernelEnd", c_uint64)]


class KernelTimestampResult(Structure):
    _fields_ = [("global", KernelTimestampData), ("context", KernelTimestampData)]


#: One letter for each parameter: `p` is a handle or pointer, `u` 32 bits, `q` 64 bits or a size.
FUNCTIONS = {
    "zeInit": "u",
    "zeDriverGet": "pp",
    "zeDriverGetProperties": "pp",
    "zeDriverGetExtensionFunctionAddress": "ppp",
    "zeDeviceGet": "ppp",
    "zeDeviceGetSubDevices": "ppp",
    "zeDeviceGetProperties": "pp",
    "zeDeviceGetComputeProperties": "pp",
    "zeDeviceGetModuleProperties": "pp",
    "zeDeviceGetMemoryProperties": "ppp",
    "zeDeviceGetCommandQueueGroupProperties": "ppp",
    "zeContextCreate": "ppp",
    "zeContextDestroy": "p",
    "zeModuleCreate": "ppppp",
    "zeModuleDestroy": "p",
    "zeModuleBuildLogGetString": "ppp",
    "zeModuleBuildLogDestroy": "p",
    "zeModuleGetNativeBinary": "ppp",
    "zeKernelCreate": "ppp",
    "zeKernelDestroy": "p",
    "zeKernelGetProperties": "pp",
    "zeKernelSetArgumentValue": "puqp",
    "zeKernelSetGroupSize": "puuu",
    "zeKernelSetIndirectAccess": "pu",
    "zeMemAllocDevice": "ppqqpp",
    "zeMemAllocHost": "ppqqp",
    "zeMemFree": "pp",
    "zeCommandQueueCreate": "pppp",
    "zeCommandQueueDestroy": "p",
    "zeCommandQueueExecuteCommandLists": "pupp",
    "zeCommandQueueSynchronize": "pq",
    "zeCommandListCreate": "pppp",
    "zeCommandListDestroy": "p",
    "zeCommandListClose": "p",
    "zeCommandListAppendBarrier": "ppup",
    "zeCommandListAppendMemoryCopy": "pppqpup",
    "zeCommandListAppendLaunchKernel": "ppppup",
    "zeEventPoolCreate": "ppupp",
    "zeEventPoolDestroy": "p",
    "zeEventCreate": "ppp",
    "zeEventDestroy": "p",
    "zeEventHostReset": "p",
    "zeEventQueryKernelTimestamp": "pp",
}
PARAMETER_TYPES: dict[str, Any] = {"p": c_void_p, "u": c_uint32, "q": c_uint64}
