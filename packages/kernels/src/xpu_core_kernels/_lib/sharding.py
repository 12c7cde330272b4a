"""DTensors: an op runs on each rank's local tensors, after they are laid out so that this gives the right result.

An op names each argument's last dimensions with letters, or with a dot where it needs all of a dimension. Those before
them are matched from the right, as in broadcasting. Each dimension of the mesh splits at most one of these.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from xpu_core_kernels._lib.errors import InputError, InputTypeError
from xpu_core_kernels._lib.layout import ceil_div

CLASSES = "c"
"""The one dimension that is summed over. Ranks exchange statistics of it, so it is split at most once."""
_WHOLE = "."
_Name = str | int
_Output = TypeVar("_Output")


class Vocabulary(NamedTuple):
    """The classes that this rank holds."""

    first: int
    total: int
    group: str
    """The name of the process group that holds them all."""


def has_dtensor(*values: object) -> bool:
    """Whether any value is a DTensor. The class is not imported: that is slow, and some builds of PyTorch lack it."""
    for value in values:  # noqa: SIM110
        if hasattr(value, "device_mesh"):
            return True
    return False


def on_shards(op: str, function: Callable[..., _Output], results: str, *inputs: tuple[Any, str]) -> _Output:
    """`function` of the local tensors, for an op whose results all have the dimensions `results`."""
    shards = Shards(op, *inputs)
    output: Any = function(*shards.local)
    joined = [shards.join(each, results) for each in (output if type(output) is tuple else [output])]
    return cast(_Output, tuple(joined) if type(output) is tuple else joined[0])


def replicated(value: Any, other: Any) -> Any:
    """`value` as a DTensor on the mesh of `other`, if it is a plain tensor. All ranks must have the same."""
    from torch.distributed.tensor import DTensor, Replicate

    if not isinstance(value, Tensor) or has_dtensor(value):
        return value
    return DTensor.from_local(value, other.device_mesh, [Replicate()] * other.device_mesh.ndim, run_check=False)


def gathered(part: Tensor, group: str) -> Tensor:
    """Each rank's `part`, along a new first dimension."""
    from torch.distributed import all_gather, distributed_c10d

    ranks = distributed_c10d._resolve_process_group(group)  # type: ignore[attr-defined, arg-type]
    parts = part.new_empty((ranks.size(), *part.shape))
    all_gather(list(parts.unbind()), part.contiguous(), ranks)
    return parts


def _names(tensor: Tensor, last: str) -> list[_Name]:
    return [*range(len(last) - tensor.ndim, 0), *last[max(len(last) - tensor.ndim, 0) :]]


