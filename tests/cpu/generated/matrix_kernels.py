"""Writes a batched matrix product from a seed: its types, tiles, epilogue, and how it reaches each matrix."""

from dataclasses import dataclass

import triton.language as tl

#: For each type of the factors: the least depth of a tile, and the types that their products can be summed in.
_FACTORS = {
    "float16": (16, ("float32", "float32", "float16")),
    "bfloat16": (16, ("float32", "float32", "bfloat16")),
    "float32": (16, ("float32",)),
    "int8": (32, ("int32",)),
    "float8e5": (32, ("float32",)),
    "float8e4nv": (32, ("float32",)),
}
_DESCRIPTORS = ("descriptor", "descriptor of the batch") * 2 if hasattr(tl, "make_tensor_descriptor") else ()
_WAYS = (
    "masked pointers",
    "pointers",
    "flat index",
    "block pointer",
    "block pointer",
    "advanced pointer",
    *_DESCRIPTORS,
)


@dataclass
class Matrix:
    """An operand of `rows` by `columns`, which are names of the kernel's arguments."""

    name: str
    dtype: str
    rows: str
    columns: str
    way: str
    #: Whether a column is contiguous in memory, and if so whether the kernel transposes each tile by itself.
    is_column_major: bool
    transposes: bool

    @property
    def has_surface(self):
        """Whether the kernel gives Triton the matrix's shape."""
        return "pointers" not in self.way and self.way != "flat index"

    @property
    def must_be_whole_tiles(self):
        return self.way in ("pointers", "flat index")

    @property
    def axes(self):
        """The names of its lengths in memory, the contiguous one last."""
        return (self.columns, self.rows) if self.is_column_major else (self.rows, self.columns)


class MatrixKernel:
    def __init__(self, rng):
        self.factor = rng.choice((*_FACTORS, "float16", "float16", "bfloat16"))
        least_depth, sums = _FACTORS[self.factor]
        self.sum = rng.choice(sums)
        self.precision = rng.choice(("tf32", "tf32", "ieee")) if self.factor == "float32" else None
        sides = (16, 32) if self.precision == "ieee" else (16, 32, 32, 64)
        self.tile = {"M": rng.choice(sides), "N": rng.choice(sides), "K": max(least_depth, rng.choice(sides))}
        self.options = {"num_warps": rng.choice((1, 2, 4, 4, 8, 16)), "num_stages": rng.choice((1, 2, 3))}
        self.has_constant_shapes = rng.random() < 0.5
        self.epilogue = rng.choice(("none", "block of bias", "bias", "add", "row sums", "second product"))
        if self.epilogue == "second product" and not (self.factor in ("float16", "bfloat16") and self.sum == "float32"):
            self.epilogue = "add"
        result = rng.choice(("int32", "int16") if self.sum == "int32" else ("float32", "float16", "bfloat16"))
        shapes = (("a", self.factor, "M", "K"), ("b", self.factor, "K", "N"), ("c", result, "M", "N"))
        self.matrices = self.a, self.b, self.c = [self._matrix(rng, *shape) for shape in shapes]
        if not _DESCRIPTORS and "block pointer" in (self.a.way, self.b.way):
            self.options["num_stages"] = 1  # Triton 3.3 can crash as it pipelines one that is made in the loop

    def _matrix(self, rng, name, *shape):
        way, is_column_major = rng.choice(_WAYS), rng.random() < (0.15 if name == "c" else 0.4)
        transposes = is_column_major and (way.startswith(("descriptor", "flat")) or rng.random() < 0.5)
        if _DESCRIPTORS and shape[0].startswith("float8") and way.endswith("pointer"):
            transposes = is_column_major  # Triton 3.7 refuses to pad a column-major block of float8
        return Matrix(name, *shape, way, is_column_major, transposes)

    def source(self):
        """Besides its pointer, each matrix has a pitch, a stride to the next in the batch, and elements to skip."""
        kind = ": tl.constexpr" * self.has_constant_shapes
        sizes = [*"MNK", *(f"{each.name}_{what}" for each in self.matrices for what in ("pitch", "stride", "skip"))]
        precision = f", input_precision='{self.precision}'" if self.precision else ""
        lines = [
            "batch, m, n = tl.program_id(2), tl.program_id(0) * BM, tl.program_id(1) * BN",
            *(line for each in self.matrices for line in _preparation(each)),
            f"total = tl.zeros((BM, BN), tl.{self.sum})",
            "for step in range(tl.cdiv(K, BK)):",
            "    k = step * BK",
            f"    total = tl.dot({_load(self.a)}, {_load(self.b)}, total{precision}, out_dtype=tl.{self.sum})",
            *(f"    {line}" for each in (self.a, self.b) for line in _advance(each)),
            *self._epilogue(),
            _store(self.c, f"total.to(tl.{self.c.dtype})"),
        ]
        tiles = [f"B{axis}: tl.constexpr = {length}" for axis, length in self.tile.items()]
        head = f"def kernel(a, b, c, extra, {', '.join(f'{size}{kind}' for size in sizes)}):"
        return "\n    ".join([f"import triton\nimport triton.language as tl\n\n@triton.jit\n{head}", *tiles, *lines])

    def _epilogue(self):
        columns = "tl.arange(0, BN)[None, :]"
        if self.epilogue == "bias":  # every row of pointers is the same
            yield f"total += tl.load(extra + n + {columns} + tl.zeros((BM, 1), tl.int32)).to(total.dtype)"
        elif self.epilogue == "block of bias":
            yield "bias = tl.make_block_ptr(extra, [1, 256], [256, 1], [0, n], [1, BN], (1, 0))"
            yield "total += tl.load(bias).to(total.dtype)"
        elif self.epilogue == "add":
            yield f"total += {_load(self.c)}.to(total.dtype)"
        elif self.epilogue == "row sums":
            yield "total = total.to(tl.float32)"
            yield f"total += tl.sum(tl.where(n + {columns} < N, total, 0), 1)[:, None]"
        elif self.epilogue == "second product":
            yield f"square = tl.load(extra + tl.arange(0, BN)[:, None] * BN + {columns}).to(tl.{self.factor})"
            yield f"total = tl.dot(tl.where(n + {columns} < N, total, 0).to(tl.{self.factor}), square)"


