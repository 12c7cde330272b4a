"""Makes the interpreter's arithmetic match that of compiled kernels, and can add random rounding errors to it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy
import triton.language as tl
from triton.runtime import interpreter

#: By itself the interpreter holds these types as integers, and so computes on their bit patterns.
_NARROW_FLOATS = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}
_ROUNDED = "fadd fsub fmul fdiv fma dot exp exp2 log log2 sin cos sqrt rsqrt erf fp_trunc fp_to_fp"
#: The size of a random error, in units of rounding. That of float32 also covers long sums and approximate functions.
_WIDE_NOISE, _NARROW_NOISE = 16, 1
#: tf32 keeps 10 of float32's 23 bits of mantissa.
_TF32_BITS = numpy.uint32(0xFFFF_E000)
#: libdevice's functions, where PyTorch has another name for them.
_TORCH_NAMES = {
    "rint": "round",
    "nearbyint": "round",
    "llrint": "round",
    "finite": "isfinite",
    "isfinited": "isfinite",
    "divide": "div",
    "j0": "bessel_j0",
    "j1": "bessel_j1",
    "cyl_bessel_i0": "i0",
    "cyl_bessel_i1": "i1",
    "normcdf": "ndtr",
}
#: Those that PyTorch has under the same name, with another meaning.
_UNLIKE_TORCH = ("round", "remainder")

_random: numpy.random.Generator | None = None


def repair(noise_seed: int | None, *, has_tf32: bool) -> None:
    """Patch the interpreter. With a seed it adds random errors, and with `has_tf32` those of tf32 products too."""
    global _random
    _random = None if noise_seed is None else numpy.random.default_rng(noise_seed)
    builder, stock_dtype, stock_convert = (
        interpreter.interpreter_builder,
        interpreter._get_np_dtype,
        interpreter._convert_float,
    )
    stock_store, stock_binary, stock_dot = builder.create_masked_store, builder.binary_op, tl.dot

    def dtype_of(kind: Any) -> Any:
        narrow = _NARROW_FLOATS.get(kind.scalar.name)
        return numpy.dtype(narrow) if narrow else stock_dtype(kind)

    def convert(data: Any, source: Any, target: Any, rounding: Any) -> Any:
        """Triton's own truncates where it should round to nearest."""
        if "RTZ" in str(rounding) or not all(dtype_of(kind).kind in "fV" for kind in (source, target)):
            return stock_convert(data, source, target, rounding)
        if target.primitive_bitwidth == 8:  # these saturate
            largest = float(ml_dtypes.finfo(dtype_of(target)).max)
            data = data.astype(numpy.float32).clip(-largest, largest)
        return data.astype(numpy.float32 if source.primitive_bitwidth < 32 else data.dtype).astype(dtype_of(target))

    def store(pointers: Any, value: Any, *rest: Any) -> Any:
        """NumPy widens some results, and the interpreter would store all their bytes."""
        data = value.data
        if data.itemsize != dtype_of(pointers.get_element_ty()).itemsize:
            data = data.astype(dtype_of(pointers.get_element_ty()))
        return stock_store(pointers, interpreter.TensorHandle(data, value.dtype), *rest)

    def binary(*operands: Any) -> Any:
        """The interpreter gives a comparison the type of what was compared."""
        result = stock_binary(*operands)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def dot(input: Any, other: Any, acc: Any = None, *rest: Any, **options: Any) -> Any:
        """Intel's backend can sum a product in bfloat16, which the interpreter refuses."""
        if options.get("out_dtype", tl.float32) != tl.bfloat16:
            return stock_dot(input, other, acc, *rest, **options)
        wide = None if acc is None else acc.to(tl.float32)
        return stock_dot(input, other, wide, *rest, **options | {"out_dtype": tl.float32}).to(tl.bfloat16)

    tl.dot = tl.core.dot = dot
    interpreter._get_np_dtype, interpreter._convert_float = dtype_of, convert
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    builder.create_masked_store, builder.binary_op = store, binary
    builder.get_int1_ty = lambda: tl.int1
    builder.get_all_ones_value = lambda kind: interpreter.TensorHandle(~numpy.zeros(1, dtype_of(kind)), kind.scalar)
    builder.get_bf16 = lambda value: scalar("bf16", value).handle
    builder.create_minnumf = lambda left, right: builder.binary_op(left, right, numpy.fmin)
    builder.create_maxnumf = lambda left, right: builder.binary_op(left, right, numpy.fmax)
    if _random:
        _add_errors(builder, has_tf32)


