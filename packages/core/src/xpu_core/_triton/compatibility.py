"""The error for a Triton that this xpu-core does not understand."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from xpu_core._model.errors import MissingComponentError
from xpu_core._triton.installation import distributions, intel_triton_problem

#: What Python raises where a name, a key or a signature is not the expected one.
SURPRISES = (AttributeError, ImportError, LookupError, TypeError)


class UnknownTritonError(MissingComponentError):
    """On an Intel GPU, the kernel is then left to Triton."""


def unknown_triton(what: str) -> UnknownTritonError:
    import triton

    names = ", ".join(map(" ".join, distributions().items())) or "a source build"
    return UnknownTritonError(
        f"This xpu-core does not understand Triton {triton.__version__} ({names}): {what}. "
        "Upgrade xpu-core, or install a Triton that its manual lists"
    )


@contextlib.contextmanager
def understood(surprises: tuple[type[Exception], ...] = SURPRISES) -> Iterator[None]:
    """Around code that relies on Triton's insides."""
    try:
        yield
    except surprises as error:
        if any(base.__name__ in ("XpuCoreError", "TritonError") for base in type(error).__mro__):
            raise
        raise unknown_triton(repr(error)) from error


@contextlib.contextmanager
def importing_intel_triton() -> Iterator[None]:
    """Around the first import of code that needs Intel's Triton."""
    if problem := intel_triton_problem():
        raise MissingComponentError(str(problem))
    with understood():
        yield
