"""Launch functions that are written out for one kernel: loops over its arguments would cost more than the launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import triton

from xpu_core._model.errors import ArgumentError
from xpu_core._model.locks import ProcessLock
from xpu_core._triton import jit, nvidia
from xpu_core._triton.conventions import Signature

_MISMATCH = (AttributeError, LookupError, TypeError, ValueError)
_FUNCTION = """
def launch(grid, /, *args, stream=None):
    try:
        [{names}] = args
        x, y, z = (grid[0], 1, 1) if len(grid) == 1 else (*grid, 1) if len(grid) == 2 else grid
    except MISMATCH:
        return otherwise(grid, args, stream)
    {first}{cases}
    return otherwise(grid, args, stream)
"""
_CASE = """
    try:
        fits = {guard}
    except MISMATCH:
        fits = False
    if fits:
        return {send}(x, y, z, current_stream(index) if stream is None else stream, {values})"""
_INTEGER_RANGES = {"i32": (-(2**31), 2**31), "i64": (-(2**63), 2**63), "u64": (0, 2**64)}


class _Guard(NamedTuple):
    """Python that holds for any value that may take an example's place, and its meaning."""

    test: str
    assumption: str
    argument: str = ""


class _LaunchFunction:
    """One function with a case for each build of a kernel. Its arguments are those that are not `tl.constexpr`."""

    def __init__(self, kernel: Any, otherwise: Callable[[Any, Sequence[Any], Any], None], first: str = "") -> None:
        driver = triton.runtime.driver.active
        self.passed = {param.num: param.name for param in kernel.params if not param.is_constexpr}
        self.scope: dict[str, Any] = {
            "MISMATCH": _MISMATCH,
            "current_stream": driver.get_current_stream,
            "index": driver.get_current_device(),
            "has_launch_hooks": jit.has_launch_hooks,
            "otherwise": otherwise,
        }
        self._kernel, self._first, self._cases = kernel, first, ""
        self.function = self._compile()

    def add(self, compiled: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, exact: bool) -> list[_Guard]:
        """Serve arguments like these with `compiled`. With `exact`, not those for which Triton has a better build."""
        kernel, signature = self._kernel, Signature(compiled.src)
        bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kernel.arg_names if name in kwargs})
        bound.apply_defaults()
        examples = list(bound.arguments.values())
        guards = [
            guard._replace(argument=name)
            for number, name in self.passed.items()
            for guard in self._guards(f"a{number}", (number,), examples[number], signature, exact)
        ]
        send, values = self._call(compiled, signature, examples, exact)
        self._constant(compiled.run)  # it keeps the kernel loaded
        tests = " and ".join(f"({guard.test})" for guard in guards)
        self._cases += _CASE.format(guard=tests or "True", send=self._constant(send), values=", ".join(values))
        self.function.__code__ = self._compile().__code__
        return guards

    def _compile(self) -> Any:
        names = ", ".join(f"a{number}" for number in self.passed)
        source = _FUNCTION.format(names=names, first=self._first, cases=self._cases)
        exec(compile(source, f"<launch of {self._kernel.__name__}>", "exec"), self.scope)
        return self.scope["launch"]

    def _constant(self, value: Any) -> str:
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def _call(self, compiled: Any, signature: Signature, examples: Sequence[Any], exact: bool) -> tuple[Any, list[str]]:
        """The innermost function that launches the build, and its arguments after the grid and the stream."""
        if launcher := getattr(compiled.run, "launcher", None):
            return launcher, signature.expressions()
        values = [f"a{n}" if n in self.passed else self._constant(example) for n, example in enumerate(examples)]
        is_flat = all(expression[1:].isdecimal() for expression in signature.expressions())
        native = nvidia.native_launch(compiled, len(values)) if is_flat else None
        send, fixed = native or (compiled.run, (compiled.function, compiled.packed_metadata, None, None, None))
        for number in self.passed:
            if exact and getattr(examples[number], "is_cuda", False):  # given a tensor, CUDA would be asked about it
                values[number] = f"p{number} if a{number}.is_cuda else a{number}"
        return send, [*map(self._constant, fixed), *values]

    def _guards(
        self, value: str, path: tuple[int, ...], example: Any, signature: Signature, exact: bool
    ) -> Iterator[_Guard]:
        constant = self._constant
        if example is None:
            yield _Guard(f"{value} is None", "is None")
        elif path in signature.constants:
            same = constant(example)
            yield _Guard(f"type({value}) is type({same}) and {value} == {same}", f"is {example!r}")
        elif isinstance(example, tuple):
            yield _Guard(f"len({value}) == {len(example)}", f"has {len(example)} items")
            for index, item in enumerate(example):
                yield from self._guards(f"{value}[{index}]", (*path, index), item, signature, exact)
        elif hasattr(example, "block_shape"):
            yield _Guard(f"{value}.base.dtype == {constant(example.base.dtype)}", f"describes {example.base.dtype}")
            shape = example.block_shape
            yield _Guard(f"{value}.block_shape == {constant(shape)}", f"has blocks of {shape}")
        elif hasattr(example, "data_ptr"):
            dtype = example.dtype
            yield _Guard(f"{value} is not None and {value}.dtype == {constant(dtype)}", f"is a tensor of {dtype}")
            address = f"(p{path[0]} := {value}.data_ptr())"  # kept for the call
            if path in signature.aligned or (exact and not example.data_ptr() & 15):
                yield _Guard(f"not {address} & 15", "starts at a multiple of 16 bytes")
            elif exact:
                yield _Guard(f"{address} & 15", "is unaligned")
        else:
            if path in signature.aligned:
                yield _Guard(f"not {value} & 15", "is a multiple of 16")
            if exact and not self._kernel.params[path[0]].annotation:  # Triton then takes the type from the value
                yield _Guard(f"type({value}) is {constant(type(example))}", f"is a {type(example).__name__}")
                if type(example) is int:
                    low, high = next(span for span in _INTEGER_RANGES.values() if span[0] <= example < span[1])
                    yield _Guard(f"{low} <= {value} < {high}", "fits its width")


