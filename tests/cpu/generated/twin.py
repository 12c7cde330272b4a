"""Triton's language in NumPy, so that a generated kernel's own source gives the expected result."""

import ml_dtypes
import numpy

INTEGERS = ("int8", "uint8", "int16", "int32", "uint32", "int64")
#: For each float type, the largest tile whose sums are exact.
FLOATS = {"bfloat16": 128, "float16": 1024, "float32": 2048, "float64": 2048}
NARROW = {"float16": "float16", "bfloat16": "bfloat16", "float8e4nv": "float8_e4m3fn", "float8e5": "float8_e5m2"}


class Pointer:
    """What `X + offsets` is to the twin."""

    __array_ufunc__ = None

    def __init__(self, memory, offsets=0):
        self.memory, self.offsets = memory, offsets

    def __add__(self, offsets):
        return Pointer(self.memory, self.offsets + offsets)


def _store(pointer, values, mask):
    pointer.memory[pointer.offsets[mask]] = values[mask]


def _atomic(ufunc):
    def update(pointer, values, mask):
        before = pointer.memory[pointer.offsets]
        ufunc.at(pointer.memory, pointer.offsets[mask], values[mask])
        return before

    return update


def cast(values, dtype):
    """The twin holds every value as an int64."""
    kind = getattr(ml_dtypes, NARROW.get(dtype, ""), dtype)
    return numpy.asarray(values).astype("float64" if dtype in NARROW else "int64").astype(kind).astype("int64")


NUMPY = {
    **{name: name for name in (*INTEGERS, *FLOATS, *NARROW)},
    "arange": numpy.arange,
    "load": lambda pointer, mask=True, other=0: numpy.where(mask, pointer.memory[pointer.offsets], other),
    "store": _store,
    "where": numpy.where,
    "cast": cast,
    "static_range": range,
    "sum": numpy.sum,
    "max": numpy.max,
    "min": numpy.min,
    "cumsum": numpy.cumsum,
    "xor_sum": numpy.bitwise_xor.reduce,
    "dot": numpy.matmul,
    "atomic_add": _atomic(numpy.add),
    "atomic_max": _atomic(numpy.maximum),
    "atomic_xor": _atomic(numpy.bitwise_xor),
}
