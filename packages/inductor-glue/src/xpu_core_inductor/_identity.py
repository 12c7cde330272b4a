"""What a compiled graph depends on beside its own code, as a key for the caches of Dynamo and Inductor."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import weakref
from pathlib import Path

import triton

import xpu_core
from xpu_core import Runtime

# Settings that cannot change a kernel.
_IGNORED = {"build_timeout_s", "cache_dir", "cache_max_bytes", "debug", "device", "workers"}
_keys: weakref.WeakKeyDictionary[Runtime, str] = weakref.WeakKeyDictionary()


def key_of(runtime: Runtime) -> str:
    """Changes with the device, the target and its compiler, the policy and other settings, Triton and this package."""
    if runtime not in _keys:
        targets = [dataclasses.asdict(target) for target in (runtime.device.target, runtime.target) if target]
        facts = [_software(), runtime.device.driver, targets, runtime.config.model_dump(mode="json", exclude=_IGNORED)]
        _keys[runtime] = hashlib.sha256(json.dumps(facts, default=sorted).encode()).hexdigest()[:32]
    return _keys[runtime]


@functools.cache
def _software() -> list[object]:
    # Builds of Triton share version numbers, and its library is too large to hash in every process.
    libraries = [path.stat() for path in sorted(Path(triton.__file__).with_name("_C").glob("libtriton*"))]
    own = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))
    return [xpu_core.__version__, own.hexdigest(), triton.__version__, [(s.st_size, s.st_mtime) for s in libraries]]
