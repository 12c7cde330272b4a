"""A causal mask that is never built.

It reaches each attention layer as Transformers' own would, also when gradient checkpointing runs the layer again. There
it turns the attention into `packed_attention`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from xpu_core_kernels._hf.attention_functions import Trials
from xpu_core_kernels._hf.proof.guards import is_constant
from xpu_core_kernels._hf.wrappers import has_users_hooks, replaces
from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.checks import FLOATS
from xpu_core_kernels._ops.attention.packed import packed_attention
from xpu_core_kernels._ops.attention.packed.visibility import Visibility


class LazyMask(Tensor):
    """A mask of shape (batch, 1, length, length). Any use but attention builds the real one, with `build`."""

    visibility: Visibility
    build: Callable[[], Tensor]
    trials: Trials
    #: The batch and the length, and whether the dtype is bool. Asking a subclass of Tensor itself is slow.
    batch_shape: tuple[int, int]
    is_boolean: bool
    #: How many attention calls it has served, and whether the real mask was needed.
    served = 0
    was_built = False

    @staticmethod
    def __new__(cls: Any, like: Tensor, dtype: torch.dtype, visibility: Visibility, build: Callable[[], Tensor]) -> Any:
        """`like` has the batch's first two dimensions, and its device."""
        batch, length = like.shape[:2]
        with torch._C.DisableTorchFunction():
            mask = Tensor._make_wrapper_subclass(cls, (batch, 1, length, length), dtype=dtype, device=like.device)
        mask.visibility, mask.build = visibility, functools.cache(build)
        mask.trials, mask.batch_shape, mask.is_boolean = Trials(), (batch, length), dtype == torch.bool
        return mask

    def materialize(self) -> Tensor:
        self.was_built = True
        return self.build()

    def serves(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        """Whether these are ordinary tensors of (batch, heads, length, size), with one key for each query."""
        plain = all(
            type(each) is Tensor and each.ndim == 4 and each.shape[::2] == self.batch_shape for each in (q, k, v)
        )
        dtypes = {each.dtype for each in (q, k, v)}
        is_typed = dtypes <= set(FLOATS) and (len(dtypes) == 1 or autocast.is_on(q))
        return plain and is_typed and k.shape[1] == v.shape[1] and not q.shape[1] % k.shape[1]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """The result is (batch, length, heads, size)."""
        self.served += 1
        q, k, v = (each.transpose(1, 2).flatten(0, 1) for each in (q, k, v))
        return packed_attention(q, k, v, self.visibility, **options).unflatten(0, self.batch_shape)  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.scaled_dot_product_attention and (y := _sdpa(*args, **kwargs)) is not None:
            return y
        if function is Tensor.detach or (function is Tensor.__getitem__ and _takes_all(*args)):
            return args[0]
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyMask, LazyMask.materialize, (args, kwargs or {}))
        return operator(*args, **kwargs)


def _takes_all(mask: Any, index: Any) -> bool:
    if not (type(mask) is LazyMask and type(index) is tuple and all(type(part) is slice for part in index)):
        return False
    return all(range(size)[part] == range(size) for part, size in zip(index, mask.shape, strict=False))


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    y = None if dropout_p or is_causal else attend_lazily(query, key, value, attn_mask, scale)
    return None if y is None else y.transpose(1, 2)


def attend_lazily(q: Tensor, k: Tensor, v: Tensor, mask: object, scale: float | None) -> Tensor | None:
    """SDPA's result as (batch, length, heads, size), or None unless `mask` is a lazy one that serves."""
    if type(mask) is LazyMask and mask.is_boolean and mask.serves(q, k, v):
        return mask.attend(q, k, v, scale=scale)
    return None


@functools.cache
def with_lazy_mask(eager: Callable[..., Any]) -> Callable[..., Any]:
    """A model's own attention function, which caps and sinks need. Given a `LazyMask`, it stores no scores."""
    parameters = list(inspect.signature(eager).parameters)

    @replaces(eager)
    def attend(module: Any, *args: Any, **options: Any) -> Any:
        if type(args[3] if len(args) > 3 else options.get("attention_mask")) is not LazyMask:
            return eager(module, *args, **options)
        given = dict(zip(parameters[1:], args, strict=False)) | options
        q, k, v, mask = (given.pop(name, None) for name in parameters[1:5])
        sinks, settings = given.get("s_aux"), {name: given[name] for name in parameters if name in given}
        settings.pop("s_aux", None)
        is_plain = not (settings.get("dropout") or has_users_hooks(module))  # a hook sees the scores
        if is_plain and mask.serves(q, k, v) and all(map(is_constant, settings.values())):
            for cap in mask.trials.soft_caps(eager, q.shape[3], sinks is not None, settings):
                y = mask.attend(q, k, v, scale=settings.get("scaling"), softcap=cap, sinks=sinks)
                return (y if sinks is not None else _with_blind_queries(y, v, mask.visibility)), None
        return eager(module, *args, **options)

    return attend


def _with_blind_queries(y: Tensor, v: Tensor, visibility: Visibility) -> Tensor:
    """Padding on the left sees no key. Transformers' eager attention then weighs all of the row's values alike."""
    if visibility.blind is None:
        return y
    mean = v.mean(2).repeat_interleave(y.shape[2] // v.shape[1], 1)
    return torch.where(visibility.blind.view(*y.shape[:2], 1, 1), mean[:, None].to(y.dtype), y)
