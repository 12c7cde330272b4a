"""Every change to PyTorch for which it has no extension point, and its undoing.

`routing` and `triton_on_cpu` last as long as an activation. `compiling` lasts while one of our graphs is compiled.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from xpu_core_inductor._inductor.probe import require

if TYPE_CHECKING:
    from xpu_core import Runtime

_HEURISTICS = "torch._inductor.runtime.triton_heuristics"
_ASYNC_COMPILE = "torch._inductor.async_compile:AsyncCompile"
_INDUCTOR_BACKEND = "torch:_TorchCompileInductorWrapper"
_DEFINE_USER_KERNEL = "torch._inductor.codegen.wrapper:PythonWrapperCodegen.define_user_defined_triton_kernel"
_INTEL_OPTIONS = {"grf_mode": str, "threads_per_warp": int, "warp_size": int}
_MARK = "_xpu_core_stock"
_WRITE_KERNEL = (
    "torch._inductor.codegen.triton:TritonKernel.codegen_kernel",
    "torch._inductor.codegen.triton_combo_kernel:ComboKernel.codegen_kernel",
)
#: A key of ours in a kernel's `inductor_meta`: the groups of its parameters that get one buffer.
ALIASES = "xpu_core_aliases"


class Compiler(Protocol):
    """What takes the place of Inductor's compile workers."""

    #: Is written into each kernel, and so comes back with one that Inductor has cached.
    label: str

    def adopt(self, autotuner: Any) -> Any:
        """Take charge of a kernel that Inductor has just defined."""

    def start(self, name: str, source: str) -> Any:
        """Begin to build a kernel from the source of its module, and return its autotuner."""

    def finish(self, scope: dict[str, Any]) -> None:
        """Wait for the kernels that were started. `scope` is the globals of the module that calls them."""


@contextlib.contextmanager
def _replaced(path: str, value: object) -> Iterator[None]:
    require(path)
    module, _, attribute = path.partition(":")
    inner, _, name = attribute.rpartition(".")
    owner = require(f"{module}:{inner}")
    saved = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, saved)


def _stock(path: str, *parameters: str) -> Any:
    """PyTorch's own function, also where an outer block has replaced it."""
    current = require(path, *parameters)
    return getattr(current, _MARK, current)


