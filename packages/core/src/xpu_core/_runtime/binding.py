"""`bind` and `dispatcher`, the public ways to launch a kernel without Triton's look-up on each call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xpu_core._model.errors import ArgumentError, MissingComponentError
from xpu_core._runtime.activation import active


def bind(kernel: Any, /, *args: Any, **kwargs: Any) -> Callable[..., None]:
    """Compile a `@triton.jit` kernel for arguments like these, and return the cheapest function that launches it.

    Give what `kernel[grid](...)` takes; nothing is launched. The result is `launch(grid, *args, stream=None)`, where
    `args` are those that are not `tl.constexpr`. Triton compiles in what it sees of its arguments (a tensor's dtype, a
    None, a 1, a multiple of 16), so an argument that differs in that raises `ArgumentError`. Launch hooks do not fire.
    """
    if active() is None:
        raise MissingComponentError("bind() needs an active runtime. Call xpu_core.activate() first")
    if not hasattr(kernel, "params"):
        raise ArgumentError(f"bind() takes a plain @triton.jit function, not {type(kernel).__name__}. Try its .fn")
    from xpu_core._triton import binding

    return binding.bind(kernel, args, kwargs)


def dispatcher(kernel: Any, /, **constants: Any) -> Callable[..., None]:
    """`launch(grid, *args)`, which binds a `@triton.jit` kernel by itself, once for each kind of arguments.

    `constants` are the `tl.constexpr` arguments and options such as `num_warps`, and `args` are all the others. Launch
    hooks fire. It belongs to the runtime and the device that are current, and on CUDA it needs no runtime.
    """
    if not hasattr(kernel, "arg_names") or hasattr(getattr(kernel, "fn", None), "arg_names"):
        raise ArgumentError(f"dispatcher() takes a plain @triton.jit function, not {type(kernel).__name__}")
    from xpu_core._triton import binding

    return binding.dispatcher(kernel, constants)
