"""Lazy logits for the output of a model whose loss was fused. They are computed if the caller reads them."""

import weakref
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_leaves

from xpu_core_kernels._hf.logits import Deferral, Form, Logits, is_in_autograd_function, materialize, unwrap_logits
from xpu_core_kernels._lib.errors import UnsupportedError
from xpu_core_kernels._lib.operator import refuse_second_derivative
from xpu_core_kernels._lib.origins import at_trace_time, home_of

_METADATA = frozenset(
    """shape size dim ndim numel dtype device layout element_size is_floating_point is_complex is_cpu is_cuda is_xpu
    is_meta is_sparse is_nested requires_grad grad_fn is_leaf output_nr _base __len__""".split()  # noqa: SIM905
)
_HOOKING_EVERY_OUTPUT = ("torch.distributed.", "deepspeed.")
_UNWATCHABLE = (
    "patch: the fused loss never makes its gradient with respect to the logits, which a hook, retain_grad or "
    "torch.autograd.grad asks for; pass skip_logits=False to the model, or use patch(model, fuse_head=False)."
)
_CLASSES = SimpleNamespace()


class _Dropped:
    """A placeholder that reads as None. `ModelOutput` omits a real None, which would shift later positions."""


def finalize_output(output: Any, *, drops_logits: bool, makes_on_access: bool) -> Any:
    """Replace the deferred logits in a `forward`'s result by lazy ones, by real ones, or by None."""
    options = {"drops_logits": drops_logits, "makes_on_access": makes_on_access}
    if isinstance(logits := unwrap_logits(output), Logits):
        if logits.value is not None or not logits.deferral.losses:
            return materialize(logits, "its result")
        if drops_logits:
            return None
        # A graph cannot return a tensor that it has not computed, but Dynamo builds other objects after it has run.
        return Logits(logits.deferral, logits.form, Form.value, ()) if is_compiling() else _LazyLogits.of(logits)
    if type(output) in (tuple, list):
        return type(output)(_tied([finalize_output(each, **options) for each in output]))
    if not isinstance(output, dict):
        return output
    values = _tied([finalize_output(value, **options) for value in output.values()])
    entries = dict(zip(output.keys(), values, strict=True))
    names = tuple([key for key, value in output.items() if isinstance(unwrap_logits(value), Logits)])
    names = tuple([key for key in names if entries[key] is None or type(entries[key]) in (Logits, _LazyLogits)])
    if not (names and hasattr(output, "to_tuple") and (makes_on_access or drops_logits)):
        return type(output)(**entries)
    entries = {key: _Dropped() if drops_logits and key in names else value for key, value in entries.items()}
    return getattr(_CLASSES, _add_reading_class(type(output), names))(entries)


def _tied(values: list[Any]) -> list[Any]:
    """An output's values, with the loss tied to any lazy logits. Transformers puts the loss first."""
    for each in values[1:]:
        if type(each) is _LazyLogits and each.requires_grad and type(values[0]) is Tensor and values[0].requires_grad:
            values[0] = _Tie.apply(values[0], each)  # type: ignore[no-untyped-call]
    return values


def _read(value: Any) -> Any:
    if type(value) is tuple:
        return tuple([_read(each) for each in value])
    if type(value) is _LazyLogits:
        value.materialize()
    return None if type(value) is _Dropped else materialize(value, "its result")


@at_trace_time
def _add_reading_class(base: Any, names: tuple[str, ...]) -> str:
    """Store the output class in `_CLASSES`, and return its name there.

    Dynamo cannot create a class, and can guard on one only if it has looked it up by name.
    """
    name = "_".join([base.__name__, str(id(base)), *names])
    if not hasattr(_CLASSES, name):
        setattr(_CLASSES, name, _reading_class(base, names))
    return name


