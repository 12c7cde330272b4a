"""Turns a function that launches kernels into a PyTorch operator."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling, is_dynamo_compiling

from xpu_core import active
from xpu_core_kernels._lib.bundles import Field, fields_of, flatten, leaves, tensors_in, unflatten
from xpu_core_kernels._lib.device import activate_for_graph
from xpu_core_kernels._lib.errors import UnsupportedError
from xpu_core_kernels._lib.recording import Node, this_thread

_Inputs = ParamSpec("_Inputs")
_Output = TypeVar("_Output")
_Function = Callable[..., Any]
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors in ordinary eager mode, where nothing needs to see an operator call."""
    if is_compiling():
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in PLAIN_TENSORS or tensor.is_meta or tensor.is_neg()):
            return False
    if (modes := _len_torch_dispatch_stack()) and (runtime := active()):
        # The emulation of a GPU and the `uninit` check have a mode each, and are to see what would run without them.
        modes -= bool(runtime.device.emulates) + ("uninit" in runtime.config.check)
    return not (modes > 0 or _are_functorch_transforms_active() or _is_tracing())


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The hooks that pack and unpack what autograd saves now, such as a checkpoint's. Only the innermost run."""
    find = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # since PyTorch 2.8
    return find and find(True)


def refuse_second_derivative(name: str) -> None:
    """Call this first in a backward pass: it raises if that pass is itself being differentiated."""
    if torch.is_grad_enabled():
        raise UnsupportedError(
            f"{name} has first derivatives only; use its PyTorch formula where you need create_graph=True."
        )


def needs_gradient(*values: object) -> bool:
    """Whether autograd would record an op of these tensors and bundles."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(values))


def refuse_gradients(name: str, *values: object) -> None:
    """Call this in an op that is for inference only, with its tensors and bundles."""
    if needs_gradient(*values):
        raise UnsupportedError(f"{name} has no gradient; call it under torch.no_grad(), or use its PyTorch formula.")


def only_wanted(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """Put None in place of the gradients that autograd did not ask for. An operator returns those as empty tensors."""
    return tuple(each if wanted else None for each, wanted in zip(gradients, ctx.needs_input_grad, strict=False))


@overload
def define(
    name: str, run: Callable[_Inputs, _Output], allocate: _Function, *gradient: _Function, mutates: Sequence[str] = ()
) -> Callable[_Inputs, _Output]: ...
@overload
def define(
    name: str, run: Callable[_Inputs, Any], allocate: _Function, *gradient: _Function, first_only: bool
) -> Callable[_Inputs, Tensor]: ...
def define(
    name: str,
    run: _Function,
    allocate: _Function,
    *gradient: _Function,
    first_only: bool = False,
    mutates: Sequence[str] = (),
) -> _Function:
    """Register `run` as `torch.ops.xpu_core_kernels.<name>`, and return a function that calls it at the least cost.

    The dispatcher costs several times a small kernel's launch, so plain eager calls go around it. Both paths share
    `run`, `save` and `backward`.

    Args:
        name: The operator's name.
        run: Computes the outputs. Its annotations give the schema. Its first parameters are tensors, and only those
            can have gradients. Later ones may be bundles, whose members the schema lists one by one.
        allocate: Takes the same arguments and returns the outputs uninitialised.
        gradient: Nothing, or `save(ctx, output, *inputs)` and `backward(ctx, *grads)`, which returns the gradients of
            the first arguments.
        first_only: The outputs after the first are only for `save`: the caller gets none, and they have no gradients.
        mutates: The parameters that `run` writes to.
    """
    fields = fields_of(run)
    definition = torch.library.custom_op(
        f"xpu_core_kernels::{name}", _with_flat_schema(run, fields), mutates_args=mutates
    )
    definition.register_fake(lambda *flat: allocate(*unflatten(fields, iter(flat))))
    registered = getattr(torch.ops.xpu_core_kernels, name).default
    recorded = _add_gradient(definition, name, run, fields, first_only, *gradient) if gradient else None
    is_tensor = [leaf.annotation in (Tensor, Tensor | None) for leaf in leaves(fields)]
    count = sum(is_tensor)
    tensors_come_first = all(is_tensor[:count]) and not any(field.members for field in fields[:count])

    def call(*inputs: Any) -> Any:
        tensors = inputs[:count] if tensors_come_first else tensors_in(inputs)
        if not is_plain(*tensors):
            if is_dynamo_compiling():
                activate_for_graph(next(tensor for tensor in tensors if tensor is not None).device)
            output = registered(*flatten(fields, inputs))
            return output[0] if first_only else output
        if recorded is not None:
            if torch.is_grad_enabled():
                for tensor in tensors:
                    if tensor is not None and tensor.requires_grad:
                        return recorded(*inputs)
            # `run` would drop forward-mode tangents silently; autograd refuses them aloud.
            if forward_ad._current_level >= 0:
                return recorded(*inputs)
        if profiler._is_profiler_enabled:  # it attributes a kernel's time to the enclosing record
            with profiler.record_function(f"xpu_core_kernels::{name}"):
                output = run(*inputs)
        else:
            output = run(*inputs)
        return output[0] if first_only else output

    return call


def _with_flat_schema(run: _Function, fields: Sequence[Field]) -> _Function:
    """`run` as a function of its bundles' members, with the signature from which PyTorch infers a schema."""

    def flat_run(*flat: Any) -> Any:
        return run(*unflatten(fields, iter(flat)))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(leaf.name, kind, annotation=leaf.annotation) for leaf in leaves(fields)]
    vars(flat_run)["__signature__"] = inspect.signature(run).replace(parameters=parameters)
    return flat_run


def _add_gradient(
    definition: Any,
    name: str,
    run: _Function,
    fields: Sequence[Field],
    first_only: bool,
    save: _Function,
    backward: _Function,
) -> Any:
    """Give the registered operator its gradient, and return `run` as an autograd function with the same one."""

    def differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative(name)
        grads = grads[:1] if first_only else grads
        firsts = backward(ctx, *grads) if any(grad is not None for grad in grads) else ()
        return (*firsts, *[None] * (len(ctx.needs_input_grad) - len(firsts)))

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        save(ctx, output, *unflatten(fields, iter(inputs)))
        if first_only:
            ctx.mark_non_differentiable(*output[1:])
            ctx.set_materialize_grads(False)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = run(*inputs)
        save(ctx, output, *inputs)
        result = output[0] if first_only else output
        if recording := this_thread.recording:
            # The recording ends here, before hooks for saved tensors run code of their own.
            recording.node, this_thread.recording = Node(attach, inputs, output, result), None
        return result

    def forward_if_computed(ctx: Any, *inputs: Any) -> Any:
        (output,) = inputs[-1]  # in a list, or autograd would take it for an input
        save(ctx, output, *inputs[:-1])
        return output[0] if first_only else output

    def applier(forward: _Function) -> Any:
        methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
        return direct_apply(type(name.title().replace("_", ""), (torch.autograd.Function,), methods))

    definition.register_autograd(differentiate, setup_context=setup_context)
    attach = applier(forward_if_computed)
    return applier(forward)


def direct_apply(function: Any) -> Any:
    """`apply` for calls that are `is_plain`. `Function.apply` only adds Python for functorch."""
    return super(torch.autograd.Function, function).apply
