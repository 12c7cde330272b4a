"""Calls of pluggy's hooks, one implementation at a time, so that each answer and each failure has a plugin's name."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import pluggy

from xpu_core._formats.files import nearest
from xpu_core._model.errors import PluginError, XpuCoreError
from xpu_core._plugins import hookspecs

Value = TypeVar("Value")
_HOOKS = [name for name in vars(hookspecs) if name.startswith("xpu_")]


class _Manager(pluggy.PluginManager):
    def parse_hookspec_opts(self, module_or_class: Any, name: str) -> Any:
        """Each call reaches one implementation, so a wrapper sees that one's answer, and never a list."""
        options = super().parse_hookspec_opts(module_or_class, name)
        return options and {**options, "firstresult": True}


class Relay:
    """pluggy leaves out whole plugins only, so each implementation is registered as a plugin of its own."""

    def __init__(self) -> None:
        self._manager = _Manager(hookspecs.PROJECT)
        self._manager.add_hookspecs(hookspecs)
        self.plugins: dict[str, object] = {}
        self._owners: dict[str, str] = {}

    def register(self, plugin: object, name: str) -> None:
        if name in self.plugins:
            raise blame(name, "cannot be registered: another plugin has that name")
        self.plugins[name] = plugin
        for attribute in dir(plugin):
            marked = self._manager.parse_hookimpl_opts(plugin, attribute)
            if marked is None:
                if attribute in _HOOKS:
                    raise blame(name, f"defines {attribute} without @xpu_core.hookimpl")
                continue
            if (hook := marked.get("specname") or attribute) not in _HOOKS and not marked.get("optionalhook"):
                raise blame(name, f"implements the unknown hook {hook}. {nearest(hook, _HOOKS)}")
            self._owners[f"{name}.{attribute}"] = name
            try:
                self._manager.register(_Holder(attribute, getattr(plugin, attribute)), f"{name}.{attribute}")
            except (pluggy.PluginValidationError, ValueError) as error:
                raise blame(name, f"cannot be registered: {error}") from None

    def implementing(self, hook: str) -> list[str]:
        return [self._owners[each.plugin_name] for each in getattr(self._manager.hook, hook).get_hookimpls()]

    def answers(self, hook: str, kind: Any, **arguments: object) -> Iterator[tuple[str, Any]]:
        """Each answer that is not None, with its plugin's name. An implementation runs only when its turn comes."""
        return self._answers(hook, kind, arguments)

    def chain(self, hook: str, name: str, value: Value, **arguments: object) -> Value:
        """Pass `value`, as the argument `name`, through all implementations. An answer of None leaves it as it is."""
        arguments[name] = latest = value
        for _, latest in self._answers(hook, type(value), arguments):
            arguments[name] = latest
        return latest

    def _answers(self, hook: str, kind: Any, arguments: Mapping[str, object]) -> Iterator[tuple[str, Any]]:
        plain, wrappers = self._implementations(hook)
        for implementation in reversed(plain):
            plugin = self._owners[implementation.plugin_name]
            others = [other.plugin for other in plain if other is not implementation]
            with blaming(" or ".join([plugin, *(self._owners[each.plugin_name] for each in wrappers)]), hook):
                answer = self._manager.subset_hook_caller(hook, others)(**arguments)
            if answer is None:
                continue
            if not isinstance(answer, kind):
                raise blame(plugin, f"answered {hook} with {answer!r}, not with {getattr(kind, '__name__', kind)}")
            yield plugin, answer

    def call_wrapped(self, hook: str, function: Callable[..., object], arguments: Mapping[str, object]) -> object:
        """Call a function as the hook's only implementation, inside the hook's wrappers."""
        plain, _ = self._implementations(hook)
        caller = self._manager.subset_hook_caller(hook, [each.plugin for each in plain])
        return caller.call_extra([function], arguments)

    def _implementations(self, hook: str) -> tuple[list[pluggy.HookImpl], list[pluggy.HookImpl]]:
        implementations = getattr(self._manager.hook, hook).get_hookimpls()
        wrappers = [each for each in implementations if each.wrapper or each.hookwrapper]
        return [each for each in implementations if each not in wrappers], wrappers


class _Holder:
    def __init__(self, name: str, function: object) -> None:
        setattr(self, name, function)


@contextlib.contextmanager
def blaming(plugin: str, where: str) -> Iterator[None]:
    try:
        yield
    except XpuCoreError:
        raise
    except Exception as error:
        if any(base.__name__ == "TritonError" for base in type(error).__mro__):
            raise  # a mistake in the kernel, met by a trial build
        raise blame(plugin, f"failed in {where}: {error!r}") from error


def blame(plugin: str, what: str) -> PluginError:
    return PluginError(
        f"Plugin {plugin} {what}\nFix it, or switch it off with XPU_CORE_DISABLE_PLUGINS={plugin.split()[0]}"
    )
