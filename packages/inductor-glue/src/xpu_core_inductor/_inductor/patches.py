"""The patches to PyTorch, where it has no extension point. Each is a context manager that undoes itself.

`routing` and `triton_on_cpu` last as long as an activation. `compiling` lasts while one of our graphs compiles.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from xpu_core_inductor._inductor import repairs
from xpu_core_inductor._inductor.probe import require
from xpu_core_inductor._inductor.replacing import MARK, in_place_of, replaced, stock_of

if TYPE_CHECKING:
    from xpu_core import Runtime

_HEURISTICS = "torch._inductor.runtime.triton_heuristics"
_ASYNC_COMPILE = "torch._inductor.async_compile:AsyncCompile"
_INDUCTOR_BACKEND = "torch:_TorchCompileInductorWrapper"
_DEFINE_USER_KERNEL = "torch._inductor.codegen.wrapper:PythonWrapperCodegen.define_user_defined_triton_kernel"
_INTEL_OPTIONS = {"grf_mode": str, "threads_per_warp": int, "warp_size": int}


class Compiler(Protocol):
    """Our replacement for Inductor's compile workers."""

    #: Written into each kernel's source, so that it also comes back with a kernel from Inductor's cache.
    label: str

    def adopt(self, autotuner: Any) -> Any:
        """Take charge of a kernel that Inductor has just defined."""

    def start(self, name: str, source: str) -> Any:
        """Begin to build a kernel from the source of its module, and return its autotuner."""

    def finish(self, scope: dict[str, Any]) -> None:
        """Wait for the kernels that were started. `scope` is the globals of the module that calls them."""


def is_routing() -> bool:
    """Whether plain `torch.compile` comes to us."""
    wrapper = getattr(sys.modules.get("torch"), "_TorchCompileInductorWrapper", None)
    return wrapper is not None and hasattr(wrapper.__call__, MARK)


@contextlib.contextmanager
def routing(compile_plain: Callable[..., Any]) -> Iterator[None]:
    """Hand the default backend's graphs to `compile_plain(graph, inputs, inductor_options, compile_stock)`.

    `torch.compile` has no setting for its default backend: it makes Inductor's wrapper itself.
    """
    stock = stock_of(f"{_INDUCTOR_BACKEND}.__call__")

    @in_place_of(stock)
    def call(self: Any, graph: Any, inputs: Any, **extra: Any) -> Any:
        options = {**self.config, **(extra.get("config_patches") or {})}
        return compile_plain(graph, inputs, options, functools.partial(stock, self, graph, inputs, **extra))

    with replaced(f"{_INDUCTOR_BACKEND}.__call__", call):
        yield


class _CpuCompiler:
    """Returns the active driver's backend when Inductor asks for the launch options of Triton's `cpu` target."""

    def __new__(cls, target: Any) -> Any:
        import triton

        return triton.compiler.make_backend(triton.runtime.driver.active.get_current_target())

    @staticmethod
    def supports_target(target: Any) -> bool:
        return bool(target.backend == "cpu")


@contextlib.contextmanager
def triton_on_cpu() -> Iterator[None]:
    """Register a Triton backend named `cpu`, without which PyTorch refuses Triton kernels on CPU tensors."""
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
            # This hash goes into each kernel's source, and so into the keys of its module and its autotuning results.
            "torch.utils._triton:triton_hash_with_backend": lambda: f"{key.upper()}-{compiler.label}",
            f"{_HEURISTICS}:cached_autotune": _adopting(compiler),
            f"{_ASYNC_COMPILE}.triton": lambda self, name, source, device_str=None: compiler.start(name, source),
            f"{_ASYNC_COMPILE}.wait": _waiting(compiler),
            "torch._inductor.codegen.triton:async_compile": _EarlyStart(compiler),
            _DEFINE_USER_KERNEL: _keeping_intel_options(),
        }
        if runtime.device.kind == "cpu":
            undo.enter_context(triton_on_cpu())
            replacements["torch._inductor.runtime.hints:DeviceProperties.create"] = _with_target_cores(runtime)
        for path, value in replacements.items():
            undo.enter_context(replaced(path, value))
        undo.enter_context(repairs.applied())
        undo.enter_context(require("torch.compiler.config:patch")(cache_key_tag=_tag(key)))
        yield


def _tag(key: str) -> str:
    own = require("torch.compiler.config:cache_key_tag").partition("+xpu-core-")[0]
    return f"{own}+xpu-core-{key}"


def _adopting(compiler: Compiler) -> Callable[..., Any]:
    """Pass each autotuner to `compiler` once it is built, since Inductor's heuristics hard-code its class."""
    stock = stock_of(f"{_HEURISTICS}:cached_autotune", "configs", "triton_meta")

    @in_place_of(stock)
    def cached_autotune(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
        decorate = stock(*args, **kwargs)
        return lambda function: compiler.adopt(decorate(function))

    return cached_autotune


def _waiting(compiler: Compiler) -> Callable[..., None]:
    """Make `AsyncCompile.wait` also wait for our builds."""
    stock = stock_of(f"{_ASYNC_COMPILE}.wait", "scope")

    @in_place_of(stock)
    def wait(self: Any, scope: dict[str, Any]) -> None:
        stock(self, scope)
        compiler.finish(scope)

    return wait


class _EarlyStart:
    """Poses as a ready process pool, so that the code generator hands over each kernel as soon as it is written."""

    def __init__(self, compiler: Compiler) -> None:
        self.triton = compiler.start

    def use_process_pool(self) -> bool:
        return True


def _keeping_intel_options() -> Callable[..., Any]:
    """Move launch keywords such as `grf_mode` into a user kernel's configs, since Inductor would drop them."""
    import triton

    stock = stock_of(_DEFINE_USER_KERNEL, "kernel", "configs", "kwargs")

    @in_place_of(stock)
    def define(self: Any, kernel: Any, configs: Any, kwargs: Any, *others: Any, **named: Any) -> Any:
        names = (name for name in _INTEL_OPTIONS if kwargs.get(name) is not None and name not in kernel.arg_names)
        if options := {name: _INTEL_OPTIONS[name](kwargs[name]) for name in names}:
            configs = [copy.copy(config) for config in configs] or [triton.Config({})]
            for config in configs:
                config.kwargs = config.kwargs | options
        return stock(self, kernel, configs, kwargs, *others, **named)

    return define


def _with_target_cores(runtime: Runtime) -> object:
    """Inductor splits reductions by the number of cores, so on the CPU device it is told the target's."""
    stock = stock_of("torch._inductor.runtime.hints:DeviceProperties.create", "device")
    cores = runtime.target.cores if runtime.target else runtime.device.compute_units

    @in_place_of(stock)
    def create(device: Any) -> Any:
        found = stock(device)
        return found._replace(multi_processor_count=cores, warp_size=32) if device.type == "cpu" else found

    return staticmethod(create)
