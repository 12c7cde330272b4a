"""Runs a callback when a module gets imported, without importing it ourselves."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def when_imported(name: str, act: Callable[[], object]) -> Iterator[None]:
    """Call `act` at once if the module is loaded, else after its import, if that happens inside the block."""
    if name in sys.modules:
        act()
        yield
        return
    finder = _Finder(name, act)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        finder.waiting = False
        sys.meta_path.remove(finder)


class _Finder:
    def __init__(self, name: str, act: Callable[[], object]) -> None:
        self._name, self._act = name, act
        self.waiting = True

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname != self._name or not self.waiting:
            return None
        self.waiting = False  # so that `find_spec` does not come back here
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self.waiting = True
        if spec is not None and spec.loader is not None:
            loader: Any = _Loader(spec.loader, self._loaded)
            spec.loader = loader
        return spec

    def _loaded(self) -> None:
        if self.waiting:
            self._act()


class _Loader:
    """Wraps a module's loader to run a callback after it. It puts the real loader back before the module runs."""

    def __init__(self, loader: Any, then: Callable[[], None]) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ is not None and module.__loader__ is self:
            module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._then()