def _reading_class(base: Any, names: tuple[str, ...]) -> Any:
    """A subclass of a `ModelOutput` that computes the fields `names` when they are accessed.

    Logits that a program has taken out of the output therefore stay valid after the optimizer's step. Wrappers that
    only pass an output on use `items` or `values`, which compute nothing.
    """

    def field(name: str) -> property:
        def store(self: Any, value: Any) -> None:
            self.__dict__[name] = value

        return property(lambda self: _read(self.__dict__.get(name)), store)

    def get_item(self: Any, key: Any) -> Any:
        return _read(base.__getitem__(self, key) if isinstance(key, str) else tuple(self.values())[key])

    def get(self: Any, key: str, default: Any = None) -> Any:
        return _read(base.get(self, key, default))

    def reduce(self: Any) -> Any:
        return base(**{key: self[key] for key in self}).__reduce__()

    methods = {"__getitem__": get_item, "get": get, "__reduce__": reduce, "__module__": __name__}
    return type(base)(base.__name__, (base,), {**methods, **{name: field(name) for name in names}})


class _LazyLogits(Tensor):
    """Lazy logits: a tensor with their shape and autograd node, backed by one element of memory.

    The first operation that needs the values computes them, and turns this object into a plain tensor.
    """

    _deferral: Deferral
    _form: Form

    @staticmethod
    def of(logits: Logits) -> Any:
        form = logits.form
        with torch.set_grad_enabled(logits.deferral.tracks_gradients):
            tensor = _Head.apply(logits.deferral, form[4:], logits.shape, *form[:4])  # type: ignore[no-untyped-call]
        return _LazyLogits._from(tensor, logits.deferral, form)

    @staticmethod
    def _from(tensor: Any, deferral: Deferral, form: Form) -> Any:
        tensor.__class__, tensor._deferral, tensor._form = _LazyLogits, deferral, form
        return tensor

    def materialize(self) -> None:
        deferral, form = self._deferral, self._form
        with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(self.is_inference()), torch.no_grad():
            self.data = deferral.current_value(form).to(self)
        self.__class__ = Tensor  # type: ignore[assignment]
        del self._deferral, self._form
        if self.requires_grad:
            _forbid_gradient_hooks(self, deferral.losses)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_compiling():
            torch._dynamo.graph_break()
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if args and type(self := args[0]) is _LazyLogits:
            with torch._C.DisableTorchFunctionSubclass():
                if name in _METADATA:
                    return function(*args, **kwargs)
                if name == "register_hook" and _is_framework_hook(hook := (*args, *kwargs.values())[1]):
                    return function(self, lambda gradient: gradient if gradient is None else hook(gradient))
                # Stay lazy when Accelerate casts or moves each output, or DDP clones it in an autograd function.
                if name in ("float", "to") or (name == "clone" and is_in_autograd_function()):
                    empty = self.new_empty(0)
                    like = function(empty, *args[1:], **kwargs)
                    if like is empty:
                        return self
                    if like.dtype in (self.dtype, torch.float32):
                        moved = _Moved.apply(self, like)  # type: ignore[no-untyped-call]
                        return _LazyLogits._from(moved, self._deferral, self._form)
        for each in tree_leaves((args, kwargs)):
            if type(each) is _LazyLogits:
                each.materialize()
        return function(*args, **kwargs)

    __hash__ = object.__hash__


def _is_framework_hook(hook: Any) -> bool:
    """Whether FSDP or DeepSpeed registered this hook. They hook every output, and ignore the gradient."""
    hook = getattr(hook, "func", hook)
    return home_of(getattr(hook, "__func__", hook)).startswith(_HOOKING_EVERY_OUTPUT)


def _forbid_gradient_hooks(logits: Any, losses: list[Tensor]) -> None:
    """Make the backward pass raise if anything observes the gradient of `logits`.

    A fused loss's gradient bypasses the logits, so the observer would silently miss that part.
    """
    went_on: list[bool] = []

    def check_end() -> None:
        """A backward pass that stops at the logits is a `torch.autograd.grad` with respect to them."""
        if not went_on:
            raise UnsupportedError(_UNWATCHABLE)
        went_on.clear()

    logits.grad_fn.register_prehook(lambda gradients: went_on.append(True))
    logits.register_hook(lambda gradient: torch.autograd.Variable._execution_engine.queue_callback(check_end))
    hooks, known, alive = logits._backward_hooks, set(logits._backward_hooks), weakref.ref(logits)

    def check(gradient: Tensor) -> None:
        if getattr(alive(), "retains_grad", False) or not all(
            key in known or _is_framework_hook(hooks[key]) for key in hooks
        ):
            raise UnsupportedError(_UNWATCHABLE)

    logits.grad_fn.refuse_hooks = check
    for loss in losses:
        if loss.requires_grad:
            loss.register_hook(check)


