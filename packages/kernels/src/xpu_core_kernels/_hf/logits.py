"""Deferred logits, which are not computed until something needs their values.

A model's own `forward` gets a `Logits` object from its head. The object records scaling, soft-capping, reshaping and
slicing. If it then reaches a cross entropy, the fused op computes the loss. Any other use materializes the real tensor,
by running the recorded steps.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from xpu_core_kernels._hf.labels import checked_labels
from xpu_core_kernels._hf.memory import make_room_for_logits
from xpu_core_kernels._hf.staleness import Snapshot
from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.capture import is_capturing
from xpu_core_kernels._lib.checks import FLOATS
from xpu_core_kernels._lib.errors import UnsupportedError
from xpu_core_kernels._lib.origins import is_pytorchs
from xpu_core_kernels._lib.sharding import has_dtensor, replicated
from xpu_core_kernels._ops.losses.linear_cross_entropy import linear_cross_entropy_with
from xpu_core_kernels._ops.losses.options import LossOptions

#: Gathering the tokens that count copies them, which pays only if it drops more than a few.
_MOST_COUNTED = 0.95


class Form(NamedTuple):
    """The formula of some logits: `scale * linear(x, weight, bias)`, or `cap * tanh` of that."""

    x: Tensor
    weight: Tensor
    """The head's parameter itself. A cast or extended copy here would live as long as the model's output."""
    bias: Tensor | None
    ups: Tensor | None
    """More columns of the weight, for the low-rank products that adapters have added to `x`."""
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None

    def changed(self, **fields: Any) -> "Form":
        """As `_replace`, whose result PyTorch 2.11's Dynamo cannot return from a graph."""
        return Form(**{**self._asdict(), **fields})

    def _matrix(self) -> Tensor:
        weight = self.weight.to(self.x.dtype)
        return weight if self.ups is None else torch.cat([weight, self.ups], 1)

    def linear(self) -> tuple[Tensor, Tensor, Tensor | None, float | None]:
        """The `x`, `weight`, `bias` and `softcap` that give these logits."""
        x, bias, scale = self.x, self.bias, self.scale * (self.cap or 1.0)
        if not math.isclose(scale, 1.0):
            x, bias = x * scale, None if bias is None else bias * scale
        return x, self._matrix(), bias, self.cap

    def value(self) -> Tensor:
        with torch.autocast(self.x.device.type, enabled=False):
            logits = _plain(functional.linear(*_as_dtensors(self.x, self._matrix(), self.bias))).to(self.dtype)
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else logits.tanh() * self.cap


class Deferral:
    """The deferred logits of one forward pass."""

    def __init__(self, low_memory: bool) -> None:
        self.low_memory = low_memory
        self.pending: list[Logits] = []
        self.is_open = True
        self.losses: list[Tensor] = []
        """The losses that the fused op computed."""
        self.obstacle: str | None = None
        """Why the logits had to be materialized, if they were."""
        self.drops_ignored = False
        """Whether to leave ignored tokens out of the head, at the price of a wait for the device."""
        self.snapshot = Snapshot()
        self.tracks_gradients = torch.is_grad_enabled()

    def close(self, *, may_be_read: bool) -> None:
        """End the forward pass. This also breaks a reference cycle that would keep the hidden states alive."""
        if may_be_read and self.pending:
            self.snapshot.take()
        self.is_open, self.pending = False, []

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, ups: Tensor | None = None) -> Any:
        self.snapshot.add(weight, bias, ups)
        self.snapshot.add_input(x)
        x, bias = autocast.operand(x), None if bias is None else autocast.operand(bias)
        form = Form(x, weight, bias, ups, x.dtype)
        return _as_tensor(Logits(self, form, Form.value, (form,)))

    def current_value(self, form: Form) -> Tensor:
        """The logits of a forward pass that has ended, if its weights are still the same."""
        return form.changed(x=self.snapshot.checked(form.x)).value()

    def materialize(self, wanted: "Logits", obstacle: str) -> None:
        """Materialize `wanted`, and all other pending logits in order, since one may then be changed in place."""
        self.obstacle = self.obstacle or obstacle
        pending, self.pending = self.pending, []
        make_room_for_logits()
        with torch.set_grad_enabled(self.tracks_gradients):
            if not self.is_open:
                wanted.value = self.current_value(wanted.form)
            for logits in (*pending, wanted):
                _value(logits)


