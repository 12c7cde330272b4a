"""Lists the GPUs of `torch.xpu`. They are taken from its queues, so the numbering always matches PyTorch's."""

from __future__ import annotations

import functools
import glob
import sys
import warnings
from dataclasses import dataclass

from xpu_core import Device, LaunchError, MissingComponentError, Unavailable, Workers
from xpu_core_l0 import _sycl
from xpu_core_l0._build import compilers, simulation
from xpu_core_l0._ze.device import Gpu, describe

DRIVER = "l0"
_WHAT = "Intel GPU"
_GET_TORCH = "Install PyTorch's xpu build"


@dataclass(frozen=True)
class Placement:
    """The SYCL queue, Level Zero context and GPU behind one `xpu:index`."""

    index: int
    queue: int
    context: int
    gpu: Gpu

    def wait(self) -> None:
        """Wait for the work of all of PyTorch's streams on this device."""
        import torch

        torch.xpu.synchronize(self.index)

    def is_capturing(self) -> bool:
        """Whether PyTorch is recording a graph in this thread."""
        import torch

        return bool(getattr(torch.xpu, "is_current_stream_capturing", bool)())


def placement(index: int | None = None) -> Placement:
    if absent := _why_absent():
        raise MissingComponentError(str(absent))
    import torch

    index = torch.xpu.current_device() if index is None else index
    if not 0 <= index < (count := _count()):
        raise MissingComponentError(f"There is no xpu:{index}. Give an index below {count}")
    queue = torch.xpu.current_stream(index).sycl_queue
    context, device = _sycl.shim().native_handles(queue)
    return Placement(index, queue, context, describe(device))


def list_devices(workers: Workers, *, wanted: bool = True, warns: bool = False) -> list[Device | Unavailable]:
    if absent := _why_absent():
        return [absent]
    if not wanted:  # describing a GPU would initialise it
        return [Unavailable(_WHAT, "the config asks for another device", 'Set device to "auto" or "gpu"')]
    try:
        count = _count()
        _sycl.shim(workers)
        offers = [_device(placement(index), workers) for index in range(count)]
    except (LaunchError, MissingComponentError) as error:
        reason, _, remedy = str(error).partition(". ")
        offers = [Unavailable(_WHAT, reason, remedy or "Update Intel's GPU driver")]
    for offer in offers:
        if isinstance(offer, Unavailable) and warns:
            _warn_once(offer)
    return offers


def _count() -> int:
    import torch

    torch.xpu.current_device()  # initialises torch.xpu; before that, its count is only an estimate
    return torch.xpu.device_count()


@functools.cache
def _warn_once(offer: Unavailable) -> None:
    warnings.warn(
        f"xpu-core cannot use its own launcher on this GPU, and leaves it to Triton's slower one: {offer.reason}. "
        f"{offer.remedy}.",
        RuntimeWarning,
        stacklevel=1,
    )


def _why_absent() -> Unavailable | None:
    no_driver = "With one in the machine, install Intel's GPU driver and join the group `render`"
    # Importing PyTorch takes seconds, so skip it on a machine that clearly has no GPU.
    if "torch" not in sys.modules and not _has_device_file():
        return Unavailable(_WHAT, "this machine shows no GPU", no_driver)
    try:
        import torch
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            return Unavailable(_WHAT, "PyTorch is not installed", _GET_TORCH)
        remedy = "Reinstall it with its dependencies, and take any other oneAPI out of LD_LIBRARY_PATH"
        return Unavailable(_WHAT, f"PyTorch does not load ({error})", remedy)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns of a count of zero
        if hasattr(torch, "xpu") and torch.xpu.is_available():
            return None
    if not _has_device_file():
        return Unavailable(_WHAT, "this machine shows no GPU", no_driver)
    if not getattr(torch.version, "xpu", None):
        return Unavailable(_WHAT, f"PyTorch {torch.__version__} was built without torch.xpu", _GET_TORCH)
    return Unavailable(_WHAT, "torch.xpu finds none", f"{no_driver}; check ZE_AFFINITY_MASK")


def _has_device_file() -> bool:
    return bool(simulation.is_on() or glob.glob("/dev/dri/renderD*") or glob.glob("/dev/dxg"))


def _device(place: Placement, workers: Workers) -> Device | Unavailable:
    gpu = place.gpu
    target = compilers.for_present_gpu(gpu, workers)
    if isinstance(target, Unavailable):
        return target
    tiles = len(gpu.tiles())
    shape = "one tile, " if gpu.is_tile else f"{tiles} tiles, " if tiles > 1 else ""
    return Device(
        driver=DRIVER,
        description=f"{gpu.name} ({shape}{gpu.cores} cores, {gpu.memory_bytes / 2**30:.0f} GiB)",
        torch_type="xpu",
        index=place.index,
        target=target,
        compute_units=gpu.cores,
        simulated=simulation.is_on(),
    )
