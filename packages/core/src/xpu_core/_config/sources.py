"""Reads the settings. Arguments override `XPU_CORE_*` variables, which override `pyproject.toml`."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from xpu_core._config.model import Config
from xpu_core._formats.files import MAX_DEPTH, explain, is_too_deep, nearest, read_bytes, tidy_keys
from xpu_core._model.errors import ConfigError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PREFIX = "XPU_CORE_"
_MAX_TOML_BYTES = 4 << 20
#: Refused before parsing, because tomllib's time is quadratic in the length of a dotted key.
_HUGE_DOTTED_KEY = re.compile(r"""(?:\.[\w"' \t-]{1,64}){256}""")
_PATH_KEYS = ("cache_dir", "tuning_file")


def load_config(
    arguments: Mapping[str, Any],
    sections: Mapping[str, type[BaseModel]] | None = None,
    disabled: Sequence[str] = (),
    policies: Sequence[str] = (),
    checks: Mapping[str, bool] | None = None,
) -> Config:
    """Read, merge and validate all sources.

    This runs twice: first without `sections`, to learn which plugins to load, when unknown keys are ignored; then with
    the plugins' sections, when they are errors. The section of a `disabled` plugin is always ignored.
    `policies` and `checks` are the names that plugins have added, the latter with whether `all` includes each.
    """
    model = _with_sections(sections or {})
    pyproject = _find_pyproject()

    def is_validated(key: str) -> bool:
        return key in model.model_fields or (sections is not None and str(key).lower() not in map(str.lower, disabled))

    sources = {
        str(pyproject): _from_pyproject(pyproject) if pyproject else {},
        f"the {_PREFIX}* variables": _from_environment(model, is_validated),
        "the arguments": arguments,
    }
    merged: dict[str, Any] = {}
    for origin, values in sources.items():
        values = {key: value for key, value in tidy_keys(values, model).items() if is_validated(key)}
        merged = merge_settings(merged, values)
        try:
            config = model.model_validate(merged, context={"policies": policies, "checks": checks})
        except ValidationError as error:
            raise ConfigError(f"Wrong setting in {origin}: {explain(error, model)}") from None
    return config


def merge_settings(weak: Mapping[str, Any], strong: Mapping[str, Any]) -> dict[str, Any]:
    """Merge tables key by key. The stronger source's keys come first, so that its kernel patterns match first."""
    merged = {**strong, **{key: value for key, value in weak.items() if key not in strong}}
    for key, value in strong.items():
        if isinstance(value, Mapping) and isinstance(weak.get(key), Mapping):
            merged[key] = merge_settings(weak[key], value)
    return merged


def _with_sections(sections: Mapping[str, type[BaseModel]]) -> type[Config]:
    """A subclass of `Config` with a field for each plugin's section."""
    fields: dict[str, Any] = {}
    for name, section in sections.items():
        settings = {"model_config": ConfigDict(frozen=True, extra="forbid"), "__module__": section.__module__}
        strict = type(section.__name__, (section,), settings)
        fields[name] = (strict, Field(default_factory=strict))
    return create_model("Config", __base__=Config, **fields) if fields else Config


def _find_pyproject() -> Path | None:
    try:
        here = Path.cwd()
    except FileNotFoundError:  # the working directory has been deleted
        return None
    return next((path for folder in (here, *here.parents) if (path := folder / "pyproject.toml").is_file()), None)


def _from_pyproject(path: Path) -> dict[str, Any]:
    try:
        text = read_bytes(path, _MAX_TOML_BYTES).decode("utf-8-sig")
        if _HUGE_DOTTED_KEY.search(text) or is_too_deep(table := tomllib.loads(text)):
            raise RecursionError
    except RecursionError:
        raise ConfigError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels") from None
    except ValueError as error:
        raise ConfigError(f"Cannot read {path}, which must be TOML in UTF-8: {error}") from None
    for wanted in ("tool", "xpu-core"):
        found = [value for key, value in table.items() if key.lower().replace("_", "-") == wanted]
        if len(found) > 1 or not all(isinstance(value, dict) for value in found):
            raise ConfigError(f"In {path}, [tool.xpu-core] must be one table")
        table = found[0] if found else {}
    table = tidy_keys(table, Config)
    for key in _PATH_KEYS:
        if isinstance(table.get(key), str):
            table[key] = path.parent / os.path.expanduser(table[key])
    return table


def _from_environment(model: type[Config], is_validated: Callable[[str], bool]) -> dict[str, Any]:
    """`XPU_CORE_A__B` sets key `b` of table `a`. A kernel pattern may itself contain `__`, and keeps its case."""
    values: dict[str, Any] = {"debug": True} if os.environ.get("TRITON_DEBUG") == "1" else {}
    for name, text in sorted(os.environ.items(), key=lambda item: "__" in item[0]):
        if not name.upper().startswith(_PREFIX):
            continue
        key, _, rest = name[len(_PREFIX) :].partition("__")
        if (key := key.lower()) not in model.model_fields and is_validated(key):
            raise ConfigError(f"The variable {name} names no setting. {nearest(key, model.model_fields)}")
        if not text:
            continue
        value = _decoded(name, text) if text.lstrip().startswith(("{", "[")) and key not in _PATH_KEYS else text
        if key == "kernels" and rest:
            pattern, _, field = rest.rpartition("__") if not isinstance(value, dict) else (rest, "", "")
            # Variable names are often upper case.
            spellings = [pattern, pattern.lower()] if pattern.isupper() else [pattern]
            value = dict.fromkeys(spellings, {field.lower(): value} if field else value)
        else:
            for inner in reversed(rest.lower().split("__", MAX_DEPTH)) if rest else ():
                value = {inner: value}
        values = merge_settings(values, {key: value})
    return values


def _decoded(name: str, text: str) -> Any:
    try:
        if is_too_deep(value := json.loads(text)):
            raise RecursionError
    except RecursionError:
        raise ConfigError(f"The variable {name} is nested deeper than the limit of {MAX_DEPTH} levels") from None
    except ValueError as error:
        raise ConfigError(f"The variable {name} holds broken JSON: {error}") from None
    return value
