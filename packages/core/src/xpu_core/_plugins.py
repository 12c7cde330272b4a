"""Finding plugins, and a typed, checked way to call each hook."""

from __future__ import annotations

import contextlib
import importlib.metadata
import inspect
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy
from pydantic import BaseModel

from xpu_core import _hookspecs
from xpu_core._cache import key_of
from xpu_core._config.model import Config
from xpu_core._config.sources import load_config
from xpu_core._errors import ConfigError, PluginError, XpuCoreError
from xpu_core._files import nearest
from xpu_core._targets import Target
from xpu_core._types import Build, Builder, Device, GrfChoice, Kernel, Launcher, NativeCode, Program, Unavailable
from xpu_core._workers.pool import Workers

if TYPE_CHECKING:
    from xpu_core._report.model import KernelReport
    from xpu_core._runtime import Runtime

_GROUP = "xpu_core"
_HOOKS = [name for name in vars(_hookspecs) if name.startswith("xpu_")]
POLICIES = {name: f"xpu_core._policies.{name}" for name in ("spill", "fit", "measure")}
_BUILT_IN = {"cuda": "xpu_core._cuda", "triton": "xpu_core._triton.plugin", **POLICIES}


def load_plugins(settings: Mapping[str, Any], extra: Iterable[object] = ()) -> tuple[Plugins, Config]:
    """Load the plugins that the config allows, then the config with their sections."""
    disabled = load_config(settings).disable_plugins
    plugins = Plugins(disabled, extra)
    return plugins, load_config(settings, plugins.config_sections(), disabled)


