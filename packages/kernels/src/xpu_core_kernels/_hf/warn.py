"""Warns, once, when a patched model falls back to its own code."""

import warnings
import weakref

from torch._guards import TracingContext
from torch.compiler import is_compiling

from xpu_core_kernels._lib.origins import at_trace_time

_warned: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()


def warn_once(subject: object, message: str) -> None:
    """Warn once for each subject and message. Under `torch.compile`, warn once for each graph."""
    if is_compiling():
        _warn_while_tracing(message)
    else:
        _warn(subject, message)


def reset_warnings() -> None:
    """Forget earlier warnings, so that a newly patched model gets its own."""
    _warned.clear()


def warn_of_exchange(subject: object, name: str) -> None:
    warn_once(subject, f"{name}, or something that it names, has been exchanged, so it runs unfused; call patch again.")


def warn_of_float64(subject: object, name: str) -> None:
    warn_once(subject, f"{name} runs unfused, because the fused ops do not take float64.")


@at_trace_time
def _warn_while_tracing(message: str) -> bool:
    """Warn at trace time. Tracing into `warnings.warn` would break the graph."""
    _warn(TracingContext.try_get() or TracingContext, message)
    return True


def _warn(subject: object, message: str) -> None:
    if message not in _warned.setdefault(subject, set()):
        _warned[subject].add(message)
        warnings.warn(f"patch: {message}", stacklevel=4)
