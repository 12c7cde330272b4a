"""Where settings come from. Strongest first: arguments, `XPU_CORE_*` variables, `pyproject.toml`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

from xpu_core._config.model import Config
from xpu_core._formats.files import MAX_TEXT_BYTES, explain, nearest, read_bytes, tidy_keys
from xpu_core._model.errors import ConfigError, FormatError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PREFIX = "XPU_CORE_"
_PATH_KEYS = ("cache_dir", "tuning_file")


def load_config(
    arguments: Mapping[str, Any],
    sections: Mapping[str, type[BaseModel]] | None = None,
    disabled: Sequence[str] = (),
    policies: Sequence[str] = (),
) -> Config:
    """Read and validate all sources.

    Until the plugins' `sections` are known, unknown keys are passed over. So are those named like a `disabled` plugin.
    """
    model = _with_sections(sections or {})
    pyproject = _find_pyproject()

    def matters(key: str) -> bool:
        return key in model.model_fields or (sections is not None and key.lower() not in map(str.lower, disabled))

    sources = {
        str(pyproject): _from_pyproject(pyproject) if pyproject else {},
        f"the {_PREFIX}* variables": _from_environment(model, matters),
        "the arguments": arguments,
    }
    merged: dict[str, Any] = {}
    for origin, values in sources.items():
        values = {key: value for key, value in tidy_keys(values, model).items() if matters(key)}
        merged = merge_settings(merged, values)
        try:
            config = model.model_validate(merged, context={"policies": policies})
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
    fields: dict[str, Any] = {}
    for name, section in sections.items():
        settings = {"model_config": ConfigDict(frozen=True, extra="forbid"), "__module__": section.__module__}
        strict = type(section.__name__, (section,), settings)
        fields[name] = (strict, Field(default_factory=strict))
    return create_model("Config", __base__=Config, **fields) if fields else Config


def _find_pyproject() -> Path | None:
    here = Path.cwd()
    return next((path for folder in (here, *here.parents) if (path := folder / "pyproject.toml").is_file()), None)


def _from_pyproject(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_bytes(path, MAX_TEXT_BYTES).decode("utf-8-sig"))
    except (FormatError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise ConfigError(f"Cannot read {path}, which must be TOML in UTF-8: {error}") from None
    for wanted in ("tool", "xpu-core"):
        found = [value for key, value in table.items() if key.lower().replace("_", "-") == wanted]
        if len(found) > 1 or not all(isinstance(value, dict) for value in found):
            raise ConfigError(f"In {path}, [tool.xpu-core] must be one table")
        table = found[0] if found else {}
    table = tidy_keys(table, Config)
    for key in _PATH_KEYS:
        if isinstance(table.get(key), str):
            table[key] = path.parent / Path(table[key]).expanduser()
    return table


class _Variables(EnvSettingsSource):
    def decode_complex_value(self, field_name: str, field: Any, value: Any) -> Any:
        is_json = str(value).lstrip().startswith(("{", "["))
        return super().decode_complex_value(field_name, field, value) if is_json else value


def _from_environment(model: type[Config], matters: Callable[[str], bool]) -> dict[str, Any]:
    values: dict[str, Any] = {"debug": True} if os.environ.get("TRITON_DEBUG") == "1" else {}
    names = [name for name in os.environ if name.upper().startswith(_PREFIX)]
    for name in names:
        key = name.upper().removeprefix(_PREFIX).partition("__")[0].lower()
        if key not in model.model_fields and matters(key):
            raise ConfigError(f"The variable {name} names no setting. {nearest(key, model.model_fields)}")
    if not names:
        return values
    fields: dict[str, Any] = {name: (field.annotation, None) for name, field in model.model_fields.items()}
    settings = create_model("Variables", __base__=BaseSettings, **fields)
    try:
        return values | _Variables(settings, env_prefix=_PREFIX, env_nested_delimiter="__", env_ignore_empty=True)()
    except SettingsError as error:
        raise ConfigError(f"A {_PREFIX}* variable holds broken JSON: {error}") from None
