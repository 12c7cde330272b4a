"""From a source to SPIR-V: the front end here, the other stages in a worker, the result in the cache."""

from __future__ import annotations

import json
import re
import zlib
from dataclasses import astuple, dataclass
from typing import Any

from triton.errors import TritonError

from xpu_core._build.cache import Cache, Entry
from xpu_core._build.keys import code_of, key_of
from xpu_core._build.reproducers import save_reproducer
from xpu_core._build.workers.pool import Workers, retrying_a_crash
from xpu_core._formats.spirv import read_spirv
from xpu_core._model.errors import BuildError, XpuCoreError
from xpu_core._model.targets import Target
from xpu_core._model.types import Param, Program
from xpu_core._model.variants import Variant
from xpu_core._triton import stages
from xpu_core._triton.backend import flags_without_mode, spirv_depends_on_mode
from xpu_core._triton.capabilities import describe_arch, with_stock_features
from xpu_core._triton.compatibility import unknown_triton
from xpu_core._triton.installation import triton_code
from xpu_core._triton.ir import masked_lanes, rewrites
from xpu_core._triton.ir.analysis import Analysis
from xpu_core._triton.ir.order import Aliasing
from xpu_core._triton.ir.repairs import scans
from xpu_core._triton.passes import ALIASING
from xpu_core._triton.source import Source, compiler_variables
from xpu_core._triton.stages import STAGE_MARK, summarise

_LOWER = f"{stages.__name__}:{stages.lower.__name__}"
#: A float8 or float4 conversion that Triton's translator did not know, and so left as a call that nothing defines.
_UNTRANSLATED = re.compile(r"__builtin_spirv_\w*Convert\w*E\dM\d")


@dataclass(frozen=True, kw_only=True)
class Lowered:
    """A program with what core needs to know of it."""

    program: Program
    key: str
    metadata: dict[str, Any]
    packed_texts: bytes
    analysis: Analysis
    #: Under which barriers were added to order its accesses, if any were looked for.
    aliasing: Aliasing | None
    has_asserts: bool
    uses_fp64: bool
    #: Where the kernel's source lay when this was made. Its debug lines name that file, though it may have moved since.
    file: str
    #: Triton failed with the target's newest features, so this was made without them.
    stock_features: bool = False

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
        facts, data, _ = workers.run(_LOWER, request, text, env=_worker_environment(request["variables"]))
    except BuildError as error:
        begun = re.findall(rf"^{STAGE_MARK}(\w+)$", error.log, re.MULTILINE)
        error.stage = f"Triton, stage {begun[-1]}" if begun else "Triton"
        error.log = re.sub(rf"^{STAGE_MARK}\w+\n", "", error.log, flags=re.MULTILINE)
        raise
    if "surprise" in facts:
        raise unknown_triton(f"its stages raised {facts['surprise']}")
    return facts, data


def _run_around_faults(request: dict[str, Any], text: bytes, workers: Workers) -> tuple[dict[str, Any], bytes]:
    try:
        return run_stages(request, text, workers)
    except BuildError as error:
        if error.stopped or error.stage != "Triton, stage ttgir" or b'"tt.scan"' not in text:
            raise
    return run_stages(request, scans.shield_scans(text.decode()).encode(), workers)


def compile_in_process(
    source: Source, target: Target, variant: Variant, aliasing: Aliasing | None, *, stock_features: bool = False
) -> Any:
    """Triton's own `CompiledKernel` for a variant. An IR override runs once, for all modes."""
    if source.ir_override or not target.is_gpu:
        variant = variant._replace(mode=source.kernel.grf_mode)
    if source.ir_override or stock_features:  # a missing extension would end the process
        target = with_stock_features(target)
    try:
        return source.compile_in_process(target, variant, _rewrite(target), aliasing)
    except (TritonError, XpuCoreError):
        raise
    except Exception as cause:  # from a pass, or from a hook of the user's
        error = BuildError(f"{type(cause).__name__}: {cause}")
        error.kernel, error.stage = source.kernel.name, f"Triton, with {source.ir_override or 'a dump or a hook'}"
        raise error from cause


def _rewrite(target: Target) -> dict[str, Any]:
    # Triton would use the tf32 instruction whether or not the compiler has it.
    lacks_tf32 = "dpas" in target.features and "dpas_tf32" not in target.features
    return {"strip_tf32": lacks_tf32}


