"""Keeps the layers' activations while they fit in a budget, and drops the cheapest when they do not.

First go the tensors that ops can do without, kind by kind, and then whole layers. Each time the oldest go first: when
they are computed again, all later ones have been freed. What fits follows from this batch's own tensors and the
allocator's count, so nothing is calibrated beforehand.
"""

import re
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal

import pydantic
import torch
from torch import Tensor

from xpu_core_kernels._hf.memory.activations import Activations
from xpu_core_kernels._hf.memory.offload import Parked, can_park
from xpu_core_kernels._hf.walk import modules_in, parameters_of
from xpu_core_kernels._hf.warn import warn_once
from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.errors import InputError, InputTypeError
from xpu_core_kernels._ops.linears.spares import Cost
from xpu_core_kernels._ops.losses.chunks import CHUNK_CLASSES, KEPT_BYTES

Limit = int | Literal["auto"]
_AUTO_SHARE = 0.9
"""Of the memory that the process could have. The rest is for the gaps between the allocator's blocks."""
_LOGIT_BYTES = 18
"""For each logit that is stored: itself, and in float32 a copy, its log-softmax and two gradients."""
_FIRST_LAYER_INPUTS = 16
"""What a layer is taken to save, as a multiple of its input, until one has run."""
_REMEDY = 'pass a size such as "11GiB", a number of bytes, or "auto"'


class _Head(threading.local):
    is_fused = False
    """Whether the running `forward` of a model will defer its logits."""


head = _Head()


def parse_limit(memory: object) -> Limit:
    if isinstance(memory, bool) or not isinstance(memory, int | float | str):
        raise InputTypeError(f"patch: memory is a {type(memory).__name__}; {_REMEDY}.")
    if isinstance(memory, str) and memory.strip().lower() == "auto":
        return "auto"
    try:
        limit = int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(_whole(memory)))
    except (ValueError, OverflowError):
        limit = 0
    if limit < 1:
        raise InputError(f"patch: memory is {memory!r}; {_REMEDY}.")
    return limit


def _whole(memory: float | str) -> int | str:
    """ByteSize ignores what follows a unit, and would read "1,5GiB" as one byte."""
    if not isinstance(memory, str):
        return int(memory)
    return memory if re.fullmatch(r"\s*[\d.]+\s*[a-zA-Z]*\s*", memory) else ""


