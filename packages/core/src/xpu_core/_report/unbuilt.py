"""Finds a project's `@triton.jit` kernels by parsing its source, so that a report can list those that never ran."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from xpu_core._model.errors import printable
from xpu_core._report.model import UnbuiltKernel

_FOREIGN_FOLDERS = ("site-packages", "dist-packages", "node_modules", "build", "__pycache__")


def is_own(folder: Path) -> bool:
    """Whether a folder inside a project holds the project's own code."""
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    return not (folder.name.startswith(".") or folder.name in _FOREIGN_FOLDERS or is_environment)


def python_files(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if is_own(Path(folder, name)))
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))


def kernels_in(files: Iterable[Path]) -> tuple[UnbuiltKernel, ...]:
    """The kernels in these files, less the helpers that other kernels call.

    `merge_reports` drops those that were built.
    """
    kernels, called_elsewhere = [], set()
    for path in files:
        functions = list(_jit_functions(path))
        nodes = [node for each in functions for part in (each.args, *each.body) for node in ast.walk(part)]
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        called_elsewhere |= names - {function.name for function in functions}
        called_elsewhere |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        kernels += [
            UnbuiltKernel(name=function.name, location=printable(f"{path}:{function.lineno}"))
            for function in functions
            if function.name not in names
        ]
    return tuple(kernel for kernel in kernels if kernel.name not in called_elsewhere)


def _jit_functions(path: Path) -> Iterator[ast.FunctionDef]:
    try:
        source = path.read_bytes()
        nodes = ast.walk(ast.parse(source)) if b"triton" in source and b"jit" in source else ()
    except (OSError, SyntaxError, ValueError, RecursionError):
        return  # Python could not import it either
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            decorators = {ast.unparse(getattr(each, "func", each)) for each in node.decorator_list}
            if "triton.jit" in decorators or ("jit" in decorators and b"from triton import" in source):
                yield node