class Plugins:
    """Later plugins are asked first: those passed to `activate()`, then installed ones, then core's own."""

    def __init__(self, disabled: Sequence[str], extra: Iterable[object]) -> None:
        self._manager = pluggy.PluginManager(_GROUP)
        self._manager.add_hookspecs(_hookspecs)
        #: The version of each plugin that came from a package.
        self.versions: dict[str, str] = {}
        self._section_owners: dict[str, str] = {}
        points = [importlib.metadata.EntryPoint(name, module, _GROUP) for name, module in _BUILT_IN.items()]
        points += sorted(importlib.metadata.entry_points(group=_GROUP), key=lambda point: point.name, reverse=True)
        names = {point.name.lower() for point in points}
        for name in disabled:
            if name.lower() not in names:
                raise ConfigError(f"disable_plugins names {name}, which is not installed. {nearest(name, names)}")
        for point in points:
            if point.name.lower() not in map(str.lower, disabled):
                self._load(point)
        for plugin in extra:
            if not self._manager.is_registered(plugin):
                name = getattr(plugin, "__name__", type(plugin).__name__)
                self._register(plugin, f"{name}-{id(plugin):x}" if self._manager.has_plugin(name) else name)

    def _load(self, point: importlib.metadata.EntryPoint) -> None:
        try:
            plugin = point.load()
        except Exception as error:
            raise _blame(point.name, f"failed to import ({point.value}): {error!r}") from error
        self._register(plugin, point.name)
        self.versions[point.name] = point.dist.version if point.dist else "built in"

    def _register(self, plugin: object, name: str) -> None:
        for attribute in dir(plugin):
            marked = self._manager.parse_hookimpl_opts(plugin, attribute)
            if marked is None:
                if attribute in _HOOKS:
                    raise _blame(name, f"defines {attribute} without @xpu_core.hookimpl")
            elif (hook := marked.get("specname") or attribute) not in _HOOKS and not marked.get("optionalhook"):
                raise _blame(name, f"implements the unknown hook {hook}. {nearest(hook, _HOOKS)}")
        try:
            self._manager.register(plugin, name)
        except (pluggy.PluginValidationError, ValueError) as error:
            raise _blame(name, f"cannot be registered: {error}") from None

    def config_sections(self) -> dict[str, type[BaseModel]]:
        sections: dict[str, type[BaseModel]] = {}
        for plugin, answer in self._answers("xpu_config_sections", Mapping):
            for name, model in answer.items():
                if name in sections or name in Config.model_fields or hasattr(Config, name):
                    raise _blame(plugin, f"adds the config section {name}, but that name is taken")
                if not (isinstance(model, type) and issubclass(model, BaseModel)) or any(
                    field.is_required() for field in model.model_fields.values()
                ):
                    raise _blame(plugin, f"must give a pydantic model with a default for each field as section {name}")
                sections[name] = model
                self._section_owners[name] = plugin
        return sections

    def devices(self, config: Config, workers: Workers) -> list[Device | Unavailable]:
        found: list[Device | Unavailable] = []
        for plugin, answer in self._answers("xpu_devices", Sequence, config=config, workers=workers):
            if not all(isinstance(item, Device | Unavailable) for item in answer):
                raise _blame(plugin, f"answered xpu_devices with {answer!r}, not with Device or Unavailable objects")
            found += answer
        return found

    def target(self, target: Target, config: Config, workers: Workers) -> Target | list[Unavailable]:
        """The target with a compiler, or the reasons why no plugin has one."""
        refusals = []
        for _, answer in self._answers(
            "xpu_target", Target | Unavailable, target=target, config=config, workers=workers
        ):
            if isinstance(answer, Target):
                return answer
            refusals.append(answer)
        return refusals

    def activate(self, runtime: Runtime, stack: contextlib.ExitStack) -> None:
        for plugin, attachment in self._answers("xpu_activate", AbstractContextManager, runtime=runtime):
            with _blaming(plugin, "xpu_activate"):
                stack.enter_context(attachment)

    def select_grf(
        self, kernel: Kernel, target: Target, build: Builder, config: Config, *, policy: str | None
    ) -> tuple[str, GrfChoice] | None:
        """Ask one built-in policy, or with None all other plugins. Returns the answer and who gave it."""
        skip = set(POLICIES) if policy is None else {name for name, _ in self._manager.list_name_plugin()} - {policy}
        arguments = {"kernel": kernel, "target": target, "build": build, "config": config}
        return next(self._answers("xpu_select_grf", GrfChoice, skip=skip, **arguments), None)

    def compile(
        self, program: Program, target: Target, mode: str, config: Config, workers: Workers
    ) -> NativeCode | None:
        for plugin, code in self._answers(
            "xpu_compile", NativeCode, program=program, target=target, mode=mode, config=config, workers=workers
        ):
            counts = (code.registers, code.spill_bytes)
            if not isinstance(code.binary, bytes) or not all(isinstance(n, int) and n >= 0 for n in counts):
                raise _blame(plugin, f"answered xpu_compile with the impossible {code!r}")
            return code  # type: ignore[no-any-return]
        return None

    def launch(self, kernel: Kernel, build: Build, device: Device, config: Config) -> Launcher:
        arguments: dict[str, Any] = {"kernel": kernel, "build": build, "device": device, "config": config}
        for plugin, launcher in self._answers("xpu_launch", object, **arguments):
            if not callable(launcher) or not hasattr(launcher, "close"):
                raise _blame(plugin, f"answered xpu_launch with {launcher!r}, which needs __call__ and close")
            return launcher  # type: ignore[no-any-return]
        raise _blame(device.driver, f"offers the device {device.description} but does not launch on it")

    def kernel_ready(self, report: KernelReport) -> None:
        list(self._answers("xpu_kernel_ready", object, report=report))

    def compilers_key(self, config: Config) -> str:
        """Changes with any plugin that takes part in native builds, and with its sections of the config."""
        parts: list[object] = []
        for implementation in self._manager.hook.xpu_compile.get_hookimpls():
            name, file = implementation.plugin_name, inspect.getsourcefile(inspect.unwrap(implementation.function))
            if name in self.versions and file and Path(file).is_file():
                parts.append([name, self.versions[name], Path(file).read_bytes()])
            else:  # an object may have any state, so its builds serve this runtime alone
                parts.append([name, uuid.uuid4().hex])
            sections = {section for section, owner in self._section_owners.items() if owner == name}
            parts.append(config.model_dump(mode="json", include=sections))
        return key_of(parts)

    def _answers(
        self, hook: str, kind: Any, skip: Iterable[str] = (), **arguments: object
    ) -> Iterator[tuple[str, Any]]:
        """Call the implementations one at a time, so that each answer and each failure has a name."""
        implementations = [i for i in getattr(self._manager.hook, hook).get_hookimpls() if i.plugin_name not in skip]
        wrappers = [i for i in implementations if i.wrapper or i.hookwrapper]
        for implementation in reversed(implementations):
            if implementation in wrappers:
                continue
            plugin = implementation.plugin_name
            with _blaming(" or ".join([plugin, *(wrapper.plugin_name for wrapper in wrappers)]), hook):
                answer = self._manager._hookexec(hook, [implementation, *wrappers], arguments, True)
            if answer is None:
                continue
            if not isinstance(answer, kind):
                raise _blame(plugin, f"answered {hook} with {answer!r}, not with {getattr(kind, '__name__', kind)}")
            yield plugin, answer


@contextlib.contextmanager
def _blaming(plugin: str, hook: str) -> Iterator[None]:
    try:
        yield
    except XpuCoreError:
        raise
    except Exception as error:
        if any(base.__name__ == "TritonError" for base in type(error).__mro__):
            raise  # a mistake in the kernel, met by a trial build
        raise _blame(plugin, f"failed in {hook}: {error!r}") from error


def _blame(plugin: str, what: str) -> PluginError:
    return PluginError(
        f"Plugin {plugin} {what}\nFix it, or switch it off with XPU_CORE_DISABLE_PLUGINS={plugin.split()[0]}"
    )


def impossible_answer(plugin: str, error: Exception) -> PluginError:
    """The error for a policy whose choice breaks the target's limits."""
    return _blame(plugin, f"gave an impossible answer. {error}")