class Shards:
    """Redistributes an op's inputs alike, and joins its results.

    For each dimension of the mesh, the first input that is sharded along it decides how all are. Partial sums are
    added up first.
    """

    def __init__(self, op: str, *inputs: tuple[Any, str]) -> None:
        from torch.distributed.tensor import DTensor, Shard

        first = next(value for value, _ in inputs if has_dtensor(value))
        self._mesh = first.device_mesh
        self._sizes: dict[_Name, int] = {}
        self._split: list[_Name | None] = [None] * self._mesh.ndim
        tensors: list[tuple[Any, list[_Name]]] = []
        for value, last in inputs:
            if isinstance(value, Tensor) and not has_dtensor(value):
                if value.ndim and value.is_floating_point() and not DTensor._op_dispatcher._allow_implicit_replication:
                    raise InputTypeError(
                        f"{op}: a plain tensor of shape {tuple(value.shape)} came with a DTensor; "
                        "say how it is laid out with DTensor.from_local or distribute_tensor."
                    )
                value = replicated(value, first)
            names = _names(value, last) if isinstance(value, Tensor) else []
            if names and value.device_mesh != self._mesh:
                raise InputError(f"{op}: the DTensors are on different meshes; put them on one.")
            for name, size in zip(names, value.shape if names else (), strict=True):
                if name != _WHOLE and size != 1 and self._sizes.setdefault(name, size) != size:
                    raise InputError(
                        f"{op}: the DTensors have sizes {self._sizes[name]} and {size}; pass ones that match."
                    )
            tensors.append((value, names))
        for value, names in tensors:
            for axis, placement in enumerate(value.placements if names else ()):
                if type(placement) is Shard and self._split[axis] is None and value.shape[placement.dim] != 1:
                    self._split[axis] = names[placement.dim] if self._can_split(names[placement.dim], axis) else None
        self.local = [self._local(value, names) if has_dtensor(value) else value for value, names in tensors]

    def _can_split(self, name: _Name, axis: int) -> bool:
        if name != CLASSES:
            return name != _WHOLE
        return CLASSES not in self._split and self._share(axis) * (self._mesh.size(axis) - 1) < self._sizes[CLASSES]

    def _share(self, axis: int) -> int:
        return ceil_div(self._sizes[CLASSES], self._mesh.size(axis))

    def _placements(self, names: list[_Name]) -> list[Any]:
        from torch.distributed.tensor import Replicate, Shard

        return [Shard(names.index(name)) if name is not None and name in names else Replicate() for name in self._split]

    def _local(self, value: Any, names: list[_Name]) -> Tensor:
        """This rank's part of `value`. If it has all of it but does only part of the work, the gradient is partial."""
        from torch.distributed.tensor import Partial

        placements = self._placements(
            [_WHOLE if size == 1 else name for name, size in zip(names, value.shape, strict=True)]
        )
        pairs = zip(placements, self._split, strict=True)
        of_gradient = [Partial() if name is not None and each.is_replicate() else each for each, name in pairs]
        local: Tensor = value.redistribute(placements=placements).to_local(grad_placements=of_gradient)
        return local

    @property
    def vocabulary(self) -> Vocabulary | None:
        if CLASSES not in self._split:
            return None
        axis = self._split.index(CLASSES)
        first = self._share(axis) * self._mesh.get_local_rank(axis)
        return Vocabulary(first, self._sizes[CLASSES], self._mesh.get_group(axis).group_name)

    @property
    def token_ranks(self) -> int:
        """How many parts the tokens of a loss are in."""
        count = 1
        for axis, name in enumerate(self._split):
            count *= 1 if name in (None, CLASSES) else self._mesh.size(axis)
        return count

    def join(self, local: Tensor, last: str) -> Tensor:
        """The DTensor of which `local` is this rank's part."""
        from torch.distributed.tensor import DTensor

        names = _names(local, last)
        shape = [
            self._sizes[name] if name in self._split else size for name, size in zip(names, local.shape, strict=True)
        ]
        order = (
            range(local.ndim) if local.is_contiguous() else sorted(range(local.ndim), key=local.stride, reverse=True)
        )
        strides, step = [0] * local.ndim, 1
        for dim in reversed(order):
            strides[dim], step = step, step * max(shape[dim], 1)
        placements = self._placements(names)
        return DTensor.from_local(
            local, self._mesh, placements, run_check=False, shape=torch.Size(shape), stride=tuple(strides)
        )

    def total(self, local: Tensor, reduction: str = "sum") -> Tensor:
        """The sum or the "avg" of `local` over the ranks that have different tokens, as a partial DTensor."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        placements = [Replicate() if name in (None, CLASSES) else Partial(reduction) for name in self._split]
        return DTensor.from_local(local, self._mesh, placements, run_check=False)

    def mean(self, total: Tensor, shares: Tensor, dtype: torch.dtype) -> Tensor:
        """The mean over all ranks, from the `total` of this rank's tokens and the weight (`shares`) of each."""
        count: Any = self.total(shares.sum())
        part = total / count.full_tensor()
        if not is_compiling() and _leaves_means_partial(self._mesh):
            # A partial average passes its gradient on undivided.
            return self.total((part + (self.token_ranks - 1) * part.detach()).to(dtype), "avg")
        whole: Any = self.total(part)
        mean: Tensor = whole.redistribute(placements=self._placements([])).to(dtype)
        return mean


@functools.cache
def _leaves_means_partial(mesh: Any) -> bool:
    """Whether PyTorch's own mean loss is a partial DTensor, as up to 2.13. Meta tensors need no communication."""
    from torch.distributed.tensor import DTensor, Shard

    parts = torch.empty(2, 2, device="meta"), torch.empty(2, dtype=torch.int64, device="meta")
    rows, target = (DTensor.from_local(part, mesh, [Shard(0)] * mesh.ndim, run_check=False) for part in parts)
    loss: Any = torch.nn.functional.nll_loss(rows, target)
    return bool(loss.placements[0].is_partial())
