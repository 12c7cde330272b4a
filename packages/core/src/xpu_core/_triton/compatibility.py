"""Turns failures in code that relies on Triton's internals into one clear error about an unsupported Triton."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from xpu_core._model.errors import MissingComponentError
from xpu_core._triton.installation import distributions, intel_triton_problem

#: The exceptions that a changed name, key or signature in Triton would cause.
SURPRISES = (AttributeError, ImportError, LookupError, TypeError)


class UnknownTritonError(MissingComponentError):
    """This Triton's internals are not as expected. On an Intel GPU, the kernel is then left to Triton."""


def unknown_triton(what: str) -> UnknownTritonError:
    import triton

    names = ", ".join(map(" ".join, distributions().items())) or "a source build"
    return UnknownTritonError(
        f"This xpu-core does not understand Triton {triton.__version__} ({names}): {what}. "
        "Upgrade xpu-core, or install a Triton that its manual lists"
    )


@contextlib.contextmanager
def understood(surprises: tuple[type[Exception], ...] = SURPRISES) -> Iterator[None]:
    """Convert these exceptions to `UnknownTritonError`. Our own errors and Triton's pass through."""
    try:
        yield
    except surprises as error:
        if any(base.__name__ in ("XpuCoreError", "TritonError") for base in type(error).__mro__):
            raise
        raise unknown_triton(repr(error)) from error


@contextlib.contextmanager
def importing_intel_triton() -> Iterator[None]:
    """Wrap the first import of code that needs Intel's Triton, so that a broken install is explained."""
    if problem := intel_triton_problem():
        raise MissingComponentError(str(problem))
    with understood():
        yield
