"""The settings of xpu-core."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)

from xpu_core._formats.fields import PowerOfTwo
from xpu_core._model.chips import KNOWN_TARGETS, names_product, target_name
from xpu_core._model.errors import ConfigError
from xpu_core._model.modes import normalise_mode

Section = TypeVar("Section", bound=BaseModel)


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _split(value: Any) -> Any:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def _join_targets(value: Any) -> Any:
    names = _split(value)
    if not isinstance(names, list | tuple):
        return value
    targets = [target for name in names for target in _targets_in(str(name))]
    if wrong := next((target for target in targets if not re.fullmatch(r"[a-z0-9][\w.-]{0,63}", target)), None):
        raise ValueError(f"{wrong!r:.40} is no GPU's name. Put commas between names, as in bmg,pvc")
    return ",".join(dict.fromkeys(targets)) or None


def _targets_in(text: str) -> list[str]:
    """Split at spaces only if each word is a target: `bmg pvc` is two, and `Arc B580` is one."""
    whole, words = target_name(text), [target_name(word) for word in re.split(r"[\s;]+", text) if word]
    return words if whole not in KNOWN_TARGETS and set(words) <= KNOWN_TARGETS.keys() else [whole]


def _known_card(name: str) -> str:
    if not names_product(name):
        raise ValueError(f"{name!r:.40} is no known card, such as Arc Pro B60. Give its size as card_memory_bytes")
    return name


def _user_path(path: Path) -> Path:
    if "\0" in str(path):
        raise ValueError("a path cannot hold a null character")
    return Path(os.path.expanduser(path)).absolute()


def _check_names(value: Any, info: ValidationInfo) -> Any:
    """Plugins bring the checks, so `all` can be spelt out only once those are loaded."""
    names = [_lower(name) for name in _split(value)] if isinstance(value, str | list | tuple) else value
    if isinstance(names, list) and "all" in names and (known := (info.context or {}).get("checks")):
        in_all = [name for name, is_in_all in known.items() if is_in_all]
        return (*in_all, *(name for name in names if name not in ("all", *in_all)))
    return names


def _known_check(name: str, info: ValidationInfo) -> str:
    if (known := (info.context or {}).get("checks")) and name not in known:
        raise ValueError(f"Input should be {_one_of(known)}. If a plugin has it, install that or switch it on")
    return name


def _one_of(names: Iterable[str]) -> str:
    return " or ".join(", ".join(map(repr, names)).rsplit(", ", 1))


def _known_policy(name: str, info: ValidationInfo) -> str:
    """Policies come from plugins, so the name is checked only once they are loaded and passed in the context."""
    if (known := (info.context or {}).get("policies")) and name not in known:
        raise ValueError(f"Input should be {_one_of(known)}")
    return name


GrfMode = Annotated[str, BeforeValidator(normalise_mode)]
_Policy = Annotated[str, BeforeValidator(_lower), AfterValidator(_known_policy)]
_Check = Annotated[str, AfterValidator(_known_check)]
_Bytes = Annotated[int, Field(ge=0)]
_UserPath = Annotated[Path, AfterValidator(_user_path)]


class KernelConfig(BaseModel):
    """Settings for the kernels whose name matches a pattern. They win over the kernel's own options."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    grf_mode: GrfMode | None = None
    num_warps: PowerOfTwo | None = None
    sub_group_size: PowerOfTwo | None = None
    policy: _Policy | None = None
    spill_threshold_bytes: _Bytes | None = None


class Config(BaseModel):
    """All settings. `activate()` builds one from its arguments, `XPU_CORE_*` variables and `pyproject.toml`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    device: Annotated[Literal["auto", "gpu", "cpu", "cuda"], BeforeValidator(_lower)] = "auto"
    target: Annotated[str | None, BeforeValidator(_join_targets)] = None
    policy: _Policy | None = None
    spill_threshold_bytes: _Bytes = 0
    max_trials: Annotated[int, Field(ge=1)] = 6
    kernels: dict[str, KernelConfig] = {}
    tuning_file: _UserPath | None = None
    launcher: Annotated[Literal["auto", "triton"], BeforeValidator(_lower)] = "auto"
    build_only: bool = False
    check: Annotated[tuple[_Check, ...], BeforeValidator(_check_names)] = ()
    emulate_xpu: bool = False
    card: Annotated[str, AfterValidator(_known_card)] | None = None
    card_memory_bytes: Annotated[ByteSize, Field(ge=1)] | None = None
    profile: bool = False
    autotune: Annotated[Literal["best", "first", "all"] | None, BeforeValidator(_lower)] = None
    retune: bool = False
    build_timeout_s: Annotated[float, Field(gt=0, le=86400)] = 600
    workers: Annotated[int, Field(ge=1)] = Field(default_factory=lambda: min(len(os.sched_getaffinity(0)), 8))
    cache_dir: _UserPath = Field(default_factory=lambda: platformdirs.user_cache_path("xpu-core"))
    cache_max_bytes: Annotated[ByteSize, Field(ge=1 << 16)] = ByteSize(4 << 30)
    disable_plugins: Annotated[tuple[str, ...], BeforeValidator(lambda value: _split(_lower(value)))] = ()
    debug: bool = False

    @model_validator(mode="before")
    @classmethod
    def _keep_card(cls, values: Any) -> Any:
        """`target` keeps only the family of a product, and the products of a family differ in their memory."""
        names = _split(values.get("target")) if isinstance(values, dict) else None
        if isinstance(names, list | tuple) and names and names_product(str(names[0])):
            return values | {"card": str(names[0])}
        return values

    def for_kernel(self, name: str) -> KernelConfig:
        """The first entry of `kernels` whose shell-style pattern matches the name, or an empty one."""
        matches = (entry for pattern, entry in self.kernels.items() if fnmatch.fnmatchcase(name, pattern))
        return next(matches, KernelConfig())

    def spill_threshold_for(self, name: str) -> int:
        """The largest spill, in bytes, that is accepted of the kernel with this name."""
        own = self.for_kernel(name).spill_threshold_bytes
        return self.spill_threshold_bytes if own is None else own

    def section(self, name: str, model: type[Section]) -> Section:
        """The section that a plugin added with `xpu_config_sections`."""
        section = getattr(self, name, None)
        if not isinstance(section, model):
            raise ConfigError(f"The config has no section {name} of type {model.__name__}. Is its plugin switched off?")
        return section
