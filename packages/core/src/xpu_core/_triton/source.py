"""One specialisation of a Triton function, or a file of its IR, and Triton's front end for it."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler import code_generator, compiler  # noqa: F401 - a fork during a later import would lock it for good

from xpu_core._build.keys import key_of, unique_key
from xpu_core._model.errors import ConfigError, printable
from xpu_core._model.locks import ProcessLock, cached_property
from xpu_core._model.targets import Target
from xpu_core._model.types import Kernel, Rewriter
from xpu_core._model.variants import Variant
from xpu_core._triton import debug_hooks
from xpu_core._triton.backend import (
    SUB_GROUP_OPTIONS,
    backend_class,
    call_with_known,
    gpu_target,
    stock_compile,
)
from xpu_core._triton.capabilities import describe_arch
from xpu_core._triton.compatibility import understood
from xpu_core._triton.conventions import Signature
from xpu_core._triton.installation import triton_code
from xpu_core._triton.ir.order import ANY_MAY_OVERLAP, Aliasing
from xpu_core._triton.passes import ALIASING, REWRITE, with_edited_ir
from xpu_core._triton.stages import new_context

_VARIANT_OPTIONS = ("grf_mode", "num_warps", *SUB_GROUP_OPTIONS)


#: Triton's front end is not safe from two threads.
_front_end_lock = ProcessLock()


def compiler_variables() -> dict[str, str]:
    """The environment variables that change what Triton emits."""
    intel = {name: value for name, value in os.environ.items() if name.startswith("TRITON_INTEL_")}
    return {**get_cache_invalidating_env_vars(), **intel}


def location_of(src: Any) -> str:
    if not isinstance(src, compiler.ASTSource):
        return printable(f"{getattr(src, 'path', src)}:1")
    code = inspect.unwrap(src.fn.fn).__code__
    return printable(f"{code.co_filename}:{code.co_firstlineno}")


class Source:
    """Wraps Triton's `ASTSource`, or the path of an IR file, and the options that it was given."""

    def __init__(self, src: Any, options: Mapping[str, Any] | None, backend: Any, origin: str) -> None:
        self._given = src
        self.is_file = is_file = not isinstance(src, compiler.ASTSource)
        self.src = _read_ir_file(src, backend) if is_file else src
        self.options: dict[str, Any] = dict(
            vars(backend.parse_options({**(options or {}), **self.src.parse_options()}))
        )
        self.signature = Signature(_as_function(self.src) if is_file else src)
        self.variables = compiler_variables()
        #: What may change the IR that Triton's stages work on. Such a kernel is not cached, and keeps its warps.
        self.ir_override = "an IR file" if is_file else debug_hooks.ir_override(self.options, backend)
        #: Why its warps must stay, where that is known without a look at its code.
        self.warps_pinned = self.ir_override and f"{self.ir_override} decides its code"
        #: What a compiler that wrote the kernel knows of its arguments. Its accesses are then ordered in every variant.
        self.known_aliasing: Aliasing | None = None
        #: Set by the runtime where a plugin rewrites IR.
        self.rewriter: Rewriter | None = None
        #: Triton's own compilations, by target and what they were given.
        self._compiled: dict[str, Any] = {}
        self._front_ends: dict[str, str] = {}

        defaults = vars(backend.parse_options({}))
        changed = {k: v for k, v in sorted(self.options.items()) if k == "num_warps" or v != defaults.get(k)}
        changed.pop(SUB_GROUP_OPTIONS[1], None)
        changed.pop("extern_libs", None)  # paths of this machine
        self.kernel = Kernel(
            name=self.src.name.lstrip("@"),
            location=location_of(src),
            signature=", ".join([*self.signature.describe(), *(f"{k}={v}" for k, v in changed.items())]),
            num_warps=self.options["num_warps"],
            sub_group_size=self.options.get(SUB_GROUP_OPTIONS[1], 32),
            grf_mode=self.options.get("grf_mode", "default"),
            origin=origin,
        )

    @cached_property
    def key(self) -> str:
        """Covers all that goes into the compiler, apart from the variant and the target."""
        if self.ir_override:
            return unique_key()
        with _front_end_lock(), understood():
            own = self.src.hash()  # also collects the global values
            # Triton's own hash leaves out the values of globals, and which parameter a constant belongs to.
            used_globals = sorted((name, repr(value)) for (name, _), (value, _) in self.src.fn.used_global_vals.items())
        options = {name: repr(value) for name, value in self.options.items() if name not in _VARIANT_OPTIONS}
        rewrites = self.rewriter and self.rewriter.key
        return key_of(triton_code(), own, self.signature.describe(), used_globals, options, self.variables, rewrites)

    @property
    def language(self) -> str:
        return str(getattr(getattr(self.src, "language", None), "name", "TRITON"))

    def options_for(self, variant: Variant) -> dict[str, Any]:
        lanes = dict.fromkeys(SUB_GROUP_OPTIONS, variant.sub_group_size)
        return {**self.options, **lanes, "grf_mode": variant.mode, "num_warps": variant.num_warps}

    def set_aliases(self, groups: Sequence[Sequence[str]]) -> None:
        pointers = self.signature.pointers()
        if unknown := [name for names in groups for name in names if name not in pointers]:
            raise ConfigError(f"aliases names {unknown[0]}, but the pointers of {self.kernel.name} are {pointers}")
        self.known_aliasing = Aliasing(tuple(tuple(map(pointers.index, names)) for names in groups), writes_once=True)

    def aliasing_for(self, variant: Variant) -> Aliasing | None:
        """Under which the variant's accesses must be ordered, if they must.

        The author can vouch only for the warps that the kernel was written with. With any others, barriers do.
        """
        is_as_written = variant[1:] == (self.kernel.num_warps, self.kernel.sub_group_size)
        return self.known_aliasing or (None if is_as_written else ANY_MAY_OVERLAP)

    def front_end(self, target: Target, variant: Variant) -> str:
        """The kernel as Triton IR. Mistakes in the kernel's code raise Triton's own `CompilationError`."""
        if self.is_file:
            return str(self.src.src)
        key = key_of(target.name, variant[1:])
        with _front_end_lock(), understood():
            if key not in self._front_ends:
                backend = backend_class()(gpu_target(describe_arch(target)))
                self._front_ends[key] = self.run_front_end(backend, self.options_for(variant), target)
            return self._front_ends[key]

    def run_front_end(self, backend: Any, settings: Mapping[str, Any], target: Target) -> str:
        options = backend.parse_options(dict(settings))
        context = new_context(backend)
        try:
            module = call_with_known(
                self.src.make_ir,
                target=backend.target,
                options=options,
                codegen_fns=call_with_known(backend.get_codegen_implementation, options=options),
                module_map=backend.get_module_map(),
                context=context,
            )
        except Exception as error:
            if r"\udc" in self.kernel.location:
                where = self.kernel.location
                raise ConfigError(f"Triton takes no kernel from a path that is not UTF-8: {where}. Rename it") from None
            compiler.filter_traceback(error)
            raise
        return self.rewriter.apply(str(module), self.kernel, target) if self.rewriter else str(module)

    def rewritten_src(self, target: Target) -> Any:
        """What to give to Triton's own `compile`, so that it sees the plugins' rewrites too."""
        if self.is_file:
            return os.fspath(self._given)
        if not (rewriter := self.rewriter):
            return self.src
        return with_edited_ir(self.src, lambda module: rewriter.apply(str(module), self.kernel, target), rewriter.key)

    def compile_in_process(
        self, target: Target, variant: Variant, rewrite: Mapping[str, Any], aliasing: Aliasing | None
    ) -> Any:
        """Triton's own `CompiledKernel`, from its own `compile` with all its dumps and hooks. It is never loaded."""
        key = key_of(target, variant, rewrite, aliasing)
        with _front_end_lock():
            if key not in self._compiled:
                arch = describe_arch(target) | {REWRITE: dict(rewrite), ALIASING: aliasing}
                given = self.rewritten_src(target)
                self._compiled[key] = stock_compile(given, gpu_target(arch), self.options_for(variant))
            return self._compiled[key]


def _read_ir_file(path: Any, backend: Any) -> Any:
    if not isinstance(path, str | os.PathLike) or Path(path).suffix not in (".ttir", ".ttgir"):
        raise ConfigError(f"Triton compiles an ASTSource, or the path of a .ttir or .ttgir file, not {path!r}")
    context = new_context(backend)
    try:
        src = call_with_known(compiler.IRSource, path=os.fspath(path), context=context, backend=backend)
    except (OSError, RuntimeError, UnicodeError) as error:
        raise ConfigError(f"Triton cannot read the IR file {path}: {error}") from None
    src.context = context  # its module does not keep this alive
    return src


def _as_function(src: Any) -> Any:
    """An `IRSource` with what `Signature` reads of an `ASTSource`."""
    function = SimpleNamespace(arg_names=[f"arg{index}" for index in src.signature], params=[])
    return SimpleNamespace(name=src.name, fn=function, signature=src.signature, constants={}, attrs={})