def _add_errors(builder: Any, has_tf32: bool) -> None:
    stock_dot, stock_atomic = builder.create_dot, builder.create_atomic_rmw

    def dot(left: Any, right: Any, total: Any, precision: Any, *rest: Any) -> Any:
        """Cutting the factors off errs more than rounding them, so it covers a target that does either."""
        if has_tf32 and precision.name == "TF32" and left.data.dtype == numpy.float32:
            cut = (each.data.view(numpy.uint32) & _TF32_BITS for each in (left, right))
            left, right = (interpreter.TensorHandle(bits.view(numpy.float32), tl.float32) for bits in cut)
        return stock_dot(left, right, total, precision, *rest)

    def atomic(operation: Any, pointers: Any, value: Any, *rest: Any) -> Any:
        """The order of the terms changes a sum's rounding."""
        data = _disturbed(value.data) if operation.name == "FADD" else value.data
        return stock_atomic(operation, pointers, interpreter.TensorHandle(data, value.dtype), *rest)

    builder.create_dot, builder.create_atomic_rmw = dot, atomic
    for name in _ROUNDED.split():
        setattr(builder, f"create_{name}", _with_noise(getattr(builder, f"create_{name}")))


def _with_noise(operation: Callable[..., Any]) -> Callable[..., Any]:
    def noisy(*args: Any) -> Any:
        result = operation(*args)
        return interpreter.TensorHandle(_disturbed(result.data), result.dtype)

    return noisy


def _disturbed(data: Any) -> Any:
    if _random is None or data.dtype.kind in "biu":
        return data
    size = float(ml_dtypes.finfo(data.dtype).eps) * (_WIDE_NOISE if data.itemsize > 2 else _NARROW_NOISE)
    return (data.astype(float) * _random.uniform(1 - size, 1 + size, data.shape)).astype(data.dtype)


def scalar(kind: str, value: Any) -> Any:
    """An interpreter scalar. `kind` is its type as a kernel's signature spells it, such as `i32` or `*fp16`."""
    dtype = tl.str_to_ty(kind, *[None] * (tl.str_to_ty.__code__.co_argcount - 1))  # later versions take a value too
    value = value.data_ptr() if hasattr(value, "data_ptr") else value or 0 if value is None else value
    return tl.tensor(interpreter.TensorHandle(numpy.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def block(data: Any, dtype: Any) -> Any:
    """A NumPy array as an interpreter tensor, which holds a scalar as an array of one element."""
    kind = tl.block_type(dtype, list(data.shape)) if data.shape else dtype
    data = numpy.atleast_1d(data).astype(interpreter._get_np_dtype(dtype), copy=False)
    return tl.tensor(interpreter.TensorHandle(data, dtype), kind)


def data_of(tensor: Any) -> Any:
    """An interpreter tensor as a NumPy array of the same shape."""
    return tensor.handle.data.reshape([int(size) for size in tensor.shape])


def library_function(name: str) -> Callable[..., Any]:
    """The interpreter has no libdevice. PyTorch computes it here, in float64."""

    def call(*args: Any) -> Any:
        import torch

        torch.set_num_threads(1)  # its threads did not survive the fork
        plain = re.sub(r"^fast_(\w+)f$|^(finite)f$|^(\w+)_rn$", r"\1\2\3", name)
        own = _TORCH_NAMES.get(plain, plain)
        function = getattr(torch, own, None) or getattr(torch.special, own, None)
        if function is None or plain in _UNLIKE_TORCH:
            raise NotImplementedError(f"libdevice.{name}")
        tensors = [arg if isinstance(arg, tl.tensor) else tl.full((), arg, tl.float64) for arg in args]
        dtype = next((arg.dtype for arg in args if isinstance(arg, tl.tensor)), tl.float32)
        with torch._C.DisableTorchFunction():
            result = function(*(torch.from_numpy(data_of(each).astype(float)) for each in tensors)).numpy()
        dtype = tl.int1 if result.dtype == bool else tl.int64 if plain == "llrint" else dtype
        return block(_disturbed(result.astype(interpreter._get_np_dtype(dtype))), dtype)

    return call
