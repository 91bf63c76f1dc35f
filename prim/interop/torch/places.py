"""Finds and replaces the tensors among an op's arguments, those in lists too."""

import functools
from collections.abc import Iterable
from typing import Any

from prim.functions.signature import Arguments

Place = str | tuple[str, int]
"""An argument's name, or a list's name and an index into it."""


@functools.cache
def places_in_list(name: str, length: int) -> tuple[Place, ...]:
    return tuple((name, index) for index in range(length))


def tensor_at(arguments: Arguments, place: Place) -> Any:
    return arguments[place] if isinstance(place, str) else arguments[place[0]][place[1]]


def with_tensors(
    arguments: Arguments, places: Iterable[Place], tensors: Iterable[Any]
) -> Arguments:
    """A copy of the arguments, with these tensors in those places."""
    changed = arguments.copy()
    for place, tensor in zip(places, tensors):  # noqa: B905
        if isinstance(place, str):
            changed[place] = tensor
        else:
            name, index = place
            items = changed[name] = list(changed[name])
            items[index] = tensor
    return changed
