"""Bundles are NamedTuples of tensors, options and other bundles, which keep an operator's argument list short.

PyTorch's schemas and `save_for_backward` take only flat lists. This module converts between the two forms.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

_OPTIONS = {int, float, bool, str, torch.dtype, type(None)}
"""These are skipped by their type, since `isinstance(value, Tensor)` is slow when it is false."""


class Field(NamedTuple):
    """A function's parameter, or a member of a bundle."""

    name: str
    annotation: Any
    """For a bundle, its class."""
    optional: bool
    """Whether it may be None, or lies in a bundle that may be."""
    members: tuple["Field", ...]
    """Empty unless it is a bundle."""


def fields_of(function: Callable[..., Any], prefix: str = "", optional: bool = False) -> tuple[Field, ...]:
    """The parameters of a function, or the members of a bundle's class, as their annotations describe them."""
    fields = []
    for name, parameter in inspect.signature(function).parameters.items():
        choices = get_args(parameter.annotation) or (parameter.annotation,)
        may_be_none = optional or type(None) in choices
        if hasattr(choices[0], "_fields"):
            members = fields_of(choices[0], f"{prefix}{name}_", may_be_none)
            fields.append(Field(prefix + name, choices[0], may_be_none, members))
        else:
            annotation = parameter.annotation | None if may_be_none else parameter.annotation
            fields.append(Field(prefix + name, annotation, may_be_none, ()))
    return tuple(fields)


def leaves(fields: Sequence[Field]) -> list[Field]:
    """The fields with each bundle replaced by its members."""
    return [leaf for field in fields for leaf in (leaves(field.members) if field.members else [field])]


def flatten(fields: Sequence[Field], values: Sequence[Any] | None) -> list[Any]:
    """One value for each of `leaves(fields)`. An absent bundle gives None for each of its members."""
    flat: list[Any] = []
    for index, field in enumerate(fields):
        value = None if values is None else values[index]
        flat += flatten(field.members, value) if field.members else [value]
    return flat


def unflatten(fields: Sequence[Field], flat: Iterator[Any]) -> list[Any]:
    """The inverse of `flatten`."""
    values = []
    for field in fields:
        if field.members:
            members = unflatten(field.members, flat)
            is_absent = field.optional and all(member is None for member in members)
            values.append(None if is_absent else field.annotation(*members))
        else:
            values.append(next(flat))
    return values


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """The tensors among `values`, including those inside bundles."""
    tensors = []
    for value in values:
        if type(value) in _OPTIONS:
            continue
        if isinstance(value, tuple):
            tensors += tensors_in(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
    return tensors


_SAVED = object()
"""Marks the place of a tensor that autograd keeps."""


def save(ctx: Any, *values: Any) -> None:
    """`ctx.save_for_backward` for any mix of tensors, options and bundles."""
    tensors: list[Tensor] = []
    ctx.saved_values = _without_tensors(values, tensors)
    ctx.save_for_backward(*tensors)


def saved(ctx: Any) -> list[Any]:
    """The values that were given to `save`."""
    return _with_tensors(ctx.saved_values, iter(ctx.saved_tensors))


def _without_tensors(values: Sequence[Any], tensors: list[Tensor]) -> list[Any]:
    rest = list(values)
    for index, value in enumerate(values):
        if type(value) in _OPTIONS:
            continue
        if isinstance(value, tuple):
            rest[index] = tuple.__new__(type(value), _without_tensors(value, tensors))
        elif isinstance(value, Tensor):
            tensors.append(value)
            rest[index] = _SAVED
    return rest


def _with_tensors(rest: Sequence[Any], tensors: Iterator[Tensor]) -> list[Any]:
    values = list(rest)
    for index, value in enumerate(rest):
        if value is _SAVED:
            values[index] = next(tensors)
        elif isinstance(value, tuple):
            values[index] = tuple.__new__(type(value), _with_tensors(value, tensors))
    return values
