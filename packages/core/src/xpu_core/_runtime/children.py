"""Passes a run's settings to the Python processes that it starts, and collects their decisions in its journal.

The parent calls `share`, which sets an environment variable. In a child, `_xpu_core_startup` then calls `inherit`.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from _xpu_core_startup import VARIABLE
from xpu_core._model import activations
from xpu_core._report.journal import FOLDER_PREFIX, Journal
from xpu_core._runtime.activation import activate
from xpu_core._runtime.progress import SlowBuilds
from xpu_core._runtime.runtime import Runtime

_inherit_was_called = threading.Event()
#: Holds this process's journal if it inherited an activation, and is empty otherwise.
inherited: list[Journal] = []


def share(runtime: Runtime, folder: Path) -> Callable[[], None]:
    """Log the runtime's decisions to a journal, and make children inherit its settings.

    Returns an undo for the latter.
    """
    config, outer = runtime.config, os.environ.get(VARIABLE)
    _keep_journal(runtime, [folder])
    folders = [*(json.loads(outer.partition(" ")[2])["folders"] if outer else ()), str(folder)]
    # Pin the resolved settings for nested activations, which would miss pyproject.toml after a `chdir`.
    runtime._settings = settings = config.model_dump(exclude_unset=True)
    # A program that only imports PyTorch needs nothing: `torch.compile` imports Triton.
    triggers = ["triton", "xpu_core._runtime.activation", *(name for name in runtime._awaited if name != "torch")]
    if runtime.device.emulates or config.check:  # both watch how PyTorch makes tensors
        triggers.append("torch")
    os.environ[VARIABLE] = f"{','.join(triggers)} {json.dumps({'settings': settings, 'folders': folders}, default=str)}"
    (folder / VARIABLE).write_text(os.environ[VARIABLE])
    return lambda: os.environ.update({VARIABLE: outer}) if outer else os.environ.__delitem__(VARIABLE)


def inherit(parent: str) -> None:
    """Activate with the parent run's settings and join its journal. `parent` is the JSON part of the variable."""
    with activations.lock():
        if _inherit_was_called.is_set():
            return
        _inherit_was_called.set()
        if parent := parent or _variable_of_run().partition(" ")[2]:
            shared = json.loads(parent)
            runtime = activate(**shared["settings"])
            activations.stack[-1].thread = threading.main_thread()  # applies to all threads, whichever one imported
            runtime._progress = SlowBuilds()
            inherited.append(_keep_journal(runtime, [Path(folder) for folder in shared["folders"]]))


def _variable_of_run() -> str:
    """The variable's value. If the environment was cleared, read the copy in a journal that an ancestor has open."""
    ancestors: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error, OSError):  # a sandbox may hide them
        ancestors = [] if VARIABLE in os.environ else psutil.Process().parents()
    for ancestor in ancestors:
        with contextlib.suppress(psutil.Error, OSError):
            files = [Path(file.path) for file in ancestor.open_files()]
            copies = [file.with_name(VARIABLE) for file in files if file.parent.name.startswith(FOLDER_PREFIX)]
            if texts := [copy.read_text() for copy in copies if copy.stat().st_uid == os.getuid()]:
                return os.environ.setdefault(VARIABLE, max(texts, key=len))  # the innermost run has most folders
    return os.environ.get(VARIABLE, "")


def _keep_journal(runtime: Runtime, folders: Sequence[Path]) -> Journal:
    runtime._journal = Journal(folders, runtime.report, " ".join(sys.argv))
    _pass_variable_to_subprocesses()
    return runtime._journal


@functools.cache
def _pass_variable_to_subprocesses() -> None:
    """Add the run's variable to any explicit `env` of `Popen`. Setting it to an empty string there opts out."""
    stock = subprocess.Popen.__init__

    @functools.wraps(stock)
    def start(process: Any, /, *args: Any, **options: Any) -> None:
        if options.get("env") is not None and VARIABLE in os.environ:
            options["env"] = {VARIABLE: os.environ[VARIABLE], **options["env"]}
        stock(process, *args, **options)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign, assignment]
