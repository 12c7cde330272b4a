"""Tells the user, once, that a patched model does not get what it was promised."""

import warnings
import weakref

from torch.compiler import is_compiling

_said: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()


def warn_once(subject: object, message: str) -> None:
    """Says nothing under `torch.compile`, where a warning would break the graph."""
    if not is_compiling() and message not in _said.setdefault(subject, set()):
        _said[subject].add(message)
        warnings.warn(f"patch: {message}", stacklevel=3)
