"""Triton's stages from IR to SPIR-V. This runs in a worker: they print diagnostics, and can abort."""

from __future__ import annotations

import json
import re
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

from triton._C.libtriton import ir
from triton.backends import compiler as base

from xpu_core._triton import ttir
from xpu_core._triton.backend import backend_class, call_with_known, gpu_target, options_for_triton

#: Printed before each stage, so that the log of a dead worker says where it was.
STAGE_MARK = "xpu-core stage: "
# In a kernel with no such load, each element needs an address and a mask of its own beside its value.
_WIDE_LOAD = re.compile(r"load <(?!1 )\d+ x \w+>, ptr addrspace\(1\)")


def new_context(backend: Any) -> Any:
    context = ir.context()
    if hasattr(context, "disable_multithreading"):  # later contexts start no threads
        context.disable_multithreading()  # they would not survive a fork
    ir.load_dialects(context)
    backend.load_dialects(context)
    return context


def lower(request: dict[str, Any], source: bytes) -> tuple[dict[str, Any], bytes]:
    """Return facts about the kernel, and its SPIR-V followed by the compressed text of each stage."""
    backend = backend_class()(gpu_target(request["arch"]))
    options = options_for_triton(backend.parse_options({k: _tuples(v) for k, v in request["options"].items()}))
    stages: dict[str, Any] = {}
    language = getattr(getattr(base, "Language", None), request["language"], None)
    call_with_known(backend.add_stages, stages=stages, options=options, language=language)

    print(f"{STAGE_MARK}parse", file=sys.stderr, flush=True)
    context = new_context(backend)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.mlir")
        path.write_bytes(source)
        module = ir.parse_mlir_module(str(path), context)
    module.context = context

    # Newer stages read these three, which Triton's own `compile` would have supplied.
    metadata = {"hash": "", "target": backend.target, "cache_dir": tempfile.gettempdir(), **vars(options)}
    texts = {}
    for name, stage in stages.items():
        print(f"{STAGE_MARK}{name}", file=sys.stderr, flush=True)
        module = stage(module, metadata)
        if name == "spv":
            break
        texts[name] = str(module)
    inlined = next(iter(texts.values()))
    facts = {
        "metadata": json.loads(json.dumps(metadata, default=str)),
        "spirv_bytes": len(module),
        "digest": ttir.digest(inlined),
        "warp_bound": ttir.why_warp_bound(inlined, options.num_warps),
        "unrepeatable": ttir.why_unrepeatable(inlined),
        "live_bytes": ttir.peak_live_bytes(inlined) * (1 if _WIDE_LOAD.search(texts.get("llir", "")) else 2),
    }
    return facts, module + zlib.compress(json.dumps(texts).encode(), 1)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
