"""The actions of `xpu-core compiler`. Core parses the arguments, and finds this module by its entry point."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence

from xpu_core import Config, ConfigError
from xpu_core_l0._build import compilers
from xpu_core_l0._build.stack import INSTALL, available, installed
from xpu_core_l0._install import archive, store
from xpu_core_l0._settings import SECTION, Settings


def run(options: argparse.Namespace, config: Config, targets: Sequence[str]) -> Iterator[str]:
    """Carry out the action, and yield the lines to print."""
    if options.action == "install":
        keyring = options.keyring or archive.KEYRING
        archive.check_machine(keyring)
        stack = store.install([options.mirror] if options.mirror is not None else archive.machine_mirrors(), keyring)
        yield f"The compiler {stack.name} is in {stack.root}"
    elif options.action == "remove":
        names = options.names or [stack.name for stack in installed()]
        if len(names) != 1 and not options.names:
            raise ConfigError(f"Name the compiler to remove. Installed are: {', '.join(names) or 'none'}")
        for name in names:
            store.remove(name)
            yield f"Removed {name}"
    else:
        yield from _listing(config.section(SECTION, Settings), targets)


def _listing(settings: Settings, targets: Sequence[str]) -> Iterator[str]:
    serving = {name: next(compilers.supporting(name, settings), None) for name in targets}
    for stack in available(settings):
        yield f"{stack.name}\n  {stack.version()}\n  in {stack.root or stack.compiler}"
        yield f"  serves {', '.join(name for name in targets if serving[name] == stack) or 'no target'}"
    if unserved := [name for name in targets if not serving[name]]:
        yield f"No compiler serves {', '.join(unserved)}. {INSTALL}"
