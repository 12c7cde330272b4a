"""The `debug` setting."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def debug_logging() -> Iterator[None]:
    """Let the `xpu_core` logger through, to standard error unless the program has handlers of its own."""
    logger = logging.getLogger("xpu_core")
    handler, level = logging.StreamHandler(), logger.level
    handler.setFormatter(logging.Formatter("xpu-core: %(message)s"))
    handler.addFilter(lambda record: not logging.getLogger().handlers)
    if not logger.handlers:
        logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
