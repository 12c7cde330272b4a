"""What PyTorch refuses on a GPU and accepts on the CPU, with its own types of error."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from xpu_core_cpu._emulation.graphs import is_in_graph
from xpu_core_cpu._emulation.memory import allocator
from xpu_core_cpu._emulation.places import (
    GPU,
    HOST,
    XPU,
    Place,
    place_of,
    tensors_in,
)

#: Operators that copy between devices, read only a shape, or expect lengths, steps or scalars on the host.
_TAKE_HOST_TENSORS = re.compile(
    r"(_foreach_)?copy_?|_to_copy|set_|resize_as_|is_\w+|_has_\w+|\w+_like|new_\w+|_ctc_loss\w*|_pack_padded_\w+|fill_"
    r"|_foreach_addc\w+|_fused_(adam|sgd|adagrad)\w*|_nested_\w+|(lin|log)space"
)
#: Their indices may be on the host.
_INDEXING = frozenset({"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"})
#: Elsewhere, a host tensor with no dimensions counts as a number.
_TAKE_NO_HOST_NUMBERS = re.compile(r"cat|stack|index_select|gather|embedding|take|equal|nll_loss\w*|scatter\w*")
_FLOAT64 = (torch.float64, torch.complex128)


def check_devices(op: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> None:
    """For an operator of PyTorch's that was given tensors of both devices."""
    name = op._opname
    if _TAKE_HOST_TENSORS.fullmatch(name):
        return
    if name in _INDEXING:
        is_reversed = place_of(args[0]) is HOST and GPU in map(place_of, tensors_in(args[1]))
        if is_reversed and "put" not in name and not is_in_graph():
            raise RuntimeError(
                f"indices should be either on cpu or on the same device as the indexed tensor (cpu), but are on {XPU}"
            )
        tensors = tensors_in([args[0], *args[2:]])
    if name.startswith("_foreach_"):  # each place in the lists is an operation of its own
        lists = (each for each in args if isinstance(each, list))
        groups: Iterable[Sequence[Tensor]] = map(tensors_in, zip(*lists, strict=False))
    else:
        groups = [tensors]
    given = {**dict(zip((each.name for each in op._schema.arguments), args, strict=False)), **kwargs}
    written = tensors_in(given.get(each.name) for each in op._schema.arguments if each.is_write)
    takes_numbers = not _TAKE_NO_HOST_NUMBERS.fullmatch(name)

    def is_misplaced(tensor: Tensor) -> bool:
        is_number = takes_numbers and not tensor.dim() and not any(tensor is each for each in written)
        return place_of(tensor) is HOST and not is_number and not tensor.is_meta

    if any(GPU in map(place_of, group) and any(map(is_misplaced, group)) for group in groups) and not is_in_graph():
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found at least two devices, {XPU} and cpu, in {name}"
        )


def check_lengths(lengths: Tensor) -> None:
    if place_of(lengths) is GPU and not is_in_graph():
        raise RuntimeError(f"The lengths of packed sequences must be a CPU tensor, but they are on {XPU}")


def check_generator(generator: Any, place: Place) -> None:
    expected = "xpu" if place else "cpu"
    if generator.device.type != expected and place in (HOST, GPU) and not is_in_graph():
        raise RuntimeError(f"Expected a '{expected}' device type for generator but found '{generator.device.type}'")


def check_float64(tensors: Iterable[Tensor]) -> None:
    """For tensors that are on the GPU, or about to be."""
    properties = allocator.cards[-1].properties
    if not properties["has_fp64"] and any(tensor.dtype in _FLOAT64 for tensor in tensors):
        raise RuntimeError(
            f"Required aspect fp64 is not supported on the device: {properties['name']} has no float64. "
            "Use float32, or compute this on the CPU"
        )
