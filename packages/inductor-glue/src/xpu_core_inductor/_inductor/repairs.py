"""Replacements for the parts of Inductor that give a wrong result, or a kernel that Intel's Triton cannot build."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from xpu_core_inductor._inductor.probe import misfit, require
from xpu_core_inductor._inductor.replacing import in_place_of, replaced, stock_of

_WRITE_KERNEL = (
    "torch._inductor.codegen.triton:TritonKernel.codegen_kernel",
    "torch._inductor.codegen.triton_combo_kernel:ComboKernel.codegen_kernel",
)
#: A key of ours in a kernel's `inductor_meta`: the groups of its parameters that get one buffer.
ALIASES = "xpu_core_aliases"
_META = "inductor_meta={"
_CAST = "torch._inductor.codegen.triton:TritonOverrides.to_dtype"
_TWO_STEPS = "torch._inductor.lowering:use_two_step_variance"
#: The smallest magnitude that rounds to infinity in float8_e5m2, and the bits of that infinity.
_E5M2_OVERFLOW, _E5M2_INFINITY = 61440.0, 0x7C


@contextlib.contextmanager
def applied() -> Iterator[None]:
    """For the length of a compilation, under Dynamo's lock."""
    replacements = {
        **{path: _recording_aliases(path) for path in _WRITE_KERNEL},
        **_without_narrow_atomics(),
        _CAST: staticmethod(_overflowing_to_infinity()),
        _TWO_STEPS: _two_steps_for_empty_tensors(),
    }
    with contextlib.ExitStack() as undo:
        for path, value in replacements.items():
            undo.enter_context(replaced(path, value))
        undo.enter_context(_products_in_their_own_dtype())
        yield


def _recording_aliases(path: str) -> Callable[..., str]:
    """Record in `inductor_meta` which of a kernel's parameters are the same buffer, so that core adds barriers.

    Inductor passes a buffer that a kernel reads and updates as two arguments, and puts no barrier between the accesses.
    Its own `mutated_arg_names` does not say which arguments belong together.
    """
    stock = stock_of(path)

    @in_place_of(stock)
    def codegen_kernel(self: Any, *args: Any, **kwargs: Any) -> str:
        source: str = stock(self, *args, **kwargs)
        parameters, buffers, *_ = self.args.python_argdefs()
        names = collections.defaultdict(list)
        for parameter, buffer in zip(parameters, buffers, strict=True):
            names[buffer].append(parameter.name)
        groups = [group for group in names.values() if len(group) > 1]
        if groups and _META not in source:
            raise misfit("its kernels have no inductor_meta")
        return source.replace(_META, f"{_META}{ALIASES!r}: {groups}, ", 1) if groups else source

    return codegen_kernel


def _without_narrow_atomics() -> dict[str, Any]:
    """Fall back to ATen for scatters of types under 32 bits, except float16: not every Intel Triton has their atomics.

    Inductor does this only for bfloat16, and only where `torch.xpu` is available: pytorch/pytorch#97016.
    """
    import torch

    name = "needs_fallback_due_to_atomic_add_limitations"
    stock = stock_of(f"torch._inductor.utils:{name}", "dtype")

    @in_place_of(stock)
    def needs_fallback(dtype: Any) -> bool:
        return bool((dtype.itemsize < 4 and dtype != torch.float16) or stock(dtype))

    stock_scatter = stock_of("torch._inductor.utils:use_scatter_fallback", "src_device_type")

    @in_place_of(stock_scatter)
    def use_scatter_fallback(*args: Any, **kwargs: Any) -> Any:
        """Pose as a GPU, since the original checks for atomics only then."""
        given = inspect.signature(stock_scatter).bind(*args, **kwargs).arguments
        return stock_scatter(**given | {"src_device_type": "xpu"})

    return {
        f"torch._inductor.{module}:{function.__name__}": function
        for module in ("utils", "lowering", "decomposition")
        for function in (needs_fallback, use_scatter_fallback)
    }


def _overflowing_to_infinity() -> Callable[..., str]:
    """Triton's cast to float8_e5m2 saturates, where PyTorch's gives infinity."""
    import torch

    stock = stock_of(_CAST, "x", "dtype")

    @in_place_of(stock)
    def to_dtype(x: Any, dtype: Any, *args: Any, **kwargs: Any) -> str:
        cast: str = stock(x, dtype, *args, **kwargs)
        if dtype != torch.float8_e5m2:
            return cast
        wide, code = f"{x}.to(tl.float32)", f"{cast}.to(tl.uint8, bitcast=True)"
        infinity = f"tl.where({wide} < 0, {_E5M2_INFINITY | 0x80}, {_E5M2_INFINITY}).to(tl.uint8)"
        return f"tl.where(tl.abs({wide}) >= {_E5M2_OVERFLOW}, {infinity}, {code}).to(tl.float8e5, bitcast=True)"

    return to_dtype


def _two_steps_for_empty_tensors() -> Callable[..., bool]:
    """Welford's reduction gives an empty tensor the mean 0. The sum over the count gives NaN, as PyTorch does."""
    stock = stock_of(_TWO_STEPS, "x")

    @in_place_of(stock)
    def use_two_step_variance(x: Any, *args: Any, **kwargs: Any) -> bool:
        return bool(x.get_numel() == 0 or stock(x, *args, **kwargs))

    return use_two_step_variance


@contextlib.contextmanager
def _products_in_their_own_dtype() -> Iterator[None]:
    """Keep the dtype of integer matrix products. Inductor lowers a thin one to a sum, which promotes to int64.

    The tables are patched in place, because Inductor's cache keys include the function that selects a table.
    """
    import torch

    def product(decompose: Callable[..., Any], first: Any, *args: Any, **kwargs: Any) -> Any:
        result = decompose(first, *args, **kwargs)
        if result is NotImplemented or first.dtype.is_floating_point:
            return result
        return result.to(first.dtype) if isinstance(result, torch.Tensor) else to_dtype(result, first.dtype)

    to_dtype = require("torch._inductor.lowering:to_dtype")
    tables = (
        require("torch._inductor.decomposition:fast_random_decomps")(),
        require("torch._inductor.decomposition:decompositions"),
        require("torch._inductor.lowering:lowerings"),
    )
    products = {getattr(torch.ops.aten, name).default for name in ("mm", "bmm", "addmm")}
    with contextlib.ExitStack() as undo:
        for table in tables:
            stock = {each: table[each] for each in products & table.keys()}
            undo.callback(table.update, stock)
            table.update({each: functools.partial(product, decompose) for each, decompose in stock.items()})
        yield
