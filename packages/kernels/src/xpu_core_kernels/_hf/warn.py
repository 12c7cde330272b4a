"""Tells the user, once, that a patched model does not get what it was promised."""

import warnings
import weakref

from torch._guards import TracingContext
from torch.compiler import is_compiling

from xpu_core_kernels._lib.origins import at_trace_time

_said: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()


def warn_once(subject: object, message: str) -> None:
    """Under `torch.compile`, once for each graph that is traced."""
    if is_compiling():
        _warn_while_tracing(message)
    else:
        _warn(subject, message)


def warn_afresh() -> None:
    """After a new `patch`, a fallback is news again."""
    _said.clear()


def warn_of_exchange(subject: object, name: str) -> None:
    warn_once(subject, f"{name}, or something that it names, has been exchanged, so it runs unfused; call patch again.")


def warn_of_float64(subject: object, name: str) -> None:
    warn_once(subject, f"{name} runs unfused, because the fused ops do not take float64.")


@at_trace_time
def _warn_while_tracing(message: str) -> bool:
    """A warning that was itself traced would break the graph."""
    _warn(TracingContext.try_get() or TracingContext, message)
    return True


def _warn(subject: object, message: str) -> None:
    if message not in _said.setdefault(subject, set()):
        _said[subject].add(message)
        warnings.warn(f"patch: {message}", stacklevel=4)
