"""Finding plugins, and a typed, checked call of each hook."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, TypeVar

from pydantic import BaseModel

from xpu_core._build.keys import code_of, key_of, unique_key
from xpu_core._build.workers.pool import Workers
from xpu_core._config.model import Config
from xpu_core._formats.files import nearest
from xpu_core._model.configs import Candidate, Rank
from xpu_core._model.errors import ConfigError, LaunchError, MissingComponentError
from xpu_core._model.targets import Target
from xpu_core._model.types import (
    Build,
    Builder,
    Device,
    GrfChoice,
    Kernel,
    Launcher,
    MachineCode,
    NativeCode,
    Program,
    Recording,
    Unavailable,
)
from xpu_core._plugins.checks import Check, CheckedKernel
from xpu_core._plugins.hookspecs import PROJECT, Policy, SelfTest
from xpu_core._plugins.relay import Relay, blame, blaming
from xpu_core._report.model import KernelReport
from xpu_core._report.profile import Profile

BUILT_IN = "built in"
Named = TypeVar("Named", Policy, Check)


class Plugins:
    """Later plugins are asked first: those passed to `activate()`, then installed ones, then core's own."""

    def __init__(self, built_in: Mapping[str, ModuleType], disabled: Sequence[str], extra: Iterable[object]) -> None:
        self._relay = Relay()
        #: The version of each plugin that came from a package.
        self.versions: dict[str, str] = {}
        self._packages: dict[str, str] = {}
        self._section_owners: dict[str, str] = {}
        self._policy_owners: dict[str, str] = {}
        self._check_owners: dict[str, str] = {}
        points = [importlib.metadata.EntryPoint(name, module.__name__, PROJECT) for name, module in built_in.items()]
        points += sorted(importlib.metadata.entry_points(group=PROJECT), key=lambda point: point.name, reverse=True)
        names = {point.name.lower() for point in points}
        for name in disabled:
            if name.lower() not in names:
                raise ConfigError(f"disable_plugins names {name}, which is not installed. {nearest(name, names)}")
        for point in points:
            if point.name.lower() not in map(str.lower, disabled):
                self._load(point)
        for plugin in extra:
            if not any(plugin is known for known in self._relay.plugins.values()):
                name = getattr(plugin, "__name__", type(plugin).__name__)
                self._relay.register(plugin, f"{name}-{id(plugin):x}" if name in self._relay.plugins else name)
        #: The policies that the `policy` setting can name.
        self.policies = self._by_name("xpu_policies", Policy, "choose", self._policy_owners)
        #: The checks that the `check` setting can name.
        self.checks = self._by_name("xpu_checks", Check, "wrap", self._check_owners)

    def _load(self, point: importlib.metadata.EntryPoint) -> None:
        try:
            plugin = point.load()
        except Exception as error:
            raise blame(point.name, f"failed to import ({point.value}): {error!r}") from error
        self._relay.register(plugin, point.name)
        self.versions[point.name] = point.dist.version if point.dist else BUILT_IN
        self._packages[point.name] = importlib.import_module(point.module).__package__ or point.module

    def _by_name(self, hook: str, kind: type[Named], function: str, owners: dict[str, str]) -> dict[str, Named]:
        """The policies or the checks of all plugins, core's first. `owners` is told which plugin gave each."""
        found: dict[str, Named] = {}
        noun = kind.__name__.lower()
        for plugin, answer in reversed(list(self._relay.answers(hook, Mapping))):
            for given, value in answer.items():
                name = str(given).strip().lower()
                if name in found:
                    raise blame(plugin, f"adds the {noun} {name}, but plugin {owners[name]} has that name")
                if not isinstance(value, kind) or not callable(getattr(value, function)):
                    raise blame(plugin, f"must give an xpu_core.{kind.__name__} with a function as {noun} {name}")
                found[name], owners[name] = value, plugin
        return found

    def config_sections(self) -> dict[str, type[BaseModel]]:
        sections: dict[str, type[BaseModel]] = {}
        for plugin, answer in self._relay.answers("xpu_config_sections", Mapping):
            for name, model in answer.items():
                if name in sections or name in Config.model_fields or hasattr(Config, name):
                    raise blame(plugin, f"adds the config section {name}, but that name is taken")
                if not (isinstance(model, type) and issubclass(model, BaseModel)) or any(
                    field.is_required() for field in model.model_fields.values()
                ):
                    raise blame(plugin, f"must give a pydantic model with a default for each field as section {name}")
                sections[name] = model
                self._section_owners[name] = plugin
        return sections

    def devices(self, config: Config, workers: Workers) -> list[Device | Unavailable]:
        found: list[Device | Unavailable] = []
        for plugin, answer in self._relay.answers("xpu_devices", Sequence, config=config, workers=workers):
            if not all(isinstance(item, Device | Unavailable) for item in answer):
                raise blame(plugin, f"answered xpu_devices with {answer!r}, not with Device or Unavailable objects")
            if any(isinstance(item, Device) and item.emulates for item in answer):
                return list(answer)
            found += answer
        return found

    def target(self, target: Target, config: Config, workers: Workers) -> Target | list[Unavailable]:
        """The target with a compiler, or the reasons why no plugin has one."""
        refusals = []
        for _, answer in self._relay.answers(
            "xpu_target", Target | Unavailable, target=target, config=config, workers=workers
        ):
            if isinstance(answer, Target):
                return answer
            refusals.append(answer)
        return refusals

    def activate(self, runtime: object, stack: contextlib.ExitStack) -> None:
        for plugin, attachment in self._relay.answers("xpu_activate", AbstractContextManager, runtime=runtime):
            with blaming(plugin, "xpu_activate"):
                stack.enter_context(attachment)

    def rank_configs(
        self, kernel: Kernel, target: Target, candidates: Sequence[Candidate], timed: bool, config: Config
    ) -> Sequence[Rank]:
        arguments = {"kernel": kernel, "target": target, "timed": timed, "config": config}
        for plugin, ranks in self._relay.answers("xpu_rank_configs", Sequence, candidates=[*candidates], **arguments):
            if not all(isinstance(rank, Rank) and rank.candidate in candidates for rank in ranks):
                raise blame(plugin, "must answer xpu_rank_configs with an xpu_core.Rank for each candidate it ranks")
            return ranks  # type: ignore[no-any-return]
        return ()

    def select_grf(
        self, kernel: Kernel, target: Target, build: Builder, config: Config
    ) -> tuple[str, GrfChoice] | None:
        """The first answer, and who gave it."""
        arguments = {"kernel": kernel, "target": target, "build": build, "config": config}
        return next(self._relay.answers("xpu_select_grf", GrfChoice, **arguments), None)

    def ask_policy(self, name: str, kernel: Kernel, target: Target, build: Builder, config: Config) -> GrfChoice:
        arguments = {"kernel": kernel, "target": target, "build": build, "config": config}
        owner = self._policy_owners[name]
        with blaming(owner, f"its policy {name}"):
            choice = self._relay.call_wrapped("xpu_select_grf", self.policies[name].choose, arguments)
        if not isinstance(choice, GrfChoice):
            raise blame(owner, f"answered for its policy {name} with {choice!r}, not with GrfChoice")
        return choice

    def owner_of_policy(self, name: str) -> str:
        return self._policy_owners[name]

    def rewrite_ir(self, ir: str, kernel: Kernel, target: Target, config: Config) -> str:
        return self._relay.chain("xpu_rewrite_ir", "ir", ir, kernel=kernel, target=target, config=config)

    def compile(
        self, program: Program, target: Target, mode: str, config: Config, workers: Workers
    ) -> NativeCode | None:
        for plugin, code in self._relay.answers(
            "xpu_compile", NativeCode, program=program, target=target, mode=mode, config=config, workers=workers
        ):
            counts = (code.registers, code.spill_bytes)
            if not isinstance(code.binary, bytes) or not all(isinstance(n, int) and n >= 0 for n in counts):
                raise blame(plugin, f"answered xpu_compile with the impossible {code!r}")
            return code  # type: ignore[no-any-return]
        return None

    def disassemble(self, binary: bytes, config: Config) -> Mapping[str, str]:
        for _, listings in self._relay.answers("xpu_disassemble", Mapping, binary=binary, config=config):
            return listings  # type: ignore[no-any-return]
        raise MissingComponentError('No plugin has a disassembler. Run: pip install "xpu-core[driver]"')

    def profile(self, code: MachineCode, config: Config) -> Profile:
        for _, profile in self._relay.answers("xpu_profile", Profile, code=code, config=config):
            return profile  # type: ignore[no-any-return]
        raise MissingComponentError('No plugin has a profiler. Run: pip install "xpu-core[driver]"')

    def groups_of_checks(self, names: Sequence[str], innermost: str) -> list[tuple[str, ...]]:
        """The named checks, grouped by the `wrap` that they share. Those of the plugin `innermost` come first.

        That is the device's own plugin, whose checks need its very launcher and not a wrapper of it.
        """
        groups: dict[object, list[str]] = {}
        for name in sorted(names, key=lambda name: self._check_owners[name] != innermost):
            groups.setdefault(self.checks[name].wrap, []).append(name)
        return [tuple(group) for group in groups.values()]

    def wrap_in_check(self, launcher: Launcher, kernel: CheckedKernel) -> Callable[..., None]:
        name = kernel.checks[0]
        with blaming(self._check_owners[name], f"its check {name}"):
            launch = self.checks[name].wrap(launcher, kernel)
        if not callable(launch):
            raise blame(self._check_owners[name], f"answered for its check {name} with {launch!r}, not a function")
        return launch

    def launch(self, kernel: Kernel, build: Build, device: Device, config: Config) -> Launcher:
        arguments: dict[str, Any] = {"kernel": kernel, "build": build, "device": device, "config": config}
        for plugin, launcher in self._relay.answers("xpu_launch", object, **arguments):
            if not callable(launcher) or not hasattr(launcher, "close"):
                raise blame(plugin, f"answered xpu_launch with {launcher!r}, which needs __call__ and close")
            return launcher  # type: ignore[no-any-return]
        raise blame(device.driver, f"offers the device {device.description} but does not launch on it")

    def kernel_ready(self, report: KernelReport) -> None:
        list(self._relay.answers("xpu_kernel_ready", object, report=report))

    def record(self, step: Callable[[], Any], torch_type: str) -> Recording:
        for plugin, recording in self._relay.answers("xpu_record", object, step=step, torch_type=torch_type):
            if not all(hasattr(recording, name) for name in ("output", "replay", "close")):
                raise blame(plugin, f"answered xpu_record with {recording!r}, which needs output, replay and close")
            return recording  # type: ignore[no-any-return]
        raise LaunchError(f"no plugin records on {torch_type}")

    def self_tests(self) -> dict[str, SelfTest | Unavailable]:
        tests: dict[str, SelfTest | Unavailable] = {}
        for plugin, answer in self._relay.answers("xpu_self_tests", Mapping):
            for name, test in answer.items():
                if name in tests or not isinstance(test, SelfTest | Unavailable):
                    raise blame(plugin, f"must give its self-test {name} a name of its own, and an xpu_core.SelfTest")
                tests[name] = test
        return tests

    def implementing(self, hook: str) -> list[str]:
        return self._relay.implementing(hook)

    def key_of(self, plugins: Iterable[str], config: Config) -> str:
        """Changes with the code, the version and the config sections of each of these plugins."""
        parts: list[object] = []
        for name in plugins:
            sections = {section for section, owner in self._section_owners.items() if owner == name}
            # An object may have any state, so what it makes serves this runtime alone.
            code = code_of(self._packages[name]) if name in self._packages else unique_key()
            parts.append([name, self.versions.get(name), code, config.model_dump(mode="json", include=sections)])
        return key_of(parts)
