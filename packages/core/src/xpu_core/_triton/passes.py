"""What xpu-core adds to the stages of Intel's Triton: its own rewrites of the IR, and repairs of Triton's faults."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from triton._C.libtriton import ir

from xpu_core._build.keys import key_of
from xpu_core._build.memory_file import memory_file
from xpu_core._triton import steering
from xpu_core._triton.ir import llir, order, products, rewrites
from xpu_core._triton.ir.repairs import (
    atomics,
    bfloat16,
    block_operands,
    block_pointers,
    conversions,
    division,
    flattened,
    float8,
    int8,
    leading_axes,
    offsets,
)

Stage = Callable[[Any, dict[str, Any]], Any]
#: Keys of ours in a target's dictionary: the arguments of `rewrites.rewrite`, for Triton's own `compile`, and the
#: `order.Aliasing` under which the kernel's accesses are to be ordered.
REWRITE, ALIASING = "xpu_core_rewrite", "xpu_core_aliasing"
_MOST_LANES = 32  # a matrix product may lower the number that was asked for


def extend(stages: dict[str, Stage], backend: Any, options: Any, *, is_early: bool) -> None:
    """`is_early` stands for Triton before 3.6. A stage's output, which users read in `asm`, stays Triton's own."""
    arch, threads = backend.target.arch, options.num_warps * _MOST_LANES
    has_block_io = bool(arch.get("has_2d_block_io"))
    has_other_warps = order.Aliasing(*arch.get(ALIASING) or [()]) == order.ANY_MAY_OVERLAP  # than it was written with

    def to_ttir(stage: Stage, module: Any, metadata: dict[str, Any]) -> Any:
        with steering.sound_passes_only(module):
            return stage(module, metadata)

    def before_layouts(text: str, context: Any) -> str:
        if arch.get(ALIASING):
            text = order.with_barriers(text, order.Aliasing(*arch[ALIASING]), threads, barrier_in(context))
        text = leading_axes.keep_leading_offsets(division.guard_divisors(text))
        if not backend.properties.get("has_bfloat16_arithmetic"):
            text = bfloat16.sum_in_float32(text)
        text = block_pointers.limit_accesses(text, has_block_io=has_block_io)
        text = flattened.keep_flat_accesses(text) if has_block_io else text
        return atomics.share_atomic_results(text, threads) if is_early else text

    def to_ttgir(stage: Stage, module: Any, metadata: dict[str, Any]) -> Any:
        run = functools.partial(_after, before_layouts, stage, module, metadata)
        if has_other_warps and str(module).count("= tt.dot ") > 1:
            return steering.after_laying_out_products(functools.partial(_edited, products.spread_over_columns), run)
        return run()

    def before_llvm(text: str, context: Any) -> str:
        if not backend.properties.get("has_predicated_io", True):  # a user's IR may be from a GPU that has it
            text = re.sub(r",\s*ttig\.support_predicated_io\b", "", text)
        text = int8.multiply_in_float32(bfloat16.widen_exactly(float8.widen_rightly(text)))
        if not is_early:
            return block_pointers.keep_nan_padding(block_pointers.scatter_stacks(text))
        text = block_pointers.scatter_forbidden_stores(float8.narrow_rightly(text))
        text = block_pointers.fence_repeated_stores(text, barrier_in(context))
        return conversions.fence_layout_conversions(text, barrier_in(context))

    def to_llvm(stage: Stage, module: Any, metadata: dict[str, Any]) -> Any:
        text = str(module)
        with contextlib.ExitStack() as steered:
            if is_early:
                steered.enter_context(steering.without_fast_math_folds())
            if "tt.make_tensor_" in text:
                steered.enter_context(steering.before_leaving_mlir(functools.partial(_edited, offsets.widen_offsets)))
            code = _after(before_llvm, stage, module, metadata)
        if block_operands.has_straddling_rows(code) and (plain := block_operands.without_pointer_blocks(text)) != text:
            return to_llvm(stage, parse_module(plain, module.context), metadata)
        is_overrun = is_early and conversions.transposes_within_warps(code)
        if is_overrun and (buffered := conversions.through_own_buffers(text)) != text:
            return to_llvm(stage, parse_module(buffered, module.context), metadata)
        code = block_operands.fit_invented_surfaces(block_operands.align_bases(code) if is_early else code)
        if has_other_warps and ".dpas<" in text and not is_early:  # an early Triton writes the `or` itself
            code = products.hide_local_alignment(code)
        return llir.fence_global_memory(code) if "gpu.barrier" in text else code

    def to_spirv(stage: Stage, code: Any, metadata: dict[str, Any]) -> Any:
        return stage(llir.widen_narrow_operations(code) if isinstance(code, str) else code, metadata)

    wrappers: dict[str, Callable[..., Any]] = {
        "ttir": to_ttir,
        "ttgir": to_ttgir,
        "llir": to_llvm,
        "spv": to_spirv,
    }
    for name in stages.keys() & wrappers:
        stages[name] = functools.partial(wrappers[name], stages[name])
    # A kernel starts at the first, and a file of Triton IR at the second.
    for name in stages.keys() & {"ttir", "ttgir"} if REWRITE in arch else ():
        stages[name] = functools.partial(_after, functools.partial(_rewritten, arch[REWRITE]), stages[name])


def barrier_in(context: Any) -> str:
    """What `tl.debug_barrier()` is in this Triton's IR."""
    builder = ir.builder(context)
    module = builder.create_module()
    function = builder.get_or_insert_function(module, "probe", builder.get_function_ty([], []), "public", False)
    module.push_back(function)
    builder.set_insertion_point_to_start(function.add_entry_block())
    builder.create_barrier()
    builder.ret([])
    return next(line for line in str(module).splitlines() if "barrier" in line).partition(" loc(")[0].strip()


def parse_module(text: str, context: Any) -> Any:
    with open(memory_file("kernel.mlir"), "w", encoding="utf-8") as file:  # Triton parses files only
        print(text, file=file, flush=True)
        module = ir.parse_mlir_module(f"/proc/self/fd/{file.fileno()}", context)
    module.context = context
    return module


def with_edited_ir(src: Any, edit: Callable[[Any], str], key: str) -> Any:
    """A copy of an `ASTSource` for Triton's own `compile`. `edit` gets the front end's module and gives the new text.

    `key` must change with what `edit` does, since it keeps the results apart in Triton's cache.
    """

    def make_ir(*args: Any, **kwargs: Any) -> Any:
        module = src.make_ir(*args, **kwargs)
        return parse_module(edit(module), module.context)

    twin = copy.copy(src)
    twin.make_ir, twin.hash = make_ir, lambda: key_of(src.hash(), key)
    return twin


def _after(rewrite: Callable[[str, Any], str], stage: Stage, module: Any, metadata: dict[str, Any]) -> Any:
    return stage(_edited(lambda text: rewrite(text, module.context), module), metadata)


def _edited(rewrite: Callable[[str], str], module: Any) -> Any:
    text = str(module)
    rewritten = rewrite(text)
    return module if rewritten == text else parse_module(rewritten, module.context)


def _rewritten(how: Mapping[str, Any], text: str, context: Any) -> str:
    return rewrites.rewrite(text, **how)
