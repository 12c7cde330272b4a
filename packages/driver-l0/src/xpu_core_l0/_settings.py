"""The `l0` section of the config."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

SECTION = "l0"


class Settings(BaseModel):
    """Where Intel's compiler is, and how to reach it for a GPU that is not present."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    #: The only compiler to use, by its name in `xpu-core compiler list`. By default, the newest that knows the target.
    compiler: str | None = None
    #: A folder of unpacked packages, which is asked before any other compiler.
    stack_dir: Path | None = None
    #: `auto` takes the simulated Level Zero driver where it has the GPU, and ocloc for the others.
    builder: Literal["auto", "level-zero", "ocloc"] = "auto"
