"""The spellings of `grf_mode` that users and the versions of Triton have."""

from __future__ import annotations

from xpu_core._model.errors import ConfigError

_MODES = {
    "small": "128",
    "large": "256",
    "128": "128",
    "256": "256",
    "512": "512",
    "auto": "auto",
    "default": "default",
}


def normalise_mode(value: object) -> str:
    """The canonical spelling of a register mode: `128`, `256`, `512`, `auto` or `default`."""
    mode = _MODES.get(str(value).strip().lower())
    if mode is None:
        raise ConfigError(f"Unknown grf_mode {value!r}. Use one of: {', '.join(_MODES)}")
    return mode
