"""The loop over a run of elements, with its tail."""

from collections.abc import Iterator

from prim.codegen.vector.control import loop, when
from prim.codegen.vector.emitter import I64
from prim.codegen.vector.pointer import VectorType
from prim.codegen.vector.value import Value, ValueLike, as_scalar, maximum


def sweep(vector: VectorType, length: ValueLike) -> Iterator[tuple[Value, Value | None]]:
    """Yield (index, count) to pass to `load` and `store`, covering `length` elements.

    The body is emitted twice: for the whole vectors, with count None, and for the rest.

    `vector` gives the lanes of one step.
    """
    length = maximum(as_scalar("length", length).to(I64), 0)
    rest = length % vector.lanes
    whole = length - rest
    for index in loop(0, whole, vector.lanes):
        yield index, None
    with when(rest > 0):
        yield whole, rest
