"""The input of a failed build, saved as a zip file that `xpu-core rebuild` and any archiver open."""

from __future__ import annotations

import io
import json
import re
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

from xpu_core import __version__
from xpu_core._build.cache import Cache
from xpu_core._build.keys import key_of
from xpu_core._formats.files import read_bytes
from xpu_core._formats.spirv import MAX_BYTES
from xpu_core._model.errors import BuildError, FormatError

_FORMAT = 1
_REQUEST = "request.json"


def save_reproducer(
    error: BuildError, kernel: str, cache: Cache, input_name: str, content: bytes, request: dict[str, Any]
) -> None:
    """Name the kernel in the error, and attach a file with the compiler's input, settings and log."""
    error.kernel = kernel
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as files:
        files.writestr(input_name, content)
        about = {"format": _FORMAT, "xpu_core": __version__, "input": input_name, "request": request}
        files.writestr(_REQUEST, json.dumps(about, indent=2))
        files.writestr("log.txt", f"{error.stage}: {error.cause}\n{error.log}")
    stem = re.sub(r"[^\w-]", "_", kernel, flags=re.ASCII)[:60]
    path = cache.root / f"{stem}-{key_of(content, request)[:12]}.zip"
    try:
        cache.write(path, archive.getvalue())
    except OSError:
        try:
            with tempfile.NamedTemporaryFile(prefix=f"{stem}-", suffix=".zip", delete=False) as file:
                file.write(archive.getvalue())
            path = Path(file.name)
        except OSError:
            return
    error.reproducer = path if path.exists() else None


def read_reproducer(path: Path) -> tuple[str, bytes, dict[str, Any]]:
    """The name of the compiler's input, its content, and the settings."""
    try:
        with zipfile.ZipFile(io.BytesIO(read_bytes(path, MAX_BYTES))) as files:
            if sum(member.file_size for member in files.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_BYTES >> 20} MiB")
            about = json.loads(files.read(_REQUEST))
            if about["format"] != _FORMAT:
                raise ValueError(f"it has format {about['format']}, not {_FORMAT}")
            return about["input"], files.read(about["input"]), about["request"]
    except FormatError:
        raise
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, RuntimeError, EOFError) as error:
        raise FormatError(f"{path} is not a reproducer that this xpu-core can read: {error}") from None