def lower(
    source: Source,
    target: Target,
    variant: Variant,
    aliasing: Aliasing | None,
    cache: Cache,
    workers: Workers,
    *,
    fills_masked_lanes: bool = False,
) -> Lowered:
    """With `fills_masked_lanes`, the program takes the two more arguments that `masked_lanes` describes."""
    if not spirv_depends_on_mode() or not target.is_gpu:
        variant = variant._replace(mode="default")
    code = code_of(__package__), code_of(read_spirv.__module__)

    def key_for(variant: Variant) -> str:
        return key_of(*code, source.key, describe_arch(target), variant, aliasing, fills_masked_lanes)

    def make_or_share() -> Entry:
        """Triton's passes ask for the mode only to place the operands of matrix products."""
        first = variant._replace(mode=target.grf_modes[0])
        if variant.mode in ("default", first.mode) or "tt.dot" in source.front_end(target, variant):
            return make()
        return cache.fetch("program", key_for(first), make)

    def make() -> Entry:
        if with_stock_features(target) == target:
            return make_for(target)
        try:
            facts, data = retrying_a_crash(lambda: make_for(target))
            if not any(map(_UNTRANSLATED.search, read_spirv(data[: facts["spirv_bytes"]]).imports)):
                return facts, data
        except BuildError as error:
            if error.stopped:
                raise
        facts, data = make_for(with_stock_features(target))
        return facts | {"stock_features": True}, data

    def make_for(target: Target) -> Entry:
        ttir = rewrites.rewrite(source.front_end(target, variant), **_rewrite(target))
        text = (masked_lanes.inline_all(ttir) if fills_masked_lanes else ttir).encode()
        request: dict[str, Any] = {
            "arch": describe_arch(target) | {ALIASING: aliasing},
            "options": source.options_for(variant),
            "language": source.language,
            "variables": source.variables,
            "fills_masked_lanes": fills_masked_lanes,
        }
        others = key_of(*code, triton_code(), request["arch"], source.language, source.variables)
        sharing = {"folder": str(cache.root.parent), "max_bytes": cache.max_bytes, "key": others}
        try:
            return _with_spirv_facts(source, *_run_around_faults(request | {"sharing": sharing}, text, workers))
        except BuildError as error:
            save_reproducer(error, source.kernel.name, cache, "kernel.ttir", text, request)
            raise

    def make_in_process() -> Entry:
        kernel = compile_in_process(source, target, variant, aliasing)
        texts = {name: text for name, text in kernel.asm.items() if isinstance(text, str)}
        return _with_spirv_facts(source, *summarise(kernel.metadata._asdict(), texts, kernel.asm["spv"]))

    if source.ir_override:
        facts, data = make() if fills_masked_lanes else make_in_process()
    else:
        facts, data = cache.fetch("program", key_for(variant), make_or_share)
    metadata, params = facts["metadata"], [Param(*param) for param in facts["params"]]
    if fills_masked_lanes:
        own = len(source.signature.expressions())
        params[own : own + 2] = [Param(name, "i64", 8) for name in masked_lanes.PARAMETERS]
    program = Program(
        name=metadata["name"],
        spirv=data[: facts["spirv_bytes"]],
        params=tuple(params),
        num_warps=metadata["num_warps"],
        sub_group_size=metadata["threads_per_warp"],
        local_memory_bytes=metadata["shared"],
        build_flags=flags_without_mode(metadata.get("build_flags", "")),
    )
    plain = ("metadata", "has_asserts", "uses_fp64", "file")
    return Lowered(
        program=program,
        key=key_for(variant),
        aliasing=aliasing,
        analysis=Analysis(**facts["analysis"]),
        packed_texts=data[facts["spirv_bytes"] :],
        stock_features="stock_features" in facts,
        **{name: facts[name] for name in plain},
    )


def _with_spirv_facts(source: Source, facts: dict[str, Any], data: bytes) -> Entry:
    module = read_spirv(data[: facts["spirv_bytes"]])
    entry = next(entry for entry in module.entry_points if entry.name == facts["metadata"]["name"])
    return facts | {
        "params": [astuple(param) for param in source.signature.params(entry, facts["metadata"]["shared"])],
        "has_asserts": any("assert_fail" in name for name in module.imports) and facts["asserts"],
        "uses_fp64": module.uses_fp64,
        "file": source.kernel.location.rpartition(":")[0],
    }, data
