"""`bind`: a kernel that is looked up once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from xpu_core._activation import active
from xpu_core._devices import stream_getter
from xpu_core._errors import ArgumentError, MissingComponentError

# Written out for each kernel: loops over its arguments would cost more than the launch.
_TEMPLATE = """
def launch(grid, /, *args, stream=None):
    try:
        [{names}] = args
        x, y, z = (grid[0], 1, 1) if len(grid) == 1 else (*grid, 1) if len(grid) == 2 else grid
        fits = {guard}
    except (AttributeError, LookupError, TypeError, ValueError):
        fits = False
    if not fits:
        refuse(grid, args)
    send(x, y, z, current_stream(index) if stream is None else stream, {values})
"""


def bind(kernel: Any, /, *args: Any, **kwargs: Any) -> Callable[..., None]:
    """Compile a `@triton.jit` kernel for arguments like these, and return the cheapest way to launch it.

    Give what `kernel[grid](...)` takes; nothing is launched. The result is `launch(grid, *args, stream=None)`, where
    `args` are those that are not `tl.constexpr`. Triton compiles in what it sees of its arguments (a tensor's dtype, a
    None, a 1, a multiple of 16), so an argument that differs in that raises `ArgumentError`. Launch hooks do not fire.
    """
    runtime = active()
    if runtime is None:
        raise MissingComponentError("bind() needs an active runtime. Call xpu_core.activate() first")
    if not hasattr(kernel, "params"):
        raise ArgumentError(f"bind() takes a plain @triton.jit function, not {type(kernel).__name__}. Try its .fn")
    from xpu_core._triton.conventions import Signature

    compiled = kernel.run(*args, grid=(1,), warmup=True, **kwargs)
    signature, device = Signature(compiled.src), runtime.device
    examples = kernel.signature.bind(*args, **{name: kwargs[name] for name in kernel.arg_names if name in kwargs})
    examples.apply_defaults()
    passed = {param.num: param.name for param in kernel.params if not param.is_constexpr}
    scope: dict[str, Any] = {"current_stream": stream_getter(device), "index": device.index}
    guards = [
        (name, *guard)
        for number, name in passed.items()
        for guard in _guards(f"a{number}", (number,), examples.arguments[name], signature, scope)
    ]

    def refuse(grid: Any, given: Sequence[Any]) -> NoReturn:
        what = f"The bound kernel {compiled.name}"
        if len(given) != len(passed):
            raise ArgumentError(f"{what} takes a grid and {', '.join(passed.values())}, but got {len(given)} arguments")
        values = {f"a{number}": value for number, value in zip(passed, given, strict=True)}
        for name, test, assumption in guards:
            if not _holds(test, scope | values):
                raise ArgumentError(f"{what} was compiled for an argument {name} that {assumption}. Bind it again")
        raise ArgumentError(f"{what} needs a grid of 1 to 3 integers, not {grid!r}")

    # `run` keeps the kernel loaded. One that is still to be measured, or is CUDA's, has no launcher of ours.
    scope |= {"refuse": refuse, "run": compiled.run, "send": getattr(compiled.run, "launcher", None)}
    values = signature.expressions()
    if scope["send"] is None:
        scope["send"] = lambda x, y, z, stream, *all_values: compiled[x, y, z](*all_values, stream=stream)
        scope |= {f"a{number}": value for number, value in enumerate(examples.arguments.values())}
        values = [f"a{param.num}" for param in kernel.params]
    source = _TEMPLATE.format(
        names=", ".join(f"a{number}" for number in passed),
        guard=" and ".join(f"({test})" for _, test, _ in guards) or "True",
        values=", ".join(values),
    )
    exec(compile(source, f"<bound {compiled.name}>", "exec"), scope)
    return scope["launch"]  # type: ignore[no-any-return]


def _guards(
    value: str, path: tuple[int, ...], example: Any, signature: Any, scope: dict[str, Any]
) -> Iterator[tuple[str, str]]:
    """Python expressions that hold for any value that may take the place of `example`, each with its meaning."""

    def constant(item: Any) -> str:
        scope[name := f"c{len(scope)}"] = item
        return name

    if path in signature.constants:
        same = constant(example)
        yield f"type({value}) is type({same}) and {value} == {same}", f"is {example!r}"
    elif isinstance(example, tuple):
        yield f"len({value}) == {len(example)}", f"has {len(example)} items"
        for index, item in enumerate(example):
            yield from _guards(f"{value}[{index}]", (*path, index), item, signature, scope)
    elif hasattr(example, "block_shape"):
        yield f"{value}.base.dtype == {constant(example.base.dtype)}", f"describes {example.base.dtype}"
        yield f"{value}.block_shape == {constant(example.block_shape)}", f"has blocks of {example.block_shape}"
    elif hasattr(example, "data_ptr"):
        yield f"{value}.dtype == {constant(example.dtype)}", f"is a tensor of {example.dtype}"
        if path in signature.aligned:
            yield f"not {value}.data_ptr() & 15", "starts at a multiple of 16 bytes"
    elif path in signature.aligned:
        yield f"not {value} & 15", "is a multiple of 16"


def _holds(test: str, scope: dict[str, Any]) -> bool:
    try:
        return bool(eval(test, scope))
    except (AttributeError, LookupError, TypeError, ValueError):
        return False
