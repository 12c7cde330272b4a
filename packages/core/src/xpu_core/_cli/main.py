"""The command line's argument parser and exit codes."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from xpu_core import __version__
from xpu_core._model.errors import ConfigError, FormatError, XpuCoreError
from xpu_core._report.options import OUTPUTS, SETTINGS

FAILED, WRONG_USAGE, GATE_FAILED = 1, 2, 3


def _add_shared(parser: argparse.ArgumentParser, options: Mapping[str, Mapping[str, Any]]) -> None:
    for name, keywords in options.items():
        parser.add_argument(f"--{name.replace('_', '-')}", **keywords)


def _add_outputs(parser: argparse.ArgumentParser) -> None:
    _add_shared(parser, OUTPUTS)
    parser.set_defaults(fail_on=[], allow_empty=False, report=[])
    add = parser.add_argument
    add("--save-tuning", type=Path, metavar="FILE", help="add the decisions to a tuning file")
    add("-v", "--verbose", action="store_true", help="show each kernel's trials, and its profile")
    add("-q", "--quiet", action="store_true", help="show no table")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="xpu-core", description="Triton kernels and torch.compile on Intel GPUs.")
    parser.add_argument("--version", action="version", version=f"xpu-core {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)

    command("demo", "show register decisions on kernels that really run")

    doctor = command("doctor", "check the installation, with a tiny kernel on each device")
    doctor.add_argument("--ops", action="store_true", help="also run every fused op and more against PyTorch")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    doctor.add_argument("--fix", action="store_true", help="install or repair Triton, after showing the commands")
    doctor.add_argument("--index-url", metavar="URL", help="where --fix looks first, in place of PyTorch's xpu index")

    run = command("run", "run a Python program with xpu-core active, then show its kernels")
    run.usage = "xpu-core run [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]"
    run.add_argument("--device", metavar="auto|gpu|cpu|cuda", help="where kernels run")
    _add_shared(run, SETTINGS)
    run.add_argument("--tuning-file", metavar="FILE", help="take decisions from this file")
    run.add_argument("--patch", action="store_true", help="give the fused ops to each model of Transformers")
    _add_outputs(run)
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    run.add_argument("script", nargs=argparse.REMAINDER, help="a script to run, and its arguments")

    report = command("report", "show, merge, convert or check JSON reports, or the journal of a killed run")
    report.add_argument("files", type=Path, nargs="+", metavar="FILE.json")
    _add_outputs(report)

    inspect = command("inspect", "describe SPIR-V files, and profile zebin files")
    inspect.add_argument("files", type=Path, nargs="+", metavar="FILE")
    inspect.add_argument("--profile", action="store_true", help="fail if a zebin's profile cannot be made")
    inspect.add_argument("-v", "--verbose", action="store_true", help="show a zebin's counts for each line")

    command("rebuild", "repeat a failed build from its reproducer").add_argument("file", type=Path, metavar="FILE.zip")
    command("cache", "show or empty the build cache").add_argument("action", choices=("info", "clear"))

    actions = command("compiler", "install, list or remove Intel's GPU compiler").add_subparsers(
        dest="action", required=True, metavar="ACTION"
    )
    install = actions.add_parser("install", help="fetch the current compiler, with no root", allow_abbrev=False)
    install.add_argument("--mirror", metavar="URL", help="a mirror of Debian; by default the machine's own")
    install.add_argument("--keyring", type=Path, metavar="FILE", help="Debian's archive keys; by default the machine's")
    actions.add_parser("list", help="show each compiler, and the targets that it serves")
    remove = actions.add_parser("remove", help="remove installed compilers")
    remove.add_argument("names", nargs="*", metavar="NAME", help="as `list` shows it; not needed if there is only one")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    return exit_code_of(lambda: importlib.import_module(f"xpu_core._cli.{options.command}").main(options))


def exit_code_of(command: Callable[[], int]) -> int:
    """Run a command, turning xpu-core's errors into a one-line message and an exit code."""
    try:
        return command()
    except XpuCoreError as error:
        print(f"xpu-core: {error}", file=sys.stderr)
        return WRONG_USAGE if isinstance(error, ConfigError | FormatError) else FAILED
    except KeyboardInterrupt:
        return 130
