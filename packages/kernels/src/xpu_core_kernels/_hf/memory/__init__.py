"""The memory of a model's activations. Transformers calls each layer through a checkpoint function, which we wrap.

With a budget, the wrapper decides what is computed again. Without one the user's function does, and the wrapper only
moves the layer's input to the host.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint

from xpu_core_kernels._hf.memory.budget import Budget, Limit, head, parse_limit
from xpu_core_kernels._hf.memory.offload import Held, Parked, is_worth_parking
from xpu_core_kernels._hf.walk import modules_in
from xpu_core_kernels._lib.errors import UnsupportedError
from xpu_core_kernels._lib.operator import saved_tensor_hooks

__all__ = [
    "SETTER",
    "Limit",
    "checked_limit",
    "follow_setter",
    "fusing_head",
    "make_room_for_logits",
    "manage",
    "restore",
]

SETTER = "_set_gradient_checkpointing"
"""The method by which a model of Transformers gives its layers a new checkpoint function."""
_FUNCTION = "_gradient_checkpointing_func"


class _Offloader:
    """Runs the user's checkpoint function, with the layer's input parked on the host."""

    def __init__(self) -> None:
        self._last_parked: weakref.ref[Parked] | None = None

    def run(self, call: Callable[[], Any], x: Tensor) -> Any:
        # The graph holds the hooks, so they must not hold x.
        parked, place = Parked(x, self._last_parked), _place(x)
        self._last_parked = weakref.ref(parked)

        def pack(tensor: Tensor) -> Held | Parked:
            return parked if type(tensor) is Tensor and _place(tensor) == place else Held(tensor)

        with saved_tensors_hooks(pack, lambda saved: saved.get()):
            output = call()
        parked.release()
        return output


def _place(x: Tensor) -> tuple[object, ...]:
    return x.data_ptr(), x.shape, x.stride(), x.dtype


class _Management(NamedTuple):
    policy: Budget | _Offloader
    enabled: weakref.WeakSet[nn.Module]
    """The modules whose checkpointing `patch` has switched on, and the program has not set since."""


_managed: weakref.WeakKeyDictionary[nn.Module, _Management] = weakref.WeakKeyDictionary()


class _Checkpoint:
    def __init__(self, users: Callable[..., Any], policy: Budget | _Offloader) -> None:
        self.users, self._policy = users, policy

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (is_compiling() or kwargs) and args and _may_manage(args[0]):
            if isinstance(self._policy, Budget):
                return self._policy.run(function, args)
            if getattr(self.users, "func", self.users) is checkpoint and is_worth_parking(args[0]):
                return self._policy.run(lambda: self.users(function, *args), args[0])
        return self.users(function, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy of the model, or a saved one, gets the user's function."""
        return functools.partial(self.users).__reduce_ex__(protocol)


def _may_manage(x: object) -> bool:
    """Hooks for saved tensors do not nest, so a program that has its own keeps them."""
    is_possible = torch.is_grad_enabled() and torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    return is_possible and not saved_tensor_hooks() and isinstance(x, Tensor) and not (x.is_meta or x.is_nested)


def _checkpointing_models(module: nn.Module) -> Iterator[Any]:
    """The outermost models in `module` that can checkpoint their layers."""
    if hasattr(type(module), SETTER) and module.supports_gradient_checkpointing:
        yield module
    else:
        for child in module.children():
            yield from _checkpointing_models(child)


def checked_limit(module: nn.Module, memory: object) -> Limit | None:
    if memory is None:
        return None
    limit = parse_limit(memory)
    if not any(True for _ in _checkpointing_models(module)):
        raise UnsupportedError(
            "patch: memory= needs a model of Transformers that supports gradient checkpointing; leave it out."
        )
    return limit


def manage(module: nn.Module, limit: Limit | None, has_chunked_head: Callable[[nn.Module], object]) -> list[nn.Module]:
    """Manage the activations of the models in `module`, and return those models."""
    models = list(dict.fromkeys(_checkpointing_models(module)))
    for model in models:
        policy = _Offloader() if limit is None else Budget(model, limit, has_chunked_head)
        management = _managed[model] = _Management(policy, weakref.WeakSet())
        for each in () if limit is None else model.modules():
            if getattr(each, "gradient_checkpointing", None) is False:
                management.enabled.add(each)
                vars(each).setdefault(_FUNCTION, functools.partial(checkpoint, use_reentrant=False))
                vars(each)["gradient_checkpointing"] = True
        _wrap_layers(model, policy)
    return models


def follow_setter(model: nn.Module) -> None:
    """Call this after the model's SETTER."""
    if management := _managed.get(model):
        management.enabled.clear()
        _wrap_layers(model, management.policy)


def _wrap_layers(model: nn.Module, policy: Budget | _Offloader) -> None:
    for attributes in map(vars, modules_in(model)):
        if _FUNCTION in attributes and not isinstance(attributes[_FUNCTION], _Checkpoint):
            attributes[_FUNCTION] = _Checkpoint(attributes[_FUNCTION], policy)


def restore(module: nn.Module) -> None:
    """Undo `manage` for this one module."""
    if isinstance(function := vars(module).get(_FUNCTION), _Checkpoint):
        vars(module)[_FUNCTION] = function.users
    if management := _managed.pop(module, None):
        for each in management.enabled:
            vars(each)["gradient_checkpointing"] = False


def fusing_head() -> contextlib.AbstractContextManager[None]:
    """Inside this, the layers leave room only for a fused head."""
    return contextlib.nullcontext() if is_compiling() else _fusing_head()


@contextlib.contextmanager
def _fusing_head() -> Iterator[None]:
    before, head.is_fused = head.is_fused, True
    try:
        yield
    finally:
        head.is_fused = before


def make_room_for_logits() -> None:
    """Call this before computing logits that were to be deferred."""
    if not is_compiling():
        for policy, _ in list(_managed.values()):
            if isinstance(policy, Budget):
                policy.make_room_for_logits()
