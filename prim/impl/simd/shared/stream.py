"""The walk for an elementwise op: one pass over its tensors, in the order of the output."""

from collections.abc import Callable
from typing import NamedTuple

from prim.codegen.compiler.frame import Frame
from prim.codegen.compiler.native import WORD
from prim.codegen.planning.geometry import ROW_STRIDE, SLOT, STEP
from prim.codegen.planning.records import plane_offsets, record, scratch_slot
from prim.codegen.vector.control import loop, spans
from prim.codegen.vector.convert import widen
from prim.codegen.vector.pointer import Pointer, fence
from prim.codegen.vector.sweep import sweep
from prim.codegen.vector.value import Value, ValueLike, minimum, where
from prim.codegen.vector.widths import UNROLL
from prim.desc.data_type import DataType
from prim.engine.tiers import LINE_BYTES
from prim.impl.simd.shared.stream_plan import StreamLayout


class Piece(NamedTuple):
    """The elements of one step: `parts` whole vectors, or the first `count` lanes of one."""

    position: Value
    parts: int = 1
    lane_count: Value | None = None
    prefetch_bytes: int = 0

    def read(self, source: Pointer) -> Value:
        """As they are stored."""
        lanes = source.vector.lanes
        if self.prefetch_bytes:
            ahead = self.prefetch_bytes // source.data_type.itemsize
            source.prefetch(self.position + ahead, count=self.parts * lanes)
        starts = [self.position + part * lanes for part in range(self.parts)]
        return Value.join(source.read(start, lanes, self.lane_count) for start in starts)

    def load(self, source: Pointer) -> Value:
        """In the arithmetic type."""
        return widen(self.read(source), source.data_type, source.vector.element)


Result = Callable[[Piece], Value]
"""Gives dst's elements, as they are stored."""


class Stream:
    """Tensor 0 is dst and the sources follow. Their number may be a run-time value."""

    def __init__(
        self, frame: Frame, layout: StreamLayout, tensors: ValueLike, prefetch_bytes: int
    ) -> None:
        self.vector = frame.vector(layout.real)
        self._frame = frame
        self._layout = layout
        self._tensors = tensors
        self._prefetch_bytes = 0 if layout.is_strided else prefetch_bytes
        self._plane_starts = scratch_slot(
            frame, frame.worker, "plane_starts", 0, DataType.s64, WORD
        )
        self._row_starts = scratch_slot(frame, frame.worker, "row_starts", 0, DataType.s64, WORD)

    def row(self, tensor: ValueLike, data_type: DataType) -> Pointer:
        """A tensor's part of the present row."""
        start = Pointer.at(self._row_starts[tensor], data_type, self.vector)
        return start.every(record(self._frame, tensor)[STEP]) if self._layout.is_strided else start

    def run(self, start_row: Callable[[], Result]) -> None:
        frame = self._frame
        length = frame.integer("length")
        itemsizes = frame.table("itemsizes")
        chunks = frame.integer("chunks")
        chunk = ((length + chunks - 1) // chunks + 127) & -128
        for plane, first, last in spans(frame.first, frame.last, frame.integer("rows") * chunks):
            for tensor in loop(0, self._tensors):
                (offset,) = plane_offsets(frame, plane, [record(frame, tensor)])
                data = frame.array(record(frame, tensor)[SLOT], DataType.u8, WORD)
                self._plane_starts[tensor] = (data + offset * itemsizes[tensor]).as_integer()
            for row, start, stop in spans(first, last, chunks):
                for tensor in loop(0, self._tensors):
                    moved = row * record(frame, tensor)[ROW_STRIDE] * itemsizes[tensor]
                    self._row_starts[tensor] = self._plane_starts[tensor] + moved
                bounds = minimum(start * chunk, length), minimum(stop * chunk, length)
                self._fill(start_row(), *bounds)
        if self._layout.is_streaming:
            fence()

    def _fill(self, result: Result, start: Value, stop: Value) -> None:
        dst = self.row(0, self._layout.dst)
        parts = 1 if self._layout.is_strided else UNROLL
        stride = parts * self.vector.lanes

        def edge(first: Value, last: Value) -> None:
            for offset, count in sweep(self.vector, last - first):
                dst.write(first + offset, result(Piece(first + offset, lane_count=count)), count)

        head = start
        end = stop
        if self._layout.is_streaming:  # such stores must be aligned
            size = dst.data_type.itemsize
            gap = -(dst + start).as_integer() & (LINE_BYTES - 1)
            head = minimum(start + gap // size, stop)
            end = where(gap % size == 0, stop, head)  # else no element ever is
            edge(start, head)
        tail = head + ((end - head) & -stride)
        for position in loop(head, tail, stride):
            stored = result(Piece(position, parts, prefetch_bytes=self._prefetch_bytes))
            dst.write(position, stored, streaming=self._layout.is_streaming)
        edge(tail, stop)
