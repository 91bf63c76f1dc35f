"""The checks of attention's options. Each gives the option in its canonical form."""

from collections.abc import Callable
from typing import Any

from prim.desc import checks
from prim.desc.errors import InvalidArguments

Window = tuple[int | None, int | None]
FARTHEST_OFFSET = 2**40
COARSE_LOGSUMEXP = 64.0
"""Beyond this size, the rounding of a row's logsumexp and scores would show in its probabilities.

The backward pass then finds the row's maximum and sum again, from its own scores.
"""


def checked_scale(value: Any) -> float | None:
    return None if value is None else checks.finite("scale", value)


def checked_window(value: Any) -> Window | None:
    if value is None:
        return None
    sides = checks.sequence("window", value, "sides, (left, right)", most=2)
    if len(sides) != 2:
        raise InvalidArguments(f"window: expected (left, right), got {value!r}")
    left, right = map(_checked_side, sides)
    return None if left is None and right is None else (left, right)


def _checked_side(value: Any) -> int | None:
    if value is None:
        return None
    side = checks.integer("window", value)
    if side < 0:
        raise InvalidArguments(f"window: expected 0 or more, or None for an open side, got {side}")
    return side


def checked_query_offset(value: Any) -> int | None:
    if value is None:
        return None
    offset = checks.integer("query_offset", value)
    if abs(offset) > FARTHEST_OFFSET:
        raise InvalidArguments(f"query_offset: expected -2^40 to 2^40, got {offset}")
    return offset


def checked_dropout(value: Any) -> float:
    chance = value if type(value) is float else checks.real("dropout", value)
    if not 0 <= chance < 1:
        raise InvalidArguments(f"dropout: expected at least 0 and less than 1, got {chance}")
    return chance


def checked_seed(value: Any) -> int | None:
    """Only its low 64 bits count."""
    return None if value is None else checks.integer("seed", value) % 2**64


def checked_return_logsumexp(value: Any) -> bool:
    return checks.flag("return_logsumexp", value)


_OPEN_SIDE = 2**50


def _optional_float(check: Callable[[Any], Any]) -> Callable[[Any], tuple[float, float]]:
    return lambda value: (0.0, 0.0) if value is None else (float(check(value)), 1.0)


def window_sides(window: Window | None) -> tuple[int, ...]:
    """Left and right. An open side becomes a distance that no tensor reaches."""
    sides = window or (None, None)
    return tuple([_OPEN_SIDE if side is None else min(side, _OPEN_SIDE) for side in sides])


_NO_WINDOW = float(_OPEN_SIDE), float(_OPEN_SIDE)


def _window_floats(value: Any) -> tuple[float, ...]:
    return _NO_WINDOW if value is None else (*map(float, window_sides(checked_window(value))),)


def _seed_floats(value: Any) -> tuple[float, float]:
    """Its low and high halves; -1 if there is none."""
    if (seed := checked_seed(value)) is None:
        return -1.0, -1.0
    high, low = divmod(seed, 2**32)
    return float(low), float(high)


SCALARS: dict[str, Callable[[Any], tuple[float, ...]]] = {
    "scale": _optional_float(checked_scale),
    "causal": lambda value: (1.0,) if checks.flag("causal", value) else (0.0,),
    "window": _window_floats,
    "query_offset": _optional_float(checked_query_offset),
    "softcap": lambda value: (0.0,) if value is None else (checks.positive("softcap", value),),
    "dropout": lambda value: (checked_dropout(value),),
    "seed": _seed_floats,
}
"""The options that kernels read on each run, as floats. One that may be None has two: its value,
and whether it was given."""
