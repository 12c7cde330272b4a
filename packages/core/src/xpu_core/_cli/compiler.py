"""`xpu-core compiler`. It delegates to driver-l0, the only package that knows Intel's compiler."""

from __future__ import annotations

import argparse
import importlib.metadata

from xpu_core._cli.output import make_console
from xpu_core._model.chips import KNOWN_TARGETS
from xpu_core._model.errors import MissingComponentError
from xpu_core._report.table import plain
from xpu_core._runtime.plugins import load_plugins


def main(options: argparse.Namespace) -> int:
    for point in importlib.metadata.entry_points(group="xpu_core._commands", name="compiler"):
        for line in point.load()(options, load_plugins({})[1], list(KNOWN_TARGETS)):
            make_console().print(plain(line), soft_wrap=True)
        return 0
    raise MissingComponentError('Compilers are the Level Zero driver\'s. Run: pip install "xpu-core[driver]"')
