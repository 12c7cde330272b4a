"""A run's settings reach the Python processes that it starts, and their decisions reach its journal."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from _xpu_core_startup import VARIABLE
from xpu_core._model import activations
from xpu_core._model.locks import ProcessLock
from xpu_core._report.journal import Journal
from xpu_core._runtime.activation import activate
from xpu_core._runtime.progress import SlowBuilds
from xpu_core._runtime.runtime import Runtime

_inheriting = ProcessLock()
#: The journal of the activation that this process has from its parent, if it has one.
inherited: list[Journal] = []


def share(runtime: Runtime, folder: Path) -> Callable[[], None]:
    """Write the runtime's decisions to a journal, and have children do as it does. Returns what stops the latter."""
    config, outer = runtime.config, os.environ.get(VARIABLE)
    _keep_journal(runtime, [folder])
    folders = [*(json.loads(outer.partition(" ")[2])["folders"] if outer else ()), str(folder)]
    # Activations inside this one get them too, as a program that changes its folder would lose those of its project.
    runtime._settings = settings = config.model_dump(exclude_unset=True)
    # A program that only imports PyTorch needs nothing: `torch.compile` imports Triton.
    triggers = ["triton", "xpu_core._runtime.activation", *(name for name in runtime._awaited if name != "torch")]
    if config.emulate_xpu or "uninit" in config.check:
        triggers.append("torch")
    os.environ[VARIABLE] = f"{','.join(triggers)} {json.dumps({'settings': settings, 'folders': folders}, default=str)}"
    return lambda: os.environ.update({VARIABLE: outer}) if outer else os.environ.__delitem__(VARIABLE)


def inherit(parent: str) -> None:
    with _inheriting():
        if not inherited:
            told = json.loads(parent)
            with activations.lock():
                runtime = activate(**told["settings"])
                activations.stack[-1].thread = threading.main_thread()  # for all threads, whichever has imported
            runtime._progress = SlowBuilds()
            inherited.append(_keep_journal(runtime, [Path(folder) for folder in told["folders"]]))


def _keep_journal(runtime: Runtime, folders: Sequence[Path]) -> Journal:
    runtime._journal = Journal(folders, runtime.report, " ".join(sys.argv))
    _follow_own_environments()
    return runtime._journal


@functools.cache
def _follow_own_environments() -> None:
    """A child that is given an `env` gets the run's variable with it. One that has it empty is left alone."""
    stock = subprocess.Popen.__init__

    @functools.wraps(stock)
    def start(process: Any, /, *args: Any, **options: Any) -> None:
        if options.get("env") is not None and VARIABLE in os.environ:
            options["env"] = {VARIABLE: os.environ[VARIABLE], **options["env"]}
        stock(process, *args, **options)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign, assignment]
