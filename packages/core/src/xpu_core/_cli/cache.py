"""`xpu-core cache`."""

from __future__ import annotations

import argparse
import collections

from rich.filesize import decimal

from xpu_core._build.cache import Cache
from xpu_core._runtime.plugins import load_plugins

_KINDS = {
    ".program": "SPIR-V programs",
    ".native": "native builds",
    ".decision": "decisions",
    ".profile": "profiles",
    ".zip": "reproducers",
}


def main(options: argparse.Namespace) -> int:
    _, config = load_plugins({})
    cache = Cache(config.cache_dir, config.cache_max_bytes)
    files = cache.files()
    size = decimal(sum(status.st_size for _, status in files))
    if options.action == "clear":
        cache.clear()
        print(f"Removed {len(files)} files ({size}) from {cache.root}")
        return 0
    counts = collections.Counter(path.suffix for path, _ in files)
    print(f"{cache.root}\n{size} of at most {decimal(cache.max_bytes)}")
    for suffix, name in _KINDS.items():
        print(f"{counts[suffix]:>7} {name}")
    return 0