def _placeholder(shape: torch.Size, like: Tensor, dtype: torch.dtype) -> Tensor:
    """A one-element tensor expanded to `shape`. It holds NaN, in case native code reads it directly."""
    return like.new_full((), torch.nan, dtype=dtype).expand(shape).detach()


class _Tie(torch.autograd.Function):
    """A copy of the loss that depends on the lazy logits, as it does in the unpatched model.

    Autograd does not tell which tensors `torch.autograd.grad` asks for, but it holds their gradients to the end. So in
    such a pass the logits get a gradient of zeros from here, and `_Head` watches whether that is held.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor) -> Tensor:
        ctx.logits = logits.shape, logits.dtype, logits.device
        ctx.set_materialize_grads(False)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, dloss: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        (shape, dtype, device), (head, _) = ctx.logits, ctx.next_functions[1]
        if refuse_hooks := getattr(head, "refuse_hooks", None):
            refuse_hooks(dloss)  # now, or they would be called with None
        if dloss is None or torch.autograd._is_checkpoint_valid():  # which holds in a `backward()` without `inputs`
            return dloss, None
        head.watched_pass = torch._C._current_graph_task_id()
        return dloss, torch.zeros((), dtype=dtype, device=device).expand(shape)


def _refuse_if_held(gradient: Tensor) -> None:
    """Raise at the end of this backward pass, if `gradient` is then still alive."""
    weak = torch._C._WeakTensorRef(gradient)  # type: ignore[attr-defined]

    def check() -> None:
        if not weak.expired():
            raise UnsupportedError(_UNWATCHABLE)

    torch.autograd.Variable._execution_engine.queue_callback(check)


class _Head(torch.autograd.Function):
    """The autograd node of lazy logits. It saves no new tensor, and computes the logits in its backward pass."""

    @staticmethod
    def forward(ctx: Any, deferral: Deferral, rest: Any, shape: torch.Size, *tensors: Any) -> Tensor:
        ctx.kept, ctx.watched_pass = (deferral, rest, tensors), None
        ctx.set_materialize_grads(False)
        return _placeholder(shape, tensors[0], rest[0])

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        kept = ctx.kept
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.kept = None  # A loss that outlives its step must not keep the hidden states alive.
        if dy is not None and ctx.watched_pass == torch._C._current_graph_task_id():
            _refuse_if_held(dy)
            dy = dy if any(dy.stride()) else None  # Nothing was added to the zeros of `_Tie`.
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        if kept is None:
            raise UnsupportedError(
                "patch: an earlier backward pass freed the head's inputs; give it retain_graph=True."
            )
        deferral, rest, tensors = kept
        refuse_second_derivative("A fused head")
        wanted = ctx.needs_input_grad[3:]
        leaves = [each.detach().requires_grad_() if want else each for each, want in zip(tensors, wanted, strict=True)]
        with torch.enable_grad():
            logits = deferral.current_value(Form(*leaves, *rest))
        grads = iter(torch.autograd.grad(logits, [each for each, want in zip(leaves, wanted, strict=True) if want], dy))
        return None, None, None, *(next(grads) if want else None for want in wanted)


class _Moved(torch.autograd.Function):
    """`logits.to(like)`, with a placeholder for the result."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, like: Tensor) -> Tensor:
        ctx.source = logits.device, logits.dtype
        ctx.set_materialize_grads(False)
        return _placeholder(logits.shape, like, like.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, None]:
        return None if dy is None else dy.to(*ctx.source), None
