"""Walks over a model that are cheap enough for each step. With adapters it has thousands of modules."""

from collections.abc import Iterable
from itertools import chain, islice
from operator import attrgetter
from typing import Any

from torch import Tensor, nn


def modules_in(*roots: nn.Module) -> list[nn.Module]:
    """As `modules()` gives them, but level by level."""
    found: dict[Any, None] = dict.fromkeys((None, *roots))
    done = 1
    while level := list(islice(found, done, None)):
        done = len(found)
        found.update(dict.fromkeys(_values("_modules", level)))
    return list(found)[1:]


def parameters_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Their own parameters, each once."""
    return list({id(each): each for each in _values("_parameters", modules) if each is not None}.values())


def _values(table: str, modules: Iterable[nn.Module]) -> Iterable[Any]:
    return chain.from_iterable([each.values() for each in map(attrgetter(table), modules) if each])
