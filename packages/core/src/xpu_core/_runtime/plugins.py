"""Loads the plugins and the config. The config says which plugins to load, and plugins extend the config."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from xpu_core import _policies
from xpu_core._backends import KINDS
from xpu_core._backends.protocol import Services
from xpu_core._build.cache import Cache
from xpu_core._build.workers.pool import Workers
from xpu_core._config.model import Config
from xpu_core._config.sources import load_config
from xpu_core._model.errors import CheckError
from xpu_core._plugins.manager import Plugins


def load_plugins(settings: Mapping[str, Any], extra: Iterable[object] = ()) -> tuple[Plugins, Config]:
    """Load the plugins that the config allows, then the config with their sections and policies."""
    disabled = load_config(settings).disable_plugins
    of_devices = {name: module for kind in reversed(KINDS.values()) for name, module in kind.plugins.items()}
    plugins = Plugins(of_devices | _policies.PLUGINS, disabled, extra)
    policies = list({**_policies.PLUGINS, **plugins.policies})  # a disabled built-in policy is still a valid name
    return plugins, load_config(settings, plugins.config_sections(), disabled, policies)


def start_services(
    settings: Mapping[str, Any],
    extra: Iterable[object] = (),
    note: Callable[[str], None] = print,
    checked: Callable[[Sequence[str], CheckError | None], None] = lambda checks, error: None,
) -> Services:
    plugins, config = load_plugins(settings, extra)
    cache = Cache(config.cache_dir, config.cache_max_bytes)
    workers = Workers(config.workers, config.build_timeout_s, _cache=cache)
    return Services(plugins, config, cache, workers, note, checked)
