"""The built-in plugin that offers NVIDIA GPUs, for `device="cuda"` only. There, a GRF mode is a register cap."""

from __future__ import annotations

from xpu_core._config.model import Config
from xpu_core._model.targets import Target
from xpu_core._model.types import Device, Unavailable
from xpu_core._plugins.hookspecs import hookimpl
from xpu_core._triton.installation import distributions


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
                driver="cuda",
                description=gpu.name,
                torch_type="cuda",
                index=index,
                target=target,
                compute_units=target.cores,
            )
        )
    return devices
