"""Recognises a head that tensor parallelism has sharded along the vocabulary, and that gathers its logits."""

import inspect
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from xpu_core_kernels._lib.modules import has_global_hooks, has_hooks, has_linear_forward
from xpu_core_kernels._lib.sharding import has_dtensor


def input_layout(head: Any) -> Any:
    """The DTensor placement of the input that such a head expects, or None for any other head."""
    if is_compiling() or not has_dtensor(head._parameters.get("weight")) or not has_linear_forward(head):
        return None
    if (style := _of_transformers(head) or _of_pytorch(head)) is None:
        return None
    layout, output_layout, gives_plain = style
    return layout if gives_plain and output_layout.is_replicate() and head.weight.device_mesh.ndim == 1 else None


def whole_input(head: Any, x: Any, layout: Any) -> Tensor:
    from torch.distributed.tensor import DTensor

    x = x if has_dtensor(x) else DTensor.from_local(x, head.weight.device_mesh, [layout], run_check=False)
    whole: Tensor = x.full_tensor()
    return whole


def _closure(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def _of_transformers(head: Any) -> tuple[Any, Any, bool] | None:
    held = _closure(vars(head).get("forward"))
    style, is_direct = held.get("self"), getattr(held.get("original_forward"), "__func__", None) is nn.Linear.forward
    is_colwise = type(style).__name__ == "ColwiseParallel" and type(style).__module__.startswith("transformers.")
    if style is None or not (is_colwise and is_direct) or has_hooks(head):
        return None
    return style.input_layouts, style.output_layouts, style.use_local_output


def _of_pytorch(head: Any) -> tuple[Any, Any, bool] | None:
    from torch.distributed.tensor.parallel import ColwiseParallel

    hooks = [*head._forward_pre_hooks.values(), *head._forward_hooks.values()]
    if has_global_hooks():
        return None
    if len(hooks) != 2 or "forward" in vars(head) or head._backward_pre_hooks or head._backward_hooks:
        return None
    before: Any = _closure(hooks[0]).get("input_fn")
    after: Any = _closure(hooks[1]).get("output_fn")
    steps = [getattr(each, "func", None) for each in (before, after)]
    if steps != [ColwiseParallel._prepare_input_fn, ColwiseParallel._prepare_output_fn]:
        return None
    return before.args[0][0], after.args[0][0], after.args[1]
