"""Runs Triton's stages from Triton IR to SPIR-V. They print diagnostics and can abort, so this runs in a worker."""

from __future__ import annotations

import json
import re
import sys
import tempfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from triton._C.libtriton import ir
from triton.backends import compiler as base

from xpu_core._triton.backend import backend_class, gpu_target
from xpu_core._triton.compatibility import SURPRISES
from xpu_core._triton.ir import masked_lanes
from xpu_core._triton.ir.analysis import analyse
from xpu_core._triton.passes import parse_module
from xpu_core._triton.shared_stage import to_llvm_once

#: Printed before each stage, so that the log of a dead worker says where it was.
STAGE_MARK = "xpu-core stage: "
_WARPS = re.compile(r'"\w+\.num-warps" = (\d+)')


def new_context(backend: Any) -> Any:
    context = ir.context()
    if hasattr(context, "disable_multithreading"):  # later contexts start no threads
        context.disable_multithreading()  # its threads would not survive a fork
    ir.load_dialects(context)
    backend.load_dialects(context)
    return context


def lower(request: dict[str, Any], source: bytes) -> tuple[dict[str, Any], bytes]:
    """The worker function. Returns what `summarise` does, or under `surprise` an error from an unfamiliar Triton."""
    try:
        return _lower(request, source.decode())
    except SURPRISES as error:
        return {"surprise": repr(error)}, b""


def _lower(request: dict[str, Any], source: str) -> tuple[dict[str, Any], bytes]:
    backend = backend_class()(gpu_target(request["arch"]))
    options = backend.parse_options({name: _tuples(value) for name, value in request["options"].items()})
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, getattr(getattr(base, "Language", None), request["language"], None))

    print(f"{STAGE_MARK}parse", file=sys.stderr, flush=True)
    module = parse_module(source, new_context(backend))
    # Newer stages read these three, which Triton's own `compile` would have supplied.
    metadata = {"hash": "", "target": backend.target, "cache_dir": tempfile.gettempdir(), **vars(options)}
    texts = {}
    for name, stage in stages.items():
        print(f"{STAGE_MARK}{name}", file=sys.stderr, flush=True)
        if name == "llir" and "sharing" in request:
            module = to_llvm_once(stage, module, metadata, backend, request["sharing"])
        else:
            module = stage(module, metadata)
        if name == "spv":
            break
        texts[name] = str(module)
        if name == "ttir" and request.get("fills_masked_lanes"):
            module = parse_module(masked_lanes.with_fill(texts[name]), module.context)
    return summarise(metadata, texts, module)


def summarise(metadata: Mapping[str, Any], texts: Mapping[str, str], spirv: bytes) -> tuple[dict[str, Any], bytes]:
    """Facts about the kernel, and its SPIR-V followed by the compressed text of each stage."""
    inlined, metadata = texts.get("ttir") or texts.get("ttgir", ""), json.loads(json.dumps(metadata, default=str))
    if "total-num-warps" not in (laid_out := texts.get("ttgir", "")) and (warps := _WARPS.search(laid_out)):
        metadata["num_warps"] = int(warps[1])  # IR from a user's file may have other warps than the options
    facts = {
        "metadata": metadata,
        "spirv_bytes": len(spirv),
        "asserts": "tt.assert " in inlined,
        "analysis": asdict(analyse(inlined, metadata["num_warps"], texts.get("llir", ""))),
    }
    return facts, spirv + zlib.compress(json.dumps(texts).encode(), 1)


def _tuples(value: Any) -> Any:
    """Restore the tuples that JSON turned into lists."""
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
