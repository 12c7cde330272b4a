"""Reading and writing the files that users keep: config, reports and tuning files."""

from __future__ import annotations

import contextlib
import difflib
import fcntl
import functools
import hashlib
import json
import os
import reprlib
import shutil
import stat
import tempfile
import typing
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from xpu_core._model.errors import FormatError

MAX_TEXT_BYTES = 64 << 20
MAX_DEPTH = 32
Model = TypeVar("Model", bound=BaseModel)


def read_bytes(path: Path, limit: int) -> bytes:
    """Read a regular file. One that is larger than `limit` is refused without being read."""
    try:
        if path.exists() and not path.is_file():
            raise FormatError(f"{path} is not a regular file")
        if (size := path.stat().st_size) > limit:
            raise FormatError(f"{path} has {size} bytes, and the limit for this kind of file is {limit >> 20} MiB")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise FormatError(f"Cannot read {path}: {getattr(error, 'strerror', error)}") from None


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[Path]:
    """Resolve symlinks, create the parent folder, and turn errors from the block into `FormatError`."""
    try:
        real = Path(os.path.realpath(path))
        real.parent.mkdir(parents=True, exist_ok=True)
        yield real
    except (OSError, ValueError) as error:
        if isinstance(error, FormatError):
            raise
        raise FormatError(f"Cannot write {path}: {getattr(error, 'strerror', error)}. Choose another place") from None


def check_writable(path: Path) -> None:
    """Try a write, since permissions do not reveal a full disk or a name that is too long."""
    with _writing(path) as real:
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(real.stat().st_mode) or not os.access(real, os.W_OK):
                raise OSError(0, "it is not a regular file that you may write to")
        with tempfile.TemporaryFile(dir=real.parent, buffering=0) as file:
            file.write(b"\0")


def write_text(path: Path, text: str) -> None:
    """Replace a file atomically, so that a failure leaves the old one intact. Keeps its mode and symlinks to it."""
    with _writing(path) as real:
        draft = real.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(real, draft)
            os.replace(draft, real)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def updating(path: Path) -> Iterator[None]:
    """Lock a file for a read-modify-write, against other threads, processes and machines."""
    with _writing(path) as real:
        lock = real.with_name(f".{hashlib.sha256(os.fsencode(real.name)).hexdigest()[:16]}.lock")
        while True:
            with lock.open("ab") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if os.fstat(file.fileno()).st_nlink:  # otherwise the previous holder deleted it, so try again
                    try:
                        yield
                        return
                    finally:
                        lock.unlink(missing_ok=True)
                        fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may still have it open


def is_too_deep(data: object) -> bool:
    """Whether lists and dicts nest more than `MAX_DEPTH` levels, which could overflow the stack later on."""
    level = [data]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [each for values in inner for each in values if isinstance(each, dict | list)]
    return bool(level)


def read_versioned_json(path: Path, model: type[Model], what: str, limit: int = MAX_TEXT_BYTES) -> Model:
    """Read a JSON file and validate it. Its `format` must be the model's. `what` names the file in errors."""
    content = read_bytes(path, limit)
    try:
        if is_too_deep(data := json.loads(content)):
            raise RecursionError
        json.dumps(data, ensure_ascii=False).encode()  # fails on a lone surrogate, which JSON escapes allow
    except RecursionError:
        raise FormatError(f"The {what} {path} is nested deeper than the limit of {MAX_DEPTH} levels") from None
    except ValueError as error:
        raise FormatError(f"The {what} {path} is not valid JSON: {error}") from None
    data = tidy_keys(data, model) if isinstance(data, dict) else {}
    found, known = data.get("format"), model.model_fields["format"].default
    if found is None:
        raise FormatError(f'{path} is not a {what} of xpu-core: it has no "format" key')
    if found not in (known, str(known)):
        found = reprlib.repr(found)
        raise FormatError(f"The {what} {path} has format {found}, and this xpu-core reads format {known}. Upgrade it")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise FormatError(f"The {what} {path} is wrong: {explain(error, model)}") from None


def tidy_keys(data: Mapping[str, Any], model: type[BaseModel]) -> dict[str, Any]:
    """Normalise field names to lower case with underscores, at every depth. Other keys stay as they are."""
    tidy, fields = {}, model.model_fields
    for key, value in data.items():
        name = str(key).strip().lower().replace("-", "_")
        if name not in fields or (name != key and (name in data or name in tidy)):
            tidy[key] = value  # unknown or repeated, which validation will report
            continue
        inner, is_table = _inner_model(model, name)
        if inner and is_table and isinstance(value, Mapping):
            value = {pattern: _tidy_any(entry, inner) for pattern, entry in value.items()}
        elif inner:
            value = _tidy_any(value, inner)
        tidy[name] = value
    return tidy


@functools.lru_cache(256)
def _inner_model(model: type[BaseModel], name: str) -> tuple[type[BaseModel] | None, bool]:
    """The model nested in a field, if any, and whether the field is a dict of them with user-chosen keys."""
    annotation = model.model_fields[name].annotation
    return next(_models_in(annotation), None), typing.get_origin(annotation) is dict


def _tidy_any(value: Any, model: type[BaseModel]) -> Any:
    if isinstance(value, list):
        return [tidy_keys(item, model) if isinstance(item, Mapping) else item for item in value]
    return tidy_keys(value, model) if isinstance(value, Mapping) else value


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if typing.get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)


def nearest(word: object, choices: typing.Iterable[str]) -> str:
    """A sentence that suggests the choice closest to `word`, or lists all choices if none is close."""
    choices = sorted(choices)
    close = difflib.get_close_matches(str(word)[:100].lower(), choices, n=1)
    return f"Did you mean {close[0]}?" if close else f"Known are: {', '.join(choices)}."


def explain(error: ValidationError, model: type[BaseModel]) -> str:
    """Validation errors as sentences, with the nearest right key for each unknown one."""
    sentences = []
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    for problem in problems[:5]:
        where = ".".join(f"{step!s:.80}" for step in problem["loc"])
        if problem["type"] == "extra_forbidden":
            owner = model
            for step in problem["loc"][:-1]:
                if field := owner.model_fields.get(str(step)):
                    owner = next(_models_in(field.annotation), owner)
            sentences.append(f"unknown or repeated key {where}. {nearest(problem['loc'][-1], owner.model_fields)}")
        elif problem["type"] == "missing":
            sentences.append(f"{where} is missing.")
        else:
            cause = problem["msg"].removeprefix("Value error, ")
            sentences.append(f"{where} = {reprlib.repr(problem['input'])}: {cause:.300}.")
    return " ".join(sentences)
