"""The errors for what a row function may not do."""

from collections.abc import Callable
from typing import Any, NoReturn

from prim.desc.errors import InvalidArguments

_ALLOWED = (
    "a row function may use arithmetic, comparisons, most of NumPy's elementwise functions, and "
    "reductions of the whole row: see help(prim.rowwise)"
)


def refuse(what: str, advice: str = _ALLOWED) -> NoReturn:
    raise InvalidArguments(f"rowwise: {what} is not supported; {advice}")


def refusing(what: str, advice: str = _ALLOWED) -> Callable[..., Any]:
    return lambda *_, **__: refuse(what, advice)