def bind(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., None]:
    compiled = kernel.run(*args, grid=(1,), warmup=True, **kwargs)

    def refuse(grid: Any, given: Sequence[Any], stream: Any) -> NoReturn:
        what, passed = f"The bound kernel {compiled.name}", launch.passed
        if len(given) != len(passed):
            raise ArgumentError(f"{what} takes a grid and {', '.join(passed.values())}, but got {len(given)} arguments")
        scope = launch.scope | {f"a{number}": value for number, value in zip(passed, given, strict=True)}
        for test, assumption, name in guards:
            if not _holds(test, scope):
                raise ArgumentError(f"{what} was compiled for an argument {name} that {assumption}. Bind it again")
        raise ArgumentError(f"{what} needs a grid of 1 to 3 integers, not {grid!r}")

    launch = _LaunchFunction(kernel, refuse)
    guards = launch.add(compiled, args, kwargs, exact=False)
    return launch.function  # type: ignore[no-any-return]


def dispatcher(kernel: Any, constants: Mapping[str, Any]) -> Callable[..., None]:
    if not isinstance(kernel, triton.JITFunction):  # Triton's interpreter, which builds nothing
        names = [name for name in kernel.arg_names if name not in constants]
        return lambda grid, *args: kernel[grid](**dict(zip(names, args, strict=False)), **constants)
    served: list[Any] = []
    lock = ProcessLock()

    def ask_triton(grid: Any, args: Sequence[Any], stream: Any) -> None:
        names = launch.passed.values()
        if len(args) != len(names) or stream is not None:
            raise ArgumentError(f"The dispatcher of {kernel.__name__} takes a grid and {', '.join(names)}, and no more")
        kwargs = dict(zip(names, args, strict=True)) | dict(constants)
        compiled = kernel[grid](**kwargs)
        with lock():
            if compiled is not None and not any(compiled is known for known in served):
                served.append(compiled)
                launch.add(compiled, (), kwargs, exact=True)

    first = "if stream is not None or has_launch_hooks(): return otherwise(grid, args, stream)"
    launch = _LaunchFunction(kernel, ask_triton, first)
    return launch.function  # type: ignore[no-any-return]


def _holds(test: str, scope: dict[str, Any]) -> bool:
    try:
        return bool(eval(test, scope))
    except _MISMATCH:
        return False
