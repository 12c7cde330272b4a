"""Rewrites a function once for each way that it can be called, and picks the right version at each call."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from xpu_core_kernels._hf.proof.bindings import Binding, checker
from xpu_core_kernels._hf.proof.guards import Guard, all_hold
from xpu_core_kernels._hf.proof.purity import UnprovenError, require_pure
from xpu_core_kernels._hf.proof.rewrite import rewrite
from xpu_core_kernels._hf.proof.trace import Tracer, is_inlined
from xpu_core_kernels._hf.warn import warn_of_exchange, warn_of_float64, warn_once
from xpu_core_kernels._hf.wrappers import replaces

_MOST_OPTIONAL = 3


class _Program(NamedTuple):
    absent: tuple[bool, ...]
    """Which arguments are None."""
    guards: tuple[Guard, ...]
    run: Callable[..., Any] | None


class Proof(NamedTuple):
    function: Callable[..., Any]
    """Takes the original's place."""
    ops: tuple[str, ...]


_outcomes: dict[object, list[tuple[Callable[[], bool], tuple[Guard, ...], Proof | str]]] = {}


def prove(function: Callable[..., Any], module: nn.Module | None, ops: frozenset[str]) -> Proof:
    """Rewrite `function`, a method of `module` or else a plain function. Modules that are alike share one proof."""
    require_pure(function, [])
    children = () if module is None else tuple(is_inlined(child) for child in module.children())
    known = _outcomes.setdefault((function, children, ops), [])
    outcome = next((outcome for are_bound, guards, outcome in known if are_bound() and all_hold(guards, module)), None)
    if outcome is None:
        guards: list[Guard] = []
        bindings: list[Binding] = []
        try:
            outcome = _prove(function, module, ops, guards, bindings)
        except UnprovenError as error:
            outcome = str(error)
        known.append((checker(bindings), tuple(guards), outcome))
    if isinstance(outcome, str):
        raise UnprovenError(outcome)
    return outcome


def _prove(
    function: Callable[..., Any],
    module: nn.Module | None,
    ops: frozenset[str],
    read: list[Guard],
    bindings: list[Binding],
) -> Proof:
    """Trace for each combination of None arguments, and for each mode and dtype that the code branches on."""
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())[module is not None :]
    parameters = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
    choices = [(False, True) if each.default is None else (False,) for each in parameters]
    if any(each.kind is not each.POSITIONAL_OR_KEYWORD for each in parameters):
        raise UnprovenError("it takes a varying number of arguments")
    if choices.count((False, True)) > _MOST_OPTIONAL:
        raise UnprovenError("it has many optional arguments")
    programs, used, reasons = [], dict[str, None](), []
    for absent in itertools.product(*choices):
        asked: set[str] = set()
        for training, dtype in itertools.product((True, False), (torch.float32, torch.bfloat16, torch.float16)):
            if not (training or "training" in asked) or not (dtype is torch.float32 or "dtype" in asked):
                continue
            tracer, run = Tracer(training, dtype), None
            try:
                given = {each.name: not is_absent for each, is_absent in zip(parameters, absent, strict=True)}
                run, called = rewrite(tracer.run(function, module, given), ops)
                used |= dict.fromkeys(called)
            except UnprovenError as error:
                reasons.append(error)
            read += [guard for guard in tracer.guards.values() if guard.path[-1] not in ("training", "dtype")]
            bindings += tracer.bindings
            programs.append(_Program(absent, tuple(tracer.guards.values()), run))
            asked |= {path[-1] for path in tracer.guards}
    if not used:
        raise reasons[0]
    return Proof(_dispatcher(function, parameters, programs, checker(bindings), module is not None), tuple(used))


def _dispatcher(
    original: Callable[..., Any],
    parameters: list[inspect.Parameter],
    programs: list[_Program],
    are_bound: Callable[[], bool],
    is_method: bool,
) -> Callable[..., Any]:
    names = [each.name for each in parameters]
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    first, label = int(is_method), original.__qualname__

    @replaces(original)
    def choose(*args: Any, **kwargs: Any) -> Any:
        if not are_bound():
            warn_of_exchange(original, label)
            return original(*args, **kwargs)
        values = args[first:]
        if kwargs or len(values) != len(names):
            rest, known = names[len(values) :], {**defaults, **kwargs}
            if len(values) > len(names) or not all(n in rest for n in kwargs) or not all(n in known for n in rest):
                return original(*args, **kwargs)
            values = (*values, *[known[name] for name in rest])
        if values and getattr(values[0], "dtype", None) is torch.float64:
            warn_of_float64(original, label)
            return original(*args, **kwargs)
        absent, module, is_changed = tuple([value is None for value in values]), args[0] if first else None, False
        for program in programs:
            if program.absent == absent:
                if all_hold(program.guards, module):
                    return original(*args, **kwargs) if program.run is None else program.run(*args[:first], *values)
                is_changed = True
        if is_changed:
            change = f"a {type(module).__name__} has changed since it was patched, so it runs its own code"
            warn_once(original, f"{change}; call patch again.")
        return original(*args, **kwargs)

    def sole_call(module: nn.Module) -> tuple[Callable[..., Any], list[Any]] | None:
        """If the method is now just one op on its input: that op, and its other arguments."""
        for program, call in sole_calls if are_bound() else ():
            if all_hold(program.guards, module):
                return call[0], [
                    getattr(module, str(each.args[1])) if type(each) is fx.Node else each for each in call[1]
                ]
        return None

    sole_calls = [(each, call) for each in programs if is_method and (call := _sole_call(each.run))]
    vars(choose)["sole_call"] = sole_call
    return choose


def _sole_call(run: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """The graph's one call, if that takes the input, and after it only constants and the module's attributes."""
    if run is None or len(nodes := run.__self__.graph.nodes) < 4:
        return None
    module, x, *reads, call, output = nodes
    if output.args != (call,) or call.kwargs or call.args[:1] != (x,) or x in call.args[1:]:
        return None
    if not all(node.target is getattr and node.args[0] is module for node in reads):
        return None
    return inspect.unwrap(call.target), call.args[1:]
