"""The active runtimes of the process, innermost last."""

from __future__ import annotations

import threading
from typing import Any

runtimes: list[Any] = []
lock = threading.RLock()
