"""The `debug` setting."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def debug_logging() -> Iterator[None]:
    """Enable the `xpu_core` logger's debug messages. They go to standard error unless the program set up handlers."""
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
