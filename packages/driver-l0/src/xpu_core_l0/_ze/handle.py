"""Ownership of Level Zero's objects. Nothing is freed by the garbage collector: a GPU may still be using it."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from xpu_core import LaunchError
from xpu_core_l0._ze import api, loader

if TYPE_CHECKING:
    from typing_extensions import Self


class Owned:
    """One handle, destroyed by `close()` or on leaving a `with` block."""

    DESTROY: ClassVar[str]

    def __init__(self, handle: int) -> None:
        self._handle = handle

    @property
    def handle(self) -> int:
        if not self._handle:
            raise LaunchError(f"This {type(self).__name__} is closed. Create another")
        return self._handle

    def close(self) -> None:
        handle, self._handle = self._handle, 0
        if handle:
            self._destroy(handle)

    def _destroy(self, handle: int) -> None:
        loader.call(self.DESTROY, handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Context(Owned):
    DESTROY = "zeContextDestroy"

    def __init__(self, driver: int) -> None:
        super().__init__(loader.create("zeContextCreate", driver, api.ContextDesc()))
