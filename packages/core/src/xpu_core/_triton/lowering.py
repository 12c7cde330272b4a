"""From a source to SPIR-V: the front end here, the other stages in a worker, the result in the cache."""

from __future__ import annotations

import json
import re
import zlib
from dataclasses import astuple, dataclass
from typing import Any, Literal

from xpu_core import __version__
from xpu_core._cache import Cache, Entry, key_of
from xpu_core._errors import BuildError
from xpu_core._reproducers import save_reproducer
from xpu_core._spirv import read_spirv
from xpu_core._targets import Target
from xpu_core._triton import ttir
from xpu_core._triton.backend import spirv_depends_on_mode
from xpu_core._triton.capabilities import describe_arch
from xpu_core._triton.source import Source, compiler_variables
from xpu_core._triton.stages import STAGE_MARK
from xpu_core._types import Param, Program
from xpu_core._variants import Variant
from xpu_core._workers.pool import Workers

_LOWER = "xpu_core._triton.stages:lower"
_REVISION = 2  # raise it when a change here or in the stages alters the result
_TF32 = re.compile(r", inputPrecision = tf32(x3)?\b")
_GPU_ONLY = re.compile(r"matrix_mad|MatrixMultiply|2d_?block|2DBlock|GenISA|__builtin_IB", re.IGNORECASE)

#: What becomes of `tl.device_assert`. See `ttir.make_asserts_uniform`.
Asserts = Literal["keep", "drop", "uniform"]


@dataclass(frozen=True, kw_only=True)
class Lowered:
    """A program with what core needs to know of it."""

    program: Program
    key: str
    metadata: dict[str, Any]
    packed_texts: bytes
    digest: str
    has_asserts: bool
    uses_fp64: bool
    #: Has matrix or block instructions that only a GPU runs.
    gpu_only: bool
    warp_bound: str | None
    unrepeatable: str | None
    live_bytes: int

    def texts(self) -> dict[str, str]:
        """The output of each stage before SPIR-V."""
        return json.loads(zlib.decompress(self.packed_texts))  # type: ignore[no-any-return]


def _worker_environment(variables: dict[str, str]) -> dict[str, str | None]:
    return {**variables, "TRITON_XPU_GEN_NATIVE_CODE": None}


def warm_worker(workers: Workers) -> None:
    workers.warm(_LOWER, env=_worker_environment(compiler_variables()))


def run_stages(request: dict[str, Any], text: bytes, workers: Workers) -> tuple[dict[str, Any], bytes]:
    """Run Triton's stages in a worker. A `BuildError` names the stage that failed."""
    try:
        return workers.run(_LOWER, request, text, env=_worker_environment(request["variables"]))[:2]
    except BuildError as error:
        stages = re.findall(rf"^{STAGE_MARK}(\w+)$", error.log, re.MULTILINE)
        error.stage = f"Triton, stage {stages[-1]}" if stages else "Triton"
        error.log = re.sub(rf"^{STAGE_MARK}\w+\n", "", error.log, flags=re.MULTILINE)
        raise


def lower(
    source: Source, target: Target, variant: Variant, asserts: Asserts, cache: Cache, workers: Workers
) -> Lowered:
    if not spirv_depends_on_mode() or target.kind != "intel":
        variant = variant._replace(mode="default")
    arch = describe_arch(target)
    key = key_of(__version__, _REVISION, source.key, arch, variant, asserts)

    def make() -> Entry:
        text = source.front_end(target, variant)
        if "dpas" in target.features and "dpas_tf32" not in target.features:
            text = _TF32.sub("", text)  # Triton would use the instruction regardless; full precision is always valid
        has_asserts = ttir.has_asserts(text)
        if has_asserts and asserts != "keep":
            text = ttir.drop_asserts(text) if asserts == "drop" else ttir.make_asserts_uniform(text)
        request = {
            "arch": arch,
            "options": source.options_for(variant),
            "language": source.language,
            "variables": source.variables,
        }
        try:
            facts, data = run_stages(request, text.encode(), workers)
            module = read_spirv(data[: facts["spirv_bytes"]])
            entry = next(entry for entry in module.entry_points if entry.name == facts["metadata"]["name"])
            params = source.signature.params(entry, facts["metadata"]["shared"])
        except BuildError as error:
            save_reproducer(error, source.kernel.name, cache, "kernel.ttir", text.encode(), request)
            raise
        return facts | {
            "params": [astuple(param) for param in params],
            "has_asserts": has_asserts and any("assert_fail" in name for name in module.imports),
            "uses_fp64": module.uses_fp64,
            "gpu_only": any(_GPU_ONLY.search(name) for name in (*module.imports, *module.extensions)),
        }, data

    facts, data = cache.fetch("program", key, make)
    metadata = facts["metadata"]
    program = Program(
        name=metadata["name"],
        spirv=data[: facts["spirv_bytes"]],
        params=tuple(Param(*param) for param in facts["params"]),
        num_warps=metadata["num_warps"],
        sub_group_size=metadata["threads_per_warp"],
        local_memory_bytes=metadata["shared"],
    )
    plain = ("metadata", "digest", "has_asserts", "uses_fp64", "gpu_only", "warp_bound", "unrepeatable", "live_bytes")
    return Lowered(
        program=program, key=key, packed_texts=data[facts["spirv_bytes"] :], **{name: facts[name] for name in plain}
    )
