"""The scaled sum. The number of sources and their scales are data, so one kernel serves all."""

from typing import Any, NamedTuple

from prim.codegen.compiler.frame import Frame, number
from prim.codegen.compiler.kernel import Kernel
from prim.codegen.planning.records import scratch_slot
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.convert import Narrowing, narrow
from prim.codegen.vector.double_double import Pair
from prim.codegen.vector.value import Value, ValueLike
from prim.desc.data_type import DataType
from prim.impl.simd.shared.stream import Piece, Stream
from prim.impl.simd.shared.stream_plan import TYPE_CODES, StreamLayout

_PREFETCH_BYTES = 256  # short, because many sources share the cache


class _Floats(NamedTuple):
    """A term or a total in the arithmetic type, with the interface of a `Pair`."""

    value: Value

    def times(self, factor: Value) -> "_Floats":
        return _Floats(self.value * factor)

    def plus(self, other: "_Floats") -> "_Floats":
        # No FMA: separate roundings give the same bits on every tier, and memory sets the pace.
        return _Floats(self.value + other.value)


class _Variable:
    """A `Var` for each part of a term."""

    def __init__(self, first: Any) -> None:
        self._kind = type(first)
        self._parts = [Var(part) for part in first]

    def get(self) -> Any:
        return self._kind(*[part.value for part in self._parts])

    def set(self, term: Any) -> None:
        for part, value in zip(self._parts, term, strict=True):
            part.value = value


@Kernel
def scaled_sum(frame: Frame, layout: StreamLayout) -> None:
    tensors = frame.integer("tensors")
    stream = Stream(frame, layout, tensors, _PREFETCH_BYTES)
    scales = scratch_slot(frame, frame.worker, "factors", 0, layout.real, stream.vector)
    for tensor in loop(1, tensors):
        scales[tensor] = number(frame, "scales", tensor - 1)
    rounding = Narrowing.FROM_BF16 if layout.sources == (DataType.bf16,) else Narrowing.MAY_FLUSH
    needs_pairs = DataType.s64 in (*layout.sources, layout.dst)

    def load(piece: Piece, tensor: ValueLike, data_type: DataType) -> Pair | _Floats:
        row = stream.row(tensor, data_type)
        return Pair.of(piece.read(row), data_type) if needs_pairs else _Floats(piece.load(row))

    def term(piece: Piece, tensor: ValueLike) -> Any:
        if len(layout.sources) == 1:
            return load(piece, tensor, layout.sources[0]).times(scales[tensor])
        zero = stream.vector.full(0.0, piece.parts)
        x = _Variable(Pair(zero, zero) if needs_pairs else _Floats(zero))
        for data_type in layout.sources:
            with when(frame.table("types")[tensor] == TYPE_CODES[data_type]):
                x.set(load(piece, tensor, data_type))
        return x.get().times(scales[tensor])

    def result(piece: Piece) -> Value:
        total = _Variable(term(piece, 1))
        for tensor in loop(2, tensors):
            total.set(total.get().plus(term(piece, tensor)))
        if needs_pairs:
            return total.get().stored_as(layout.dst)
        return narrow(total.get().value, layout.dst, rounding)

    stream.run(lambda: result)
