"""Reading and writing the files that users keep: config, reports and tuning files."""

from __future__ import annotations

import difflib
import json
import os
import typing
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from xpu_core._model.errors import FormatError

MAX_TEXT_BYTES = 64 << 20
Model = TypeVar("Model", bound=BaseModel)


def read_bytes(path: Path, limit: int) -> bytes:
    """The content of a regular file, refused unread if it is past the limit."""
    try:
        if path.exists() and not path.is_file():
            raise FormatError(f"{path} is not a regular file")
        if (size := path.stat().st_size) > limit:
            raise FormatError(f"{path} has {size} bytes, and the limit for this kind of file is {limit >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise FormatError(f"Cannot read {path}: {error.strerror}") from None


def write_text(path: Path, text: str) -> None:
    """Replace a file in one step, so that a failure leaves the old one whole."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FormatError(f"Cannot write {path}: {error.strerror}. Choose another place") from None


def read_versioned_json(path: Path, model: type[Model], what: str) -> Model:
    """Read a JSON file whose `format` is at most the model's own."""
    content = read_bytes(path, MAX_TEXT_BYTES)
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"The {what} {path} is not valid JSON: {error}") from None
    found = tidy_keys(data, model).get("format") if isinstance(data, dict) else None
    known = model.model_fields["format"].default
    if found is None:
        raise FormatError(f'{path} is not a {what} of xpu-core: it has no "format" key')
    if found not in (known, str(known)):
        raise FormatError(f"The {what} {path} has format {found}, and this xpu-core reads format {known}. Upgrade it")
    try:
        return model.model_validate(tidy_keys(data, model))
    except ValidationError as error:
        raise FormatError(f"The {what} {path} is wrong: {explain(error, model)}") from None


def tidy_keys(data: Mapping[str, Any], model: type[BaseModel]) -> dict[str, Any]:
    """Spell field names in lower case with underscores, at every depth. Keys that users invent stay as they are."""
    tidy = {}
    for key, value in data.items():
        name = str(key).strip().lower().replace("-", "_")
        if name not in model.model_fields or (name != key and (name in data or name in tidy)):
            tidy[key] = value  # unknown or given twice: validation names it
            continue
        annotation = model.model_fields[name].annotation
        inner = next(_models_in(annotation), None)
        if inner and isinstance(value, Mapping) and typing.get_origin(annotation) is dict:
            value = {pattern: _tidy_any(entry, inner) for pattern, entry in value.items()}
        elif inner:
            value = _tidy_any(value, inner)
        tidy[name] = value
    return tidy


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
    """A sentence that offers the choice closest to `word`, or all of them."""
    choices = sorted(choices)
    close = difflib.get_close_matches(str(word).lower(), choices, n=1)
    return f"Did you mean {close[0]}?" if close else f"Known are: {', '.join(choices)}."


def explain(error: ValidationError, model: type[BaseModel]) -> str:
    """Validation errors as sentences, with the nearest right key for each unknown one."""
    sentences = []
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    for problem in problems[:5]:
        where = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            owner = model
            for step in problem["loc"][:-1]:
                if field := owner.model_fields.get(str(step)):
                    owner = next(_models_in(field.annotation), owner)
            sentences.append(f"unknown or repeated key {where}. {nearest(problem['loc'][-1], owner.model_fields)}")
        elif problem["type"] == "missing":
            sentences.append(f"{where} is missing.")
        else:
            sentences.append(f"{where} = {problem['input']!r}: {problem['msg'].removeprefix('Value error, ')}.")
    return " ".join(sentences)
