"""A third-party GRF policy: attention kernels get 256 registers, whether or not they spill at 128.

Install it with `pip install examples/grf-policy`. Choose other kernels in `pyproject.toml`:

    [tool.xpu-core.attention]
    prefix = "flash"
"""

from pydantic import BaseModel

import xpu_core


class Settings(BaseModel):
    prefix: str = "attn"


@xpu_core.hookimpl
def xpu_config_sections():
    return {"attention": Settings}


@xpu_core.hookimpl
def xpu_select_grf(kernel, target, config):
    is_attention = kernel.name.startswith(config.section("attention", Settings).prefix)
    if is_attention and kernel.num_warps <= target.max_warps("256", kernel.sub_group_size):
        return xpu_core.GrfChoice(mode="256", reason="attention is register bound")
    return None  # leave it to the next policy
