"""What a layer saves for the backward pass, held so that it can be dropped at any time and computed again.

PyTorch's checkpoint has to be chosen before the layer runs. Here the choice can wait until memory is really short.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError

from xpu_core_kernels._hf.memory.offload import Held, Parked
from xpu_core_kernels._ops.linears.spares import Cost, cost_of

_DIFFERS = "A layer saved other tensors when it was computed again; do not change it between its two passes."


class _Saved:
    """What autograd holds in place of one tensor."""

    __slots__ = ("__weakref__", "cost", "form", "held", "is_recomputed")

    def __init__(self, tensor: Tensor) -> None:
        self.held: Held | None = Held(tensor)
        self.form, self.cost, self.is_recomputed = _form(tensor), cost_of(tensor), False


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, None if tensor.is_nested else tensor.shape


class _AllRecomputedError(Exception):
    """Ends a layer's second run, once it has saved its last tensor."""


class Activations:
    """Those of one call of a layer. Only the call's autograd graph keeps this alive."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], parked: Parked | None) -> None:
        #: The memory of what is kept, without the parameters.
        self.nbytes = 0
        self.is_dropped = False
        self._function, self._environment = function, _Environment(args[0].device)
        self._args: list[Any] = [Held(each) if isinstance(each, Tensor) else each for each in args]
        self._args[0] = parked or self._args[0]
        self._need_gradients = [isinstance(each, Tensor) and each.requires_grad for each in args]
        self._saved: list[weakref.ref[_Saved]] = []
        self._storages: dict[int, int] = {}
        self._costs: set[Cost | None] = {None}

    def run(self, args: Sequence[Any]) -> Any:
        with saved_tensors_hooks(self._pack, self._unpack):
            output = self._function(*args)
        self.nbytes = sum(self._storages.values())
        return output

    def drop(self, cost: Cost | None) -> bool:
        """Drop the spare tensors of that cost, or with None all tensors. Says whether there were any."""
        if self.is_dropped or cost not in self._costs:
            return False
        self._costs.remove(cost)
        for reference in self._saved:
            if (saved := reference()) is not None and saved.held is not None and cost in (None, saved.cost):
                self.nbytes -= 0 if cost is None else saved.held.tensor.nbytes
                saved.held = None
        if cost is None:
            self.is_dropped, self.nbytes = True, 0
        return True

    def _pack(self, tensor: Tensor) -> _Saved:
        self._saved.append(weakref.ref(saved := _Saved(tensor)))
        base = tensor._base
        self._costs.add(saved.cost)
        if tensor.layout is torch.strided and not issubclass(type(tensor if base is None else base), nn.Parameter):
            storage = tensor.untyped_storage()
            self._storages[storage._cdata] = storage.nbytes()
        return saved

    def _unpack(self, saved: _Saved) -> Tensor:
        if saved.held is None:
            if not self.is_dropped:  # It is a spare one, which its op computes again.
                return torch.empty(0, device=self._environment.device)
            self._recompute()
        if (held := saved.held) is None:
            raise CheckpointError(_DIFFERS)
        if saved.is_recomputed:  # A retained graph must not keep what did not fit.
            saved.held = None
        return held.get()

    def _recompute(self) -> None:
        pending = self._saved[::-1]

        def refill(tensor: Tensor) -> Tensor:
            if pending and (saved := pending.pop()()) is not None:
                if saved.form != _form(tensor):
                    raise CheckpointError(_DIFFERS)
                saved.held, saved.is_recomputed = Held(tensor), True
            if not pending:
                raise _AllRecomputedError
            return tensor.detach()

        args = [
            each.get().detach().requires_grad_(needs_gradient) if isinstance(each, Held | Parked) else each
            for each, needs_gradient in zip(self._args, self._need_gradients, strict=True)
        ]
        with (
            contextlib.suppress(_AllRecomputedError),
            self._environment.restored(),
            saved_tensors_hooks(refill, lambda tensor: tensor),
        ):
            self._function(*args)


class _Environment:
    """The random generators and autocast, as a layer found them."""

    def __init__(self, device: torch.device) -> None:
        self.device, kind = device, device.type
        self._gpu: Any = None if kind == "cpu" else torch.get_device_module(kind)
        self._random = torch.get_rng_state(), self._gpu and self._gpu.get_rng_state(device)
        self._autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        kind, (on_host, on_gpu) = self.device.type, self._random
        forked = torch.random.fork_rng([self.device], device_type=kind) if self._gpu else torch.random.fork_rng([])
        with forked, torch.enable_grad(), torch.autocast(kind, *self._autocast):
            torch.set_rng_state(on_host)
            if self._gpu:
                self._gpu.set_rng_state(on_gpu, self.device)
            yield