class Budget:
    def __init__(self, model: Any, limit: Limit, has_chunked_head: Callable[[Any], object]) -> None:
        self._model, self._limit, self._has_chunked_head = weakref.ref(model), limit, has_chunked_head
        self._calls: list[weakref.ref[Activations]] = []
        self._last_output: weakref.ref[Tensor] | None = None
        self._last_parked: weakref.ref[Parked] | None = None
        #: What the latest layer saved, as a multiple of its input.
        self._layer_inputs: float = _FIRST_LAYER_INPUTS
        #: What an earlier step took beyond all that is foreseen here, such as the temporaries of a user's own loss.
        self._unforeseen = 0
        self._known_peak: int | None = None
        self._has_kept = self._has_room = False
        self._layer_bytes: int = 0
        self._largest_layer: int = 0
        self._logits_bytes: int = 0
        self._device: torch.device | None = None

    def run(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Call a layer, whose first argument is the hidden states."""
        x: Tensor = args[0]
        if is_first := x.device != self._device or self._last_output is None or self._last_output() is not x:
            self._begin_pass(x)
        self._layer_bytes = max(self._layer_bytes, int(self._layer_inputs * x.nbytes))
        parked = None
        if (is_first or not self._has_room) and not self._make_room() and can_park(x):
            parked = Parked(x, self._last_parked)
            self._last_parked = weakref.ref(parked)
        activations = Activations(function, args, parked)
        output = activations.run(args)
        if parked:
            parked.release()
        self._calls.append(weakref.ref(activations))
        self._layer_inputs = activations.nbytes / max(x.nbytes, 1)
        self._layer_bytes = self._largest_layer = max(self._largest_layer, activations.nbytes)
        self._has_room = self._make_room()
        self._has_kept = not activations.is_dropped
        y = output[0] if isinstance(output, tuple) and output else output
        self._last_output = weakref.ref(y) if isinstance(y, Tensor) else None
        return output

    def make_room_for_logits(self) -> None:
        """The head was to be fused, but something needs its logits."""
        if any(call() for call in self._calls):
            self._head_bytes = self._logits_bytes
            self._make_room()

    def _begin_pass(self, x: Tensor) -> None:
        model: Any = self._model()
        self._device, self._largest_layer, self._layer_bytes = x.device, 0, 0
        self._gpu: Any = None if x.is_cpu else torch.get_device_module(x.device)
        self._calls = [call for call in self._calls if call()]
        with torch._C.DisableTorchFunctionSubclass():  # It would run Python for each use of a 4-bit weight.
            parameters = parameters_of(modules_in(model))
            self._gradient_bytes = sum(each.nbytes for each in parameters if each.requires_grad and each.grad is None)
            # A byte holds two 4-bit weights, and bitsandbytes may dequantize them to float32.
            self._dequantized_bytes = 8 * max((each.nbytes for each in parameters if _is_packed(each)), default=0)
        self._logits_bytes, fused_bytes = _head_bytes(model, x)
        self._head_bytes = fused_bytes if head.is_fused or self._has_chunked_head(model) else self._logits_bytes
        if self._gpu is None:
            self._bytes = self._limit if self._limit != "auto" else float("inf")
            self._weight_bytes = sum(each.nbytes * (1 if each.grad is None else 2) for each in parameters)
        else:
            self._bytes = self._limit if self._limit != "auto" else self._available()
            self._learn_from_peak()

    def _available(self) -> float:
        free, total = self._gpu.mem_get_info(self._device)
        share = getattr(self._gpu, "get_per_process_memory_fraction", lambda device: 1.0)(self._device)
        return float(_AUTO_SHARE * min(free + self._gpu.memory_reserved(self._device), share * total))

    def _learn_from_peak(self) -> None:
        """The allocator's peak is only read, since the program may be measuring with it too."""
        peak, known = self._allocated("peak"), self._known_peak
        if known is not None and peak > max(known, self._bytes):
            if self._has_kept:
                self._unforeseen += int(peak - self._bytes)
            else:
                warn_once(self, "a step takes more than memory= allows, though every layer is computed again.")
        self._known_peak = peak

    def _allocated(self, which: str) -> int:
        return int(self._gpu.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"][which])

    def _make_room(self) -> bool:
        """Drop activations until the rest of the step fits, and say whether it does.

        The rest is the head, or else a layer's backward pass, which may take as much again as the layer has saved.
        """
        work = max(self._head_bytes, 2 * self._layer_bytes + self._dequantized_bytes)
        room = self._bytes - work - self._gradient_bytes - self._unforeseen
        if self._in_use() <= room:
            return True
        for cost in (*Cost, None):
            for call in self._calls:
                if (activations := call()) and activations.drop(cost) and self._in_use() <= room:
                    return True
        return False

    def _in_use(self) -> int:
        """The CPU has no allocator that counts, so there it is the model and what its layers have saved."""
        if self._gpu is not None:
            return self._allocated("current")
        return int(self._weight_bytes + sum(each.nbytes for call in self._calls if (each := call())))


def _is_packed(parameter: Tensor) -> bool:
    return parameter.dtype is torch.uint8 or hasattr(parameter, "quant_state")


def _head_bytes(model: Any, x: Tensor) -> tuple[int, int]:
    """What the head and the loss take for these hidden states, with stored logits and fused."""
    layer = model.get_output_embeddings()
    weight = getattr(layer, "weight", None)
    if not isinstance(weight, Tensor):
        return 0, 0
    tokens, width, classes = x.shape[:-1].numel(), x.shape[-1], getattr(layer, "out_features", len(weight))
    dtype = torch.get_autocast_dtype(x.device.type) if autocast.is_on(x) else x.dtype
    copies = (weight.dtype != dtype) + weight.requires_grad + hasattr(layer, "base_layer")
    shared = copies * classes * width * dtype.itemsize + 6 * tokens * width * 4  # the last norm, and gradients
    stashed = min(KEPT_BYTES, tokens * classes * dtype.itemsize)
    chunks = 2 * tokens * min(classes, CHUNK_CLASSES) * dtype.itemsize
    return shared + _LOGIT_BYTES * tokens * classes, shared + stashed + chunks
