"""Clocks and memory gauges for whichever GPU PyTorch sees, Intel's or NVIDIA's."""

import statistics
import time
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

Step = Callable[[], object]


def find_gpu() -> str:
    """The device type of this machine's GPU."""
    for name in ("xpu", "cuda"):
        if torch.get_device_module(name).is_available():
            return name
    raise SystemExit("This benchmark needs a GPU, and PyTorch sees none. Use --check to verify results without one.")


def device_ms(step: Step, device: str, repeats: int = 10, rounds: int = 3, named: str = "") -> float:
    """The summed time of a step's kernels whose names hold `named`: the median over rounds of the repeats' mean."""
    gpu = torch.get_device_module(device)
    for _ in range(3):
        step()
    means = []
    for _ in range(rounds):
        gpu.synchronize()
        with profile(activities=[getattr(ProfilerActivity, device.upper())]) as profiler:
            for _ in range(repeats):
                step()
            gpu.synchronize()
        events = [event for event in profiler.events() if event.device_type.name == device.upper()]
        events = [event for event in events if named in event.name]
        if not events:
            raise RuntimeError("PyTorch's profiler recorded no kernels on this device.")
        means.append(sum(event.time_range.elapsed_us() for event in events) / repeats / 1e3)
    return statistics.median(means)


def wall_ms(steps: dict[str, Step], device: str, repeats: int, rounds: int) -> dict[str, float]:
    """The median wall time of each step. They take turns, so that a drifting clock rate treats all alike."""
    gpu = torch.get_device_module(device)
    means: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            gpu.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                step()
            gpu.synchronize()
            means[name].append((time.perf_counter() - start) / repeats * 1e3)
    return {name: statistics.median(times[1:]) for name, times in means.items()}


def extra_gib(step: Step, device: str) -> float:
    """The most memory that a step holds beyond what was allocated before it."""
    gpu = torch.get_device_module(device)
    step()
    gpu.synchronize()
    gpu.reset_peak_memory_stats()
    before = gpu.memory_allocated()
    step()
    return float((gpu.max_memory_allocated() - before) / 2**30)


def core_bytes(device: str) -> int:
    """What one core can hold of a row: its local memory, which is about as large as its registers."""
    properties = torch.get_device_module(device).get_device_properties()
    return properties.shared_memory_per_block_optin if device == "cuda" else properties.local_mem_size


def copy_rate(device: str) -> float:
    """Bytes read plus bytes written per millisecond, in a copy of 1 GiB."""
    source = torch.randn(2**28, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_ms(lambda: target.copy_(source), device)
