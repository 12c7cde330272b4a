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
from xpu_core._model.errors import CheckError, MissingComponentError
from xpu_core._plugins.manager import Plugins
from xpu_core._replay import plugin as replay


def load_plugins(settings: Mapping[str, Any], extra: Iterable[object] = ()) -> tuple[Plugins, Config]:
    """Load the plugins that the config allows, then the config with their sections and policies."""
    disabled = load_config(settings).disable_plugins
    of_devices = {name: module for kind in reversed(KINDS.values()) for name, module in kind.plugins.items()}
    plugins = Plugins({"replay": replay} | of_devices | _policies.PLUGINS, disabled, extra)
    policies = list({**_policies.POLICIES, **plugins.policies})  # a disabled built-in policy is still a valid name
    checks = {name: check.in_all for name, check in plugins.checks.items()}
    return plugins, load_config(settings, plugins.config_sections(), disabled, policies, checks)


def require_plugins(plugins: Plugins, config: Config) -> None:
    """Raise `MissingComponentError` for a setting that is on while no plugin is there to serve it."""
    needs = {
        "check": (bool(plugins.checks), "cpu"),
        "emulate_xpu": ("cpu" in plugins.versions, "cpu"),
        "profile": (bool(plugins.implementing("xpu_profile")), "l0"),
    }
    for setting, (is_served, plugin) in needs.items():
        if getattr(config, setting) and not is_served:
            remedy = f"Run: pip install xpu-core-driver-{plugin}"
            if plugin in config.disable_plugins:
                remedy = "Take it out of disable_plugins"
            raise MissingComponentError(f"The setting {setting} needs the plugin {plugin}. {remedy}")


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
