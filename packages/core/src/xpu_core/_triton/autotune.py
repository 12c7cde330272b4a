"""Our part in `@triton.autotune`: a runtime supplies the timings of a kernel's configs, all at once.

Triton's own `run` still makes the key, prunes, picks the least timing, resets tensors and calls the hooks, and its own
`_bench` makes every timed launch. So a call whose key is known passes through none of this.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.errors import TritonError as TritonError
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources

from xpu_core._build.keys import key_of
from xpu_core._model import activations
from xpu_core._triton.calls import Call, CallReader, plain_function
from xpu_core._triton.conventions import describe_constant
from xpu_core._triton.replacing import replaced
from xpu_core._triton.specialisation import is_descriptor

#: What `do_bench` returns: the median and two quantiles, in milliseconds.
Timing = Any
#: The timings that make Triton choose a config, and pass over one.
CHOSEN, PASSED_OVER = [0.0] * 3, [math.inf] * 3
#: Options of a config that are left out of its description while they have these values.
_USUAL = {"num_ctas": 1, "num_buffers_warp_spec": 0, "num_consumer_groups": 0}
_USUAL |= {"reg_dec_producer": 0, "reg_inc_consumer": 0}

_stock_prune, _stock_bench = Autotuner.prune_configs, Autotuner._bench


class Round:
    """The configs that are left after pruning, and the launch for which one of them is to be chosen."""

    def __init__(self, tuner: Any, configs: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.tuner, self._configs, self._args, self._kwargs = tuner, configs, args, kwargs
        self.values = [_values(config) for config in configs]
        #: Each config as text.
        self.labels = [_label(values) for values in self.values]
        self._function = plain_function(tuner.fn)
        self._reader: CallReader | None = None
        #: Whether `call` can tell what each config would launch.
        self.is_readable = self._function is not None and kwargs.get("grid") is not None
        #: Whether nothing is launched, so that times mean nothing.
        self.is_warmup = bool(kwargs.get("warmup"))

    @functools.cached_property
    def key(self) -> str:
        """What Triton tunes again for, as text: the arguments that `key=` names, and the tensors' dtypes."""
        given = dict(zip(self.tuner.arg_names, self._args, strict=False)) | dict(self._kwargs)
        given = {name: given[name] for name in self.tuner.arg_names if name in given}
        named = [f"{name}={_describe(given[name])}" for name in self.tuner.keys if name in given]
        dtypes = [str(value.dtype).removeprefix("torch.") for value in given.values() if hasattr(value, "dtype")]
        return ", ".join([*named, *dtypes])

    @property
    def code(self) -> str:
        """A short hash of the kernel's text and of all its configs. Moving the kernel keeps it."""
        return key_of(self._function.src, sorted(_label(_values(config)) for config in self.tuner.configs))[:16]

    @property
    def timer(self) -> str:
        """The name of the kernel's own `do_bench`, or nothing if it has Triton's."""
        own = self.tuner.do_bench
        name = getattr(own, "__qualname__", type(own).__qualname__)
        return "" if (getattr(own, "__module__", ""), name) == ("triton.testing", "do_bench") else name

    def pre_hook(self, index: int) -> object:
        return self._configs[index].pre_hook

    def call(self, index: int) -> Call:
        """What the config would compile and launch. Raises whatever Triton would for these arguments."""
        self._reader = self._reader or CallReader(self.tuner.fn)
        return self._reader.read(self._args, self._keywords_for(index))

    def time(self, index: int) -> Timing:
        return _stock_bench(self.tuner, *self._args, config=self._configs[index], **self._kwargs)

    def time_for(self, index: int, duration_ms: int) -> Timing:
        """As `time`, which takes 100 ms of samples. Only for a kernel with no `timer` of its own."""
        return self._with_timer(index, functools.partial(self.tuner.do_bench, warmup=duration_ms // 4, rep=duration_ms))

    def run_once(self, index: int) -> Timing:
        """As `time`, with one launch and no clock."""

        def launch_once(launch: Callable[[], None], **options: Any) -> Timing:
            launch()
            return CHOSEN

        return self._with_timer(index, launch_once)

    def builds(self, index: int) -> bool:
        """Compile and load a config. False for the errors for which Triton passes over one."""
        try:
            self.tuner.fn.run(*self._args, **self._keywords_for(index) | {"warmup": True})
        except (OutOfResources, CompileTimeAssertionFailure):
            return False
        return True

    def _with_timer(self, index: int, do_bench: Callable[..., Timing]) -> Timing:
        twin = copy.copy(self.tuner)
        twin.do_bench = do_bench
        return _stock_bench(twin, *self._args, config=self._configs[index], **self._kwargs)

    def _keywords_for(self, index: int) -> dict[str, Any]:
        config = self._configs[index]
        kwargs = {**self._kwargs, **config.all_kwargs()}
        # A config's hook is where a descriptor gets its block shape, and the kernel is compiled for that.
        if config.pre_hook and any(map(is_descriptor, (*self._args, *kwargs.values()))):
            config.pre_hook({**self.tuner.nargs, **kwargs})
        return kwargs


def milliseconds(timing: Timing) -> float:
    """The figure by which Triton compares timings. A kernel's own `do_bench` may return a bare number."""
    return float(timing[0] if isinstance(timing, Sequence) else timing)


def _values(config: Any) -> dict[str, Any]:
    return {name: value for name, value in config.all_kwargs().items() if name not in _USUAL or value != _USUAL[name]}


def _label(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={describe_constant(value)}" for name, value in values.items())


def _describe(value: Any) -> str:
    """Triton tunes again for each tensor that a key names, whatever it holds. Here its shape stands for it."""
    return (
        str(list(value.shape)) if hasattr(value, "data_ptr") and hasattr(value, "shape") else describe_constant(value)
    )


class _Tuning(NamedTuple):
    timings_of: Callable[[Round], Sequence[Timing]]
    #: Each autotuner's choices by its key, where those are kept apart from its own.
    choices: weakref.WeakKeyDictionary[Any, dict[Any, Any]] | None


class _Progress(threading.local):
    """Triton prunes, then asks for one timing after another. All are made at the first request, and wait here."""

    tuner: Any = None
    pruned: Sequence[Any] = ()
    timings: collections.deque[tuple[Any, Timing]] | None = None


_progress = _Progress()


@contextlib.contextmanager
def with_timings_from(timings_of: Callable[[Round], Sequence[Timing]], *, choices_apart: bool) -> Iterator[None]:
    """With `choices_apart`, autotuners forget the choices that are made in the block, and do not see earlier ones."""
    activations.stack[-1].tuning = _Tuning(timings_of, weakref.WeakKeyDictionary() if choices_apart else None)
    with contextlib.ExitStack() as undo:
        undo.enter_context(replaced(Autotuner, "prune_configs", _prune_configs))
        undo.enter_context(replaced(Autotuner, "_bench", _bench))
        # Triton's disk cache of winners would answer before a tuning file, and knows nothing of our settings.
        undo.enter_context(_overridden("cache_results", lambda tuner: False))
        if choices_apart:
            undo.enter_context(_overridden("cache", _choices))
        yield


def _current() -> _Tuning | None:
    activation = activations.current()
    return activation.tuning if activation else None


def _choices(tuner: Any) -> Any:
    tuning = _current()
    return vars(tuner)["cache"] if not tuning or tuning.choices is None else tuning.choices.setdefault(tuner, {})


@contextlib.contextmanager
def _overridden(name: str, read: Callable[[Any], Any]) -> Iterator[None]:
    """Answer for an attribute of every autotuner. What is assigned to it is stored as usual, for later."""
    if name in vars(Autotuner):  # by an outer runtime
        yield
        return
    setattr(Autotuner, name, property(read, lambda tuner, value: vars(tuner).__setitem__(name, value)))
    try:
        yield
    finally:
        delattr(Autotuner, name)


@functools.wraps(_stock_prune)
def _prune_configs(tuner: Any, kwargs: dict[str, Any]) -> list[Any]:
    pruned = list(_stock_prune(tuner, kwargs))
    _progress.tuner, _progress.pruned, _progress.timings = tuner, pruned[:], None
    return pruned


@functools.wraps(_stock_bench)
def _bench(tuner: Any, /, *args: Any, config: Any, **kwargs: Any) -> Timing:
    if (tuning := _current()) is None:
        return _stock_bench(tuner, *args, config=config, **kwargs)
    timings = _progress.timings if _progress.tuner is tuner else None
    if not timings or timings[0][0] is not config:
        configs = _remaining(tuner, config, kwargs)
        made = tuning.timings_of(Round(tuner, configs, args, kwargs))
        timings = collections.deque(zip(configs, made, strict=True))
    timing = timings.popleft()[1]
    _progress.tuner, _progress.pruned, _progress.timings = tuner if timings else None, (), timings
    return timing


def _remaining(tuner: Any, config: Any, kwargs: dict[str, Any]) -> Sequence[Any]:
    """The configs that Triton is going to ask about. Only the one in hand, where a subclass may do otherwise."""
    if getattr(tuner._bench, "__func__", None) is not _bench:
        return [config]
    if getattr(tuner.prune_configs, "__func__", None) is _prune_configs:
        pruned = _progress.pruned if _progress.tuner is tuner else ()
    else:
        pruned = list(tuner.prune_configs(kwargs))
    return pruned if pruned and pruned[0] is config else [config]
