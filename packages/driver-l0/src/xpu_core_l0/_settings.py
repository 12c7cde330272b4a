"""The `l0` section of the config."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

SECTION = "l0"


class Settings(BaseModel):
    """Where Intel's compiler is, and how to reach it for a GPU that is not present."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    #: A folder of unpacked packages to use before the system's. The default is `opt/intel-gpu` under `sys.prefix`.
    stack_dir: Path | None = None
    #: `auto` takes the simulated Level Zero driver where it has the GPU, and ocloc for the others.
    builder: Literal["auto", "level-zero", "ocloc"] = "auto"
