"""`xpu-core run`: runs a Python program in a child process, so that there is a report even if it crashes."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from xpu_core._cli.main import FAILED
from xpu_core._cli.output import Output, make_console
from xpu_core._model.errors import ConfigError, MissingComponentError, XpuCoreError
from xpu_core._report.journal import new_folder, read_journal
from xpu_core._report.leftovers import IDLE_S, wait_for_leftovers
from xpu_core._report.options import SETTINGS, given_settings

_FORWARDED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_TICK_S = 0.25


def main(options: argparse.Namespace) -> int:
    is_module = options.module is not None
    words = [*options.module, *options.script] if is_module else options.script
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise ConfigError("Name a script, or a module with -m")
    if not is_module and not Path(words[0]).exists():
        raise ConfigError(f"There is no script {words[0]}")
    settings = given_settings({name: getattr(options, name) for name in ("device", "tuning_file", *SETTINGS)})
    if options.patch:
        if not importlib.util.find_spec("xpu_core_kernels"):
            raise MissingComponentError('--patch needs the fused ops. Run: pip install "xpu-core[kernels]"')
        settings["ops"] = {"patch": True}
    output, journal = Output(options), new_folder()
    if output.gate.needs_profiles:
        settings["profile"] = True
    if output.gate.is_set:  # it must see every config of an autotuned kernel, also when the winner is in the cache
        settings["retune"] = True
    gate = {"covered": output.gate.covered} if output.gate.is_set else None
    request = {"settings": settings, "is_module": is_module, "gate": gate, "journal": str(journal)}
    arguments = ["-m", "xpu_core._cli.program", json.dumps(request | {"parent": os.getpid()}), *words]

    def save_so_far() -> None:
        with contextlib.suppress(OSError, XpuCoreError):  # the final save reports errors
            output.files.save_so_far(journal)

    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})
    try:
        status, was_terminated = _supervise(arguments, unblocked, save_so_far)
        code = 128 - status if status < 0 else status
        leftovers = _wait_for_descendants(journal, has_failed=bool(status or was_terminated))
        if not (parts := read_journal(journal, leftovers=leftovers)):  # it failed to start, and printed why
            shutil.rmtree(journal, ignore_errors=True)
            return code or FAILED
        if status or was_terminated:
            how = f"on signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"with exit code {status}"
            parts[0] = parts[0].incomplete(f"the program ended {how}" if status else "the program was told to stop")
        verdict = output.finish(parts, make_console(stderr=True))
        shutil.rmtree(journal, ignore_errors=True)
        return code or verdict
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)


def _wait_for_descendants(journal: Path, *, has_failed: bool) -> dict[int, str]:
    """Wait for the processes that the program left running: briefly if it failed, and not after a signal."""
    deadline = time.monotonic() + IDLE_S

    def is_hurried() -> bool:
        return bool(signal.sigtimedwait(_FORWARDED, 0)) or (has_failed and time.monotonic() > deadline)

    return wait_for_leftovers(journal, is_hurried=is_hurried)


def _supervise(arguments: Sequence[str], mask: set[int], tick: Callable[[], None]) -> tuple[int, bool]:
    """Run Python and forward signals to it.

    Returns its exit code (negative for a signal), and whether we got SIGTERM.
    """
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    child = os.posix_spawn(sys.executable, [sys.executable, *flags, *arguments], os.environ, setsigmask=mask)
    got_sigterm = False
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        caught = signal.sigtimedwait({*_FORWARDED, signal.SIGCHLD}, _TICK_S)
        if caught is None:
            tick()
        elif caught.si_signo in _FORWARDED:
            got_sigterm |= caught.si_signo == signal.SIGTERM
            # Signals from the keyboard have no sender, and the terminal has already sent them to the child.
            if caught.si_pid or caught.si_signo == signal.SIGHUP:
                os.kill(child, caught.si_signo)
    return os.waitstatus_to_exitcode(ended[1]), got_sigterm
