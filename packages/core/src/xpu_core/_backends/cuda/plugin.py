"""The built-in plugin `cuda`: NVIDIA GPUs, for `device="cuda"` only. There, a GRF mode is a register cap."""

from __future__ import annotations

from xpu_core._config.model import Config
from xpu_core._model.targets import Target
from xpu_core._model.types import Build, Device, Launcher, NativeCode, Program, Unavailable
from xpu_core._plugins.hookspecs import hookimpl
from xpu_core._triton.installation import distributions

_DRIVER = "cuda"
_SPILL_SLOT_BYTES = 4 * 32  # Triton counts 32-bit slots of one lane, and our reports count a whole warp's bytes


@hookimpl
def xpu_devices(config: Config) -> list[Device | Unavailable]:
    if config.device != "cuda":
        return []
    import torch

    if not torch.cuda.is_available() or torch.version.hip:
        return [Unavailable("CUDA", "PyTorch sees no NVIDIA GPU", "Install a CUDA build of PyTorch and a driver")]
    compiler = f"ptxas of {', '.join(map(' '.join, distributions().items()))}"
    devices: list[Device | Unavailable] = []
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        target = Target(
            name=f"sm_{gpu.major}{gpu.minor}",
            kind="cuda",
            cores=gpu.multi_processor_count,
            engines_per_core=4,
            register_bytes=128,
            threads_by_registers=tuple(
                (cap, min(512 // cap, gpu.max_threads_per_multi_processor // 128)) for cap in (32, 64, 128, 255)
            ),
            sub_group_sizes=(32,),
            local_memory_bytes=gpu.shared_memory_per_multiprocessor,
            compiler=f"{compiler} for {gpu.name}",
            compiler_version=compiler,
        )
        devices.append(
            Device(
                driver=_DRIVER,
                description=gpu.name,
                torch_type="cuda",
                index=index,
                target=target,
                compute_units=target.cores,
            )
        )
    return devices


@hookimpl
def xpu_compile(program: Program, target: Target) -> NativeCode | None:
    """Triton has already run ptxas. The driver tells the registers and the spills when it loads the result."""
    if target.kind != "cuda":
        return None
    from xpu_core._triton import nvidia

    kernel = nvidia.loaded(program, program.triton_kernel.kernel)
    return NativeCode(binary=kernel.kernel, registers=kernel.n_regs, spill_bytes=kernel.n_spills * _SPILL_SLOT_BYTES)


@hookimpl
def xpu_launch(build: Build, device: Device) -> Launcher | None:
    if device.driver != _DRIVER:
        return None
    from xpu_core._triton import nvidia

    return nvidia.CudaLauncher(nvidia.loaded(build.program, build.binary))
