"""Attention's score and mask functions, traced."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from prim.desc.errors import InvalidArguments
from prim.desc.float_mode import default_float_mode
from prim.desc.ops.rowwise.indexing import IndexGraph
from prim.desc.ops.rowwise.program import Program
from prim.desc.ops.rowwise.tables import with_tables

MODIFIERS = "score_mod", "mask_mod"
"""The descriptors' fields. A pd's `tables` are those of the first, and then of the second."""
INDICES = "batch", "head", "query", "key"


@attrs.frozen(cache_hash=True)
class Modifier:
    """Two functions with the same trace are equal, whatever their tables hold."""

    program: Program
    table_count: int
    function: Any = attrs.field(default=None, eq=False)
    tables: tuple[Any, ...] = attrs.field(default=(), eq=False)

    def bare(self) -> "Modifier":
        """Without what a cache should not keep alive."""
        return Modifier(self.program, self.table_count)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", "function")

    def __reduce__(self) -> Any:
        raise TypeError("a traced function cannot be pickled; pickle the function itself")


def trace_on_arrays(name: str, function: Any, real: np.dtype) -> Modifier:
    """Of a function that is written in NumPy. `real` is the type of the scores."""
    traced = trace(
        name, with_tables(function) if callable(function) else function, IndexGraph(real)
    )
    return attrs.evolve(traced, function=function, tables=tuple(map(np.asarray, traced.tables)))


def trace(name: str, function: Callable[..., Any], graph: IndexGraph) -> Modifier:
    """`name` is one of MODIFIERS."""
    is_mask = name == "mask_mod"
    if not callable(function):
        parameters = "batch, head, i, j" if is_mask else "score, batch, head, i, j"
        raise InvalidArguments(f"{name}: expected a function of ({parameters}), got {function!r}")
    arguments = [] if is_mask else [graph.score()]
    arguments += map(graph.index, INDICES)
    try:
        with default_float_mode():
            returned = function(*arguments)
        if returned is None or isinstance(returned, tuple | list):
            raise InvalidArguments(f"rowwise: expected it to return one value, got {returned!r}")
        result = graph.symbol(returned)
        if is_mask and not result.node.is_bool:
            raise InvalidArguments("rowwise: expected it to return a boolean, such as j <= i")
        program = graph.program(result if is_mask else graph.as_real(result))
    except InvalidArguments as error:
        raise InvalidArguments(str(error).replace("rowwise:", f"{name}:", 1)) from error
    return Modifier(program, len(graph.tables), function, tuple(graph.tables))