def _in_place_of(stock: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        setattr(functools.update_wrapper(function, stock), _MARK, stock)
        return function

    return decorate


def is_routing() -> bool:
    """Whether plain `torch.compile` comes to us."""
    wrapper = getattr(sys.modules.get("torch"), "_TorchCompileInductorWrapper", None)
    return wrapper is not None and hasattr(wrapper.__call__, _MARK)


@contextlib.contextmanager
def routing(compile_plain: Callable[..., Any]) -> Iterator[None]:
    """Hand the default backend's graphs to `compile_plain(graph, inputs, inductor_options, compile_stock)`.

    `torch.compile` has no setting for its default backend: it makes Inductor's wrapper itself.
    """
    stock = _stock(f"{_INDUCTOR_BACKEND}.__call__")

    @_in_place_of(stock)
    def call(self: Any, graph: Any, inputs: Any, **extra: Any) -> Any:
        options = {**self.config, **(extra.get("config_patches") or {})}
        return compile_plain(graph, inputs, options, functools.partial(stock, self, graph, inputs, **extra))

    with _replaced(f"{_INDUCTOR_BACKEND}.__call__", call):
        yield


class _CpuCompiler:
    """Gives the active driver's backend to an Inductor that asks which launch options the target `cpu` has."""

    def __new__(cls, target: Any) -> Any:
        import triton

        return triton.compiler.make_backend(triton.runtime.driver.active.get_current_target())

    @staticmethod
    def supports_target(target: Any) -> bool:
        return bool(target.backend == "cpu")


@contextlib.contextmanager
def triton_on_cpu() -> Iterator[None]:
    """List a Triton backend named `cpu`, with the active driver. PyTorch allows Triton on CPU tensors only then."""
    import triton
    from triton.backends import backends

    saved = backends.get("cpu")
    driver = type(triton.runtime.driver.active)
    backends["cpu"] = dataclasses.replace(backends["intel"], compiler=_CpuCompiler, driver=driver)
    _forget_triton_probes()
    try:
        yield
    finally:
        del backends["cpu"]
        if saved is not None:
            backends["cpu"] = saved
        _forget_triton_probes()


def _forget_triton_probes() -> None:
    probes = sys.modules.get("torch.utils._triton")
    for name in ("has_triton", "triton_backend", "triton_hash_with_backend"):
        getattr(getattr(probes, name, None), "cache_clear", lambda: None)()


@contextlib.contextmanager
def compiling(compiler: Compiler, runtime: Runtime, key: str) -> Iterator[None]:
    """Give Inductor's Triton kernels to `compiler`, and make `key` a part of all that Inductor caches."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(require("torch._dynamo.convert_frame:compile_lock"))  # the changes are process-wide
        replacements = {
            # It is written into each kernel's source, whose hash names its module and its autotuning results.
            "torch.utils._triton:triton_hash_with_backend": lambda: f"{key.upper()}-{compiler.label}",
            f"{_HEURISTICS}:cached_autotune": _adopting(compiler),
            f"{_ASYNC_COMPILE}.triton": lambda self, name, source, device_str=None: compiler.start(name, source),
            f"{_ASYNC_COMPILE}.wait": _waiting(compiler),
            "torch._inductor.codegen.triton:async_compile": _EarlyStart(compiler),
            _DEFINE_USER_KERNEL: _keeping_intel_options(),
            **_without_narrow_atomics(),
            **{path: _naming_aliases(path) for path in _WRITE_KERNEL},
        }
        if runtime.device.kind == "cpu":
            undo.enter_context(triton_on_cpu())
            replacements["torch._inductor.runtime.hints:DeviceProperties.create"] = _describing(runtime)
        for path, value in replacements.items():
            undo.enter_context(_replaced(path, value))
        undo.enter_context(require("torch.compiler.config:patch")(cache_key_tag=_tag(key)))
        yield


def _tag(key: str) -> str:
    own = require("torch.compiler.config:cache_key_tag").partition("+xpu-core-")[0]
    return f"{own}+xpu-core-{key}"


def _adopting(compiler: Compiler) -> Callable[..., Any]:
    """Inductor's heuristics name their autotuner's class themselves, so it is taken over once it is made."""
    stock = _stock(f"{_HEURISTICS}:cached_autotune", "configs", "triton_meta")

    @_in_place_of(stock)
    def cached_autotune(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
        decorate = stock(*args, **kwargs)
        return lambda function: compiler.adopt(decorate(function))

    return cached_autotune


def _waiting(compiler: Compiler) -> Callable[..., None]:
    """`AsyncCompile` builds in its own process pool, which no runtime reaches, and waits only for its own futures."""
    stock = _stock(f"{_ASYNC_COMPILE}.wait", "scope")

    @_in_place_of(stock)
    def wait(self: Any, scope: dict[str, Any]) -> None:
        stock(self, scope)
        compiler.finish(scope)

    return wait


class _EarlyStart:
    """The code generator offers each kernel as soon as it is written, if it believes that workers are ready."""

    def __init__(self, compiler: Compiler) -> None:
        self.triton = compiler.start

    def use_process_pool(self) -> bool:
        return True


def _keeping_intel_options() -> Callable[..., Any]:
    """Inductor drops a keyword such as `grf_mode` from the launch of a user's kernel, but keeps one in a config."""
    import triton

    stock = _stock(_DEFINE_USER_KERNEL, "kernel", "configs", "kwargs")

    @_in_place_of(stock)
    def define(self: Any, kernel: Any, configs: Any, kwargs: Any, *others: Any, **named: Any) -> Any:
        names = (name for name in _INTEL_OPTIONS if kwargs.get(name) is not None and name not in kernel.arg_names)
        if options := {name: _INTEL_OPTIONS[name](kwargs[name]) for name in names}:
            configs = [copy.copy(config) for config in configs] or [triton.Config({})]
            for config in configs:
                config.kwargs = config.kwargs | options
        return stock(self, kernel, configs, kwargs, *others, **named)

    return define


def _naming_aliases(path: str) -> Callable[..., str]:
    """Inductor passes a buffer that a kernel updates as two arguments, and then sees no need for a barrier between.

    Its own `mutated_arg_names` does not tell which of them belong together.
    """
    stock = _stock(path)

    @_in_place_of(stock)
    def codegen_kernel(self: Any, *args: Any, **kwargs: Any) -> str:
        source: str = stock(self, *args, **kwargs)
        parameters, buffers, *_ = self.args.python_argdefs()
        names = collections.defaultdict(list)
        for parameter, buffer in zip(parameters, buffers, strict=True):
            names[buffer].append(parameter.name)
        groups = [group for group in names.values() if len(group) > 1]
        return source.replace("inductor_meta={", f"inductor_meta={{{ALIASES!r}: {groups}, ", bool(groups))

    return codegen_kernel


def _without_narrow_atomics() -> dict[str, Any]:
    """Of the types under 32 bits, only float16 has atomics on every Triton of Intel's. PyTorch scatters the others.

    Inductor knows that of bfloat16 alone, and only where `torch.xpu` is available: pytorch/pytorch#97016.
    """
    import torch

    name = "needs_fallback_due_to_atomic_add_limitations"
    stock = _stock(f"torch._inductor.utils:{name}", "dtype")

    @_in_place_of(stock)
    def needs_fallback(dtype: Any) -> bool:
        return bool((dtype.itemsize < 4 and dtype != torch.float16) or stock(dtype))

    stock_scatter = _stock("torch._inductor.utils:use_scatter_fallback", "src_device_type")

    @_in_place_of(stock_scatter)
    def use_scatter_fallback(*args: Any, **kwargs: Any) -> Any:
        """It asks about atomics only for a GPU's tensors."""
        given = inspect.signature(stock_scatter).bind(*args, **kwargs).arguments
        return stock_scatter(**given | {"src_device_type": "xpu"})

    return {
        f"torch._inductor.{module}:{function.__name__}": function
        for module in ("utils", "lowering", "decomposition")
        for function in (needs_fallback, use_scatter_fallback)
    }


def _describing(runtime: Runtime) -> object:
    """Inductor splits reductions by the number of cores, so on the CPU device it is told the target's."""
    stock = _stock("torch._inductor.runtime.hints:DeviceProperties.create", "device")
    cores = runtime.target.cores if runtime.target else runtime.device.compute_units

    @_in_place_of(stock)
    def create(device: Any) -> Any:
        found = stock(device)
        return found._replace(multi_processor_count=cores, warp_size=32) if device.type == "cpu" else found

    return staticmethod(create)