def _as_read(matrix):
    """The lengths, strides, offsets and tile by which the kernel sees a matrix, each as a pair."""
    axes, strides = matrix.axes, (f"{matrix.name}_pitch", "1")
    if matrix.is_column_major and not matrix.transposes:
        axes, strides = axes[::-1], strides[::-1]
    return axes, strides, tuple(axis.lower() for axis in axes), tuple(f"B{axis}" for axis in axes)


def _listed(*items):
    return f"[{', '.join(items)}]"


def _lists(*lists):
    return ", ".join(_listed(*each) for each in lists)


def _block_pointer(matrix, offsets):
    axes, strides, _, tile = _as_read(matrix)
    order = "(1, 0)" if strides[1] == "1" else "(0, 1)"
    return f"tl.make_block_ptr({matrix.name}, {_lists(axes, strides, offsets, tile)}, {order})"


def _preparation(matrix):
    name, (axes, strides, offsets, tile) = matrix.name, _as_read(matrix)
    if matrix.way == "descriptor of the batch":
        axes, strides, tile = ("tl.num_programs(2)", *axes), (f"{name}_stride", *strides), ("1", *tile)
        yield f"{name} += {name}_skip"
    else:
        yield f"{name} += {name}_skip + batch * {name}_stride"
    if matrix.way.startswith("descriptor"):
        yield f"{name}_tile = tl.make_tensor_descriptor({name}, {_lists(axes, strides, tile)})"
    elif matrix.way == "advanced pointer":
        yield f"{name}_tile = {_block_pointer(matrix, [offset.replace('k', '0') for offset in offsets])}"


def _advance(matrix):
    if matrix.way == "advanced pointer":
        steps = ("BK" if axis == "K" else "0" for axis in _as_read(matrix)[0])
        yield f"{matrix.name}_tile = tl.advance({matrix.name}_tile, {_listed(*steps)})"


def _place(matrix):
    """The first argument of `tl.load` and `tl.store`, and the keywords that keep them inside the matrix."""
    name, (axes, strides, offsets, tile) = matrix.name, _as_read(matrix)
    if matrix.has_surface:
        pointer = f"{name}_tile" if matrix.way == "advanced pointer" else _block_pointer(matrix, offsets)
        return pointer, ", boundary_check=(0, 1)"
    if matrix.way == "flat index":
        index = f"tl.arange(0, {tile[0]} * {tile[1]})"
        corner = f"{name} + {offsets[0]} * {strides[0]} + {offsets[1]}"
        return f"{corner} + ({index} % {tile[1]} + {index} // {tile[1]} * {strides[0]})", ""
    rows, columns = (
        f"({offsets[at]} + tl.arange(0, {tile[at]}))[{how}]" for at, how in enumerate((":, None", "None, :"))
    )
    mask = f", mask=({rows} < {axes[0]}) & ({columns} < {axes[1]})" if matrix.way == "masked pointers" else ""
    return f"{name} + {rows} * {strides[0]} + {columns} * {strides[1]}", mask


def _load(matrix):
    _, _, offsets, tile = _as_read(matrix)
    if matrix.way.startswith("descriptor"):
        loaded = f"{matrix.name}_tile.load({_listed(*('batch',) * ('batch' in matrix.way), *offsets)})"
    else:
        pointer, guard = _place(matrix)
        padding = ", padding_option='zero'" if matrix.has_surface else ", other=0.0" * bool(guard)
        loaded = f"tl.load({pointer}{guard}{padding})"
    if matrix.way in ("descriptor of the batch", "flat index"):
        loaded += f".reshape({', '.join(tile)})"
    return f"tl.trans({loaded})" if matrix.transposes else loaded


def _store(matrix, value):
    _, _, offsets, tile = _as_read(matrix)
    value = f"tl.trans({value})" if matrix.transposes else value
    if matrix.way == "descriptor of the batch":
        return f"{matrix.name}_tile.store({_listed('batch', *offsets)}, {value}.reshape(1, {', '.join(tile)}))"
    if matrix.way == "descriptor":
        return f"{matrix.name}_tile.store({_listed(*offsets)}, {value})"
    pointer, guard = _place(matrix)
    return f"tl.store({pointer}, {value}{f'.reshape({tile[0]} * {tile[1]})' * (matrix.way == 'flat index')}{guard})"
