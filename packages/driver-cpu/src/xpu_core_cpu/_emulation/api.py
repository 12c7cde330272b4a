"""`torch.xpu` and `torch.accelerator` for one GPU whose work has ended whenever it is asked."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
import triton
from torch import Tensor

from xpu_core import Config, MissingComponentError, Target, describe_product
from xpu_core_cpu._emulation.memory import allocator
from xpu_core_cpu._emulation.places import XPU, names_xpu

#: These need no device, or reach it only through those that are replaced.
_LEFT_ALONE = ("streams", "default_generators", "StreamContext", "get_arch_list", "get_gencode_flags")


class Event:
    def __init__(self, *args: object, **options: object) -> None:
        self._seconds = 0.0

    def record(self, stream: object = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: Event) -> float:
        return (end._seconds - self._seconds) * 1e3

    def synchronize(self) -> None:
        """There is nothing to wait for."""

    def wait(self, stream: object = None) -> None:
        """There is nothing to wait for."""

    def query(self) -> bool:
        return True


class Stream(contextlib.nullcontext[Any]):
    device, device_index, sycl_queue, stream_id = XPU, 0, 0, 0

    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(self)

    def _wait(self, other: object = None) -> None:
        """There is nothing to wait for."""

    synchronize = wait_event = wait_stream = _wait

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record()
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False


class DeviceGuard(contextlib.nullcontext[None]):
    def __init__(self, device: object) -> None:
        super().__init__()
        names_xpu(None if device == -1 else device)


class Properties(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"The emulated GPU has no property {name}. It has: {', '.join(vars(self))}")


def describe(target: Target, config: Config) -> dict[str, Any]:
    """The card's properties. An integrated GPU has the memory of this machine, unless the config gives a size."""
    product, memory_gib = describe_product(target.name, config.card)
    arch = triton.runtime.driver.active.get_current_target().arch
    told = {key: value for key, value in arch.items() if key not in ("arch", "core_clock_rate")}
    return {key: value for key, value in told.items() if not key.startswith("_")} | {
        "name": product,
        "platform_name": "xpu-core's emulation on the CPU",
        "vendor": "Intel(R) Corporation",
        "type": "gpu",
        "device_id": target.device_id,
        "max_compute_units": told["gpu_eu_count"],
        "local_mem_size": target.local_memory_bytes,
        "total_memory": config.card_memory_bytes
        or memory_gib << 30
        or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "is_integrated_gpu": not memory_gib,
        "has_fp16": True,
        "has_atomic64": True,
    }


def replacements() -> list[tuple[Any, dict[str, Any]]]:
    """For each module, what takes the place of its names. Those that are not emulated raise an error that says so."""
    stream, random = Stream(), torch.default_generator

    def card() -> dict[str, Any]:
        return allocator.cards[-1].properties

    def set_fraction(fraction: float, device: object = None) -> None:
        DeviceGuard(device)
        if not isinstance(fraction, float) or not 0 < fraction <= 1:
            raise ValueError(f"The fraction of memory must be a float above 0 and at most 1, not {fraction!r}")
        allocator.cards[-1].fraction = fraction

    def of_device(answer: Callable[[], object]) -> Callable[..., object]:
        def ask(device: object = None) -> object:
            DeviceGuard(device)
            return answer()

        return ask

    def always(answer: object) -> Callable[..., object]:
        return lambda *args, **options: answer

    memory = {
        "memory_allocated": of_device(lambda: allocator.allocated["all"].current),
        "max_memory_allocated": of_device(lambda: allocator.allocated["all"].peak),
        "memory_reserved": of_device(lambda: allocator.reserved["all"].current),
        "max_memory_reserved": of_device(lambda: allocator.reserved["all"].peak),
        "memory_stats": of_device(allocator.flat_statistics),
        "reset_peak_memory_stats": of_device(allocator.reset_peaks),
        "reset_accumulated_memory_stats": of_device(allocator.reset_totals),
        "empty_cache": allocator.empty_cache,
    }
    xpu_memory = memory | {
        "memory_stats_as_nested_dict": of_device(allocator.nested_statistics),
        "mem_get_info": of_device(allocator.free_and_total),
        "get_per_process_memory_fraction": of_device(lambda: allocator.cards[-1].fraction),
        "set_per_process_memory_fraction": set_fraction,
    }
    accelerator_memory = memory | {"get_memory_info": xpu_memory["mem_get_info"], "empty_host_cache": always(None)}
    both = {
        "is_available": always(True),
        "device_count": always(1),
        "current_stream": of_device(lambda: stream),
        "synchronize": of_device(lambda: None),
        "set_stream": always(None),
    }
    xpu = {
        "get_device_capability": of_device(lambda: dict(card())),
        "get_device_properties": of_device(lambda: Properties(**card())),
        "get_device_name": of_device(lambda: card()["name"]),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or card()["has_bfloat16_conversions"],
        "is_tf32_supported": lambda: card()["has_subgroup_matrix_multiply_accumulate_tensor_float32"],
        "is_current_stream_capturing": always(False),
        "is_initialized": always(True),
        "init": always(None),
        "current_device": always(0),
        "set_device": of_device(lambda: None),
        "device_memory_used": xpu_memory["memory_reserved"],
        "device": DeviceGuard,
        "device_of": always(contextlib.nullcontext()),
        "stream": always(contextlib.nullcontext()),
        "Stream": Stream,
        "Event": Event,
        **dict.fromkeys(("manual_seed", "manual_seed_all"), lambda seed: random.manual_seed(int(seed)) and None),
        **dict.fromkeys(("seed", "seed_all"), lambda: random.seed() and None),
        "initial_seed": random.initial_seed,
        "get_rng_state": of_device(random.get_state),
        "get_rng_state_all": lambda: [random.get_state()],
        "set_rng_state": lambda new_state, device=None: random.set_state(new_state) and None,
        "set_rng_state_all": lambda new_states: random.set_state(*new_states) and None,
        "_lazy_init": _refusal("This use of the xpu device"),
    }
    accelerator = {
        "current_accelerator": always(torch.device("xpu")),
        "current_device_index": always(0),
        "set_device_index": of_device(lambda: None),
        "device_index": DeviceGuard,
    }
    modules: dict[Any, dict[str, Any]] = {
        torch.xpu: _refusals(torch.xpu) | both | xpu | xpu_memory,
        torch.xpu.memory: xpu_memory,
        torch.accelerator: _refusals(torch.accelerator) | both | accelerator | accelerator_memory,
    }
    modules[Tensor] = {"record_stream": always(None)}
    if hasattr(torch.accelerator, "memory"):
        modules[torch.accelerator.memory] = accelerator_memory
    return [(module, {name: _apart(value) for name, value in names.items()}) for module, names in modules.items()]


def _apart(value: Any) -> Any:
    """Dynamo refuses one function under two of PyTorch's names."""
    return value if isinstance(value, type) else lambda *args, **options: value(*args, **options)


def _refusals(module: ModuleType) -> dict[str, Any]:
    refusals: dict[str, Any] = {}
    for name in set(module.__all__) - set(_LEFT_ALONE):
        refuse, is_class = _refusal(f"{module.__name__}.{name}"), isinstance(getattr(module, name, None), type)
        refusals[name] = type(name, (), {"__init__": refuse}) if is_class else refuse
    return refusals


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **options: object) -> NoReturn:
        raise MissingComponentError(f"{what} is not emulated by emulate_xpu. It needs a real Intel GPU")

    return refuse