def is_in_autograd_function() -> bool:
    """Whether we are in a `torch.autograd.Function.forward`, which turns forward-mode gradients off."""
    return not (is_compiling() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _value(logits: Any) -> Any:
    if not isinstance(logits, Logits):
        return logits
    if logits.value is None:
        logits.value = logits.step(*[_value(each) for each in logits.inputs])
    return logits.value


def _as_dtensors(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Make all three DTensors if the weight is one, as it is in a head that is sharded along the vocabulary."""
    return (replicated(x, weight), weight, replicated(bias, weight)) if has_dtensor(weight) else (x, weight, bias)


def _plain(result: Any) -> Tensor:
    plain: Tensor = result.full_tensor() if has_dtensor(result) else result
    return plain


def unwrap_logits(value: Any) -> Any:
    """Unwrap the `Logits` from the tensor subclass that model code gets. Other values pass through."""
    return value.logits if type(value) is _AsTensor else value


def _as_tensor(value: Any) -> Any:
    """Wrap `Logits` in a tensor subclass for eager code, which may check `isinstance(logits, Tensor)`."""
    if not isinstance(value, Logits) or is_compiling():
        return value
    tensor = Tensor._make_subclass(_AsTensor, value.form.x.new_empty(0))
    vars(tensor)["logits"] = value
    return tensor


def materialize(value: Any, use: str) -> Any:
    """Replace deferred logits in `value` by real tensors. `use` names what needs them, for the warning."""
    if type(value) in (tuple, list):
        return type(value)([materialize(each, use) for each in value])
    value = unwrap_logits(value)
    if not isinstance(value, Logits):
        return value
    if value.deferral.tracks_gradients and is_in_autograd_function():
        raise UnsupportedError(
            "patch: deferred logits were given to an autograd function, which would lose their gradient; "
            "use patch(model, fuse_head=False)."
        )
    if value.value is None:
        value.deferral.materialize(value, f"the model needs its logits for {use}")
    return value.value


def _method(name: str) -> Callable[..., Any]:
    def call(self: "Logits", *args: Any, **kwargs: Any) -> Any:
        tensor = materialize(self, name.strip("_"))
        return getattr(tensor, name)(
            *materialize(args, name), **{key: materialize(each, name) for key, each in kwargs.items()}
        )

    return call


class Logits:
    """Deferred logits. `step(*inputs)` computes them as the model would, and `form` is the equivalent formula."""

    def __init__(self, deferral: Deferral, form: Form, step: Callable[..., Tensor], inputs: tuple[Any, ...]) -> None:
        self.deferral, self.form, self.step, self.inputs = deferral, form, step, inputs
        self.value: Tensor | None = None
        if deferral.is_open:
            deferral.pending.append(self)

    def _then(self, form: Form | None, step: Callable[..., Tensor], *args: Any) -> Any:
        """Record one more step. If `form` is None, the step has no formula and the logits are materialized."""
        deferral = self.deferral
        is_noted = deferral.is_open or step is Tensor.to  # Accelerate casts every output to float32 afterwards.
        if not (form and is_noted) or self.value is not None or torch.is_grad_enabled() != deferral.tracks_gradients:
            return step(*materialize((self, *args), step.__name__))
        return Logits(deferral, form, step, (self, *args))

    def loss(self, target: Tensor, options: LossOptions) -> Tensor | None:
        """The fused cross entropy of these logits, or None if it cannot be fused."""
        if self.value is not None or not self.deferral.is_open or self.form.x.dtype not in FLOATS:
            return None
        (x, weight, bias, cap), dtype = self.form.linear(), self.dtype
        options = options._replace(softcap=cap, float32=options.float32 or dtype == torch.float32 or autocast.is_on(x))
        target, nan_if_bad = checked_labels(target, len(weight), options.ignore_index)
        if self.deferral.drops_ignored and options.reduction != "none" and not is_capturing(x):
            counted = (target != options.ignore_index).nonzero()[:, 0]
            if 0 < len(counted) < _MOST_COUNTED * len(target):
                x, target = x.flatten(0, -2).index_select(0, counted), target[counted]
        with torch.autocast(x.device.type, enabled=False):
            loss = _plain(
                linear_cross_entropy_with(*_as_dtensors(x, weight, bias), target, options, self.deferral.low_memory)
            )
        self.deferral.losses.append(loss)
        return loss + nan_if_bad.to(loss.dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        is_loss = function is functional.cross_entropy and is_pytorchs(function)
        if is_loss and (loss := _cross_entropy(*args, **kwargs)) is not None:
            return loss
        use = function.__name__
        return function(*materialize(args, use), **{key: materialize(each, use) for key, each in kwargs.items()})

    @property
    def shape(self) -> torch.Size:
        return self.form.x.shape[:-1] + self.form.weight.shape[:1] if self.value is None else self.value.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.form.dtype

    @property
    def device(self) -> torch.device:
        return self.form.x.device

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def _scaled(self, factor: Any) -> Form | None:
        form = self.form
        if not isinstance(factor, (int, float)) or not 0 < factor < math.inf:
            return None
        return form.changed(scale=form.scale * factor) if form.cap is None else form.changed(cap=form.cap * factor)

    def __mul__(self, other: Any) -> Any:
        return self._then(self._scaled(other), operator.mul, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        form = self._scaled(1 / other) if isinstance(other, (int, float)) and other else None
        return self._then(form, operator.truediv, other)

    def __add__(self, other: Any) -> Any:
        x, weight, bias, ups, dtype, scale, cap = self.form
        form = None
        is_bias = isinstance(other, Tensor) and other.shape in ((len(weight),), (1, len(weight))) and x.ndim > 1
        if is_bias and scale == 1 and cap is None:
            self.deferral.snapshot.add(other)
            total = other.flatten() if bias is None else other.flatten() + bias
            form = Form(x, weight, total.to(x.dtype), ups, torch.promote_types(dtype, other.dtype))
        return self._then(form, operator.add, other)

    def tanh(self) -> Any:
        return self._then(self.form.changed(cap=1.0) if self.form.cap is None else None, torch.tanh)

    def contiguous(self) -> Any:
        return self._then(self.form, Tensor.contiguous)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        target, *others = (*args, *kwargs.values(), None)
        if len(others) != 1 or target not in (torch.float32, self.dtype, self.device):
            return _method("to")(self, *args, **kwargs)
        form = self.form.changed(dtype=target) if isinstance(target, torch.dtype) else self.form
        return self._then(form, Tensor.to, target)

    def reshape(self, *sizes: Any) -> Any:
        x, weight = self.form[:2]
        sizes = tuple(sizes[0]) if isinstance(sizes[0], (tuple, list)) else sizes
        keeps_classes = len(sizes) > 1 and sizes[-1] == len(weight)
        form = self.form.changed(x=x.reshape(*sizes[:-1], x.shape[-1])) if keeps_classes else None
        return self._then(form, Tensor.reshape, sizes) if form else _method("reshape")(self, sizes)

    def view(self, *sizes: Any) -> Any:
        return _method("view")(self, *sizes) if isinstance(sizes[0], torch.dtype) else self.reshape(*sizes)

    def __getitem__(self, index: Any) -> Any:
        x, weight, bias, ups = self.form[:4]
        parts, form = index if isinstance(index, tuple) else (index,), None
        spans = sum(_dimensions_of(part) for part in parts)
        is_open = any(part is Ellipsis for part in parts)
        if isinstance(parts[-1], slice) and (is_open or spans == x.ndim):
            classes, rows = parts[-1], x[(*parts[:-1], slice(None))]
            if classes != slice(None):
                weight, bias = weight[classes], None if bias is None else bias[classes]
                ups = None if ups is None else ups[classes]
            form = self.form.changed(x=rows, weight=weight, bias=bias, ups=ups)
        elif spans < x.ndim and not is_open:
            form = self.form.changed(x=x[index])
        return self._then(form, operator.getitem, index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(materialize(self, name), name)

    def float(self) -> Any:
        return self.to(torch.float32)


_OPERATORS = "radd sub rsub rtruediv pow neg abs matmul iadd isub imul itruediv lt le gt ge eq ne setitem len iter bool"
for _name in _OPERATORS.split():
    setattr(Logits, f"__{_name}__", _method(f"__{_name}__"))


class _AsTensor(Tensor):
    """An empty tensor that forwards every operation to the `Logits` that it holds."""

    logits: Logits

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ == "__get__":
            return getattr(args[0].logits, function.__self__.__name__)
        kwargs = {name: unwrap_logits(each) for name, each in (kwargs or {}).items()}
        return _as_tensor(Logits.__torch_function__(function, types, tuple(map(unwrap_logits, args)), kwargs))

    __hash__ = object.__hash__


def _passed_on(name: str) -> Callable[..., Any]:
    def call(self: _AsTensor, *args: Any, **kwargs: Any) -> Any:
        return _as_tensor(getattr(self.logits, name)(*map(unwrap_logits, args), **kwargs))

    return call


_NOTED = "__mul__ __rmul__ __truediv__ __add__ __getitem__ tanh contiguous to reshape view float dim size"
for _name in _NOTED.split():
    setattr(_AsTensor, _name, _passed_on(_name))


def _dimensions_of(index: Any) -> float:
    """How many dimensions one element of an index consumes, or infinity if we do not support its type."""
    if index is None or index is Ellipsis:
        return 0
    if isinstance(index, Tensor):
        return index.ndim if index.dtype in (torch.bool, torch.uint8) else 1
    return 1 if isinstance(index, (int, slice)) else math.inf


def _cross_entropy(
    input: Any,
    target: Any,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: Any = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    is_usual = isinstance(input, Logits) and input.ndim == 2 and size_average is None and reduce is None
    if not is_usual or not isinstance(target, Tensor) or target.is_floating_point():
        return None
    return input.loss(target, LossOptions(weight, ignore_index, reduction, label_smoothing))  # type: ignore[no-any-return]
