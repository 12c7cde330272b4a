"""The calls that reach Intel's driver, seen through Level Zero's tracing layer."""

from __future__ import annotations

import ctypes
from collections import Counter, defaultdict
from dataclasses import dataclass

import xpu_core

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p), ctypes.c_uint32, ctypes.c_void_p, ctypes.c_void_p)
_AFTER_THE_CALL = 1
_COUNTED = (
    "ModuleCreate ModuleDestroy KernelCreate KernelDestroy KernelSetArgumentValue KernelSetGroupSize "
    "KernelGetProperties MemAllocDevice MemAllocHost MemFree MemGetAllocProperties DeviceGetProperties EventCreate "
    "EventDestroy CommandListAppendLaunchKernel CommandListAppendMemoryCopy CommandListAppendBarrier "
    "CommandQueueExecuteCommandLists"
)


@dataclass
class Command:
    """A launch, copy or barrier. A local-memory argument is its size, and any other its bytes."""

    kind: str
    command_list: int
    signals: int = 0
    waits: tuple = ()
    grid: tuple = ()
    group: tuple = ()
    arguments: tuple = ()
    span: tuple = ()


@dataclass
class Loaded:
    context: int
    device: int
    native: bool
    code: bytes
    flags: str


def _word(params, index):
    return ctypes.c_uint64.from_address(params[index]).value


def _u32(params, index):
    return ctypes.c_uint32.from_address(params[index]).value


def _events(params, first):
    count = _u32(params, first + 1)
    waits = tuple((ctypes.c_uint64 * count).from_address(_word(params, first + 2))) if count else ()
    return {"signals": _word(params, first), "waits": waits}


def hidden_arguments(kernel):
    """What the driver should see after a kernel's own arguments: a null for each kind of scratch, then local memory."""
    (entry,) = xpu_core.read_spirv(kernel.asm["spv"]).entry_points
    has_local = entry.params[-1].kind == "local" if entry.params else False
    own = sum(kind != "constexpr" and kind is not None for kind in kernel.src.signature.values())
    own -= sum(name in kernel.src.signature for name in kernel.src.constants)  # before Triton 3.3, they have types
    return (8,) * (len(entry.params) - own - has_local) + (kernel.metadata.shared,) * has_local


class Trace:
    """Records inside a `with` block. Enter it before a kernel is loaded to see all of its arguments."""

    def __init__(self):
        self.calls, self.commands, self.modules, self.failures = Counter(), [], [], []
        self._arguments, self._groups = defaultdict(dict), {}
        self._ze, self._tracer = ctypes.CDLL("libze_loader.so.1"), ctypes.c_void_p()
        self._callbacks = {name: self._callback(name) for name in _COUNTED.split()}

    @property
    def launches(self):
        return [command for command in self.commands if command.kind == "launch"]

    def __enter__(self):
        description = (ctypes.c_uint64 * 3)(1, 0, 1)  # its type, no extension, and user data that must not be null
        assert self._ze.zelTracerCreate(description, ctypes.byref(self._tracer)) == 0
        for name, callback in self._callbacks.items():
            assert getattr(self._ze, f"zelTracer{name}RegisterCallback")(self._tracer, _AFTER_THE_CALL, callback) == 0
        assert self._ze.zelTracerSetEnabled(self._tracer, 1) == 0
        return self

    def __exit__(self, *error):
        assert self._ze.zelTracerSetEnabled(self._tracer, 0) == 0
        assert self._ze.zelTracerDestroy(self._tracer) == 0

    def _callback(self, name):
        record = getattr(self, f"_{name}", lambda params: None)

        def after(params, result, *user_data):
            self.calls[f"ze{name}"] += 1
            if result:
                self.failures.append((f"ze{name}", hex(result)))
            record(params)

        return _CALLBACK(after)

    def _ModuleCreate(self, params):
        _, _, form, size, code, flags = (ctypes.c_uint64 * 6).from_address(_word(params, 2))
        code, flags = ctypes.string_at(code, size), ctypes.string_at(flags).decode() if flags else ""
        self.modules.append(Loaded(_word(params, 0), _word(params, 1), form & 1 == 1, code, flags))

    def _KernelDestroy(self, params):
        self._arguments.pop(_word(params, 0), None)

    def _KernelSetArgumentValue(self, params):
        size, value = _word(params, 2), _word(params, 3)
        self._arguments[_word(params, 0)][_u32(params, 1)] = ctypes.string_at(value, size) if value else size

    def _KernelSetGroupSize(self, params):
        self._groups[_word(params, 0)] = tuple(_u32(params, index) for index in (1, 2, 3))

    def _CommandListAppendLaunchKernel(self, params):
        kernel, grid = _word(params, 1), tuple((ctypes.c_uint32 * 3).from_address(_word(params, 2)))
        arguments = tuple(value for _, value in sorted(self._arguments[kernel].items()))
        details = {"grid": grid, "group": self._groups.get(kernel), "arguments": arguments}
        self.commands.append(Command("launch", _word(params, 0), **_events(params, 3), **details))

    def _CommandListAppendMemoryCopy(self, params):
        span = tuple(_word(params, index) for index in (1, 2, 3))
        self.commands.append(Command("copy", _word(params, 0), **_events(params, 4), span=span))

    def _CommandListAppendBarrier(self, params):
        self.commands.append(Command("barrier", _word(params, 0), **_events(params, 1)))
