"""Sum and reorder."""

from collections.abc import Callable

from prim.desc.data_type import DataType
from prim.impl.jit.frame import WORD, Frame
from prim.impl.jit.kernel import Kernel
from prim.impl.simd.elementwise import CHUNK, TYPE_CODES, StreamLayout
from prim.impl.simd.geometry import ROW_STRIDE, SLOT, STEP
from prim.impl.simd.row_plan import UNROLL, RowLayout
from prim.impl.simd.rows import Step, walk
from prim.impl.simd.rows.records import plane_offsets, record, scratch_area
from prim.impl.vector.control import Var, loop, spans, when
from prim.impl.vector.convert import Narrowing, narrow
from prim.impl.vector.pointer import Pointer, fence
from prim.impl.vector.sweep import sweep
from prim.impl.vector.value import Value, minimum, where

Load = Callable[[Pointer], Value]


@Kernel
def transpose(frame: Frame, layout: RowLayout) -> None:
    """A reorder whose tensors are contiguous along different dimensions."""
    rows = walk(frame, layout, keep_subnormals=True)

    def move(at: Step) -> None:
        if rows.tensors["src"].data_type is rows.tensors["dst"].data_type:
            at.write("dst", at.read("src"))
        else:
            at.store("dst", at.load("src"), Narrowing.EXACT)

    for _ in rows:
        rows.each(move)


@Kernel
def stream(frame: Frame, layout: StreamLayout) -> None:
    """One pass over dst: a scaled sum of the sources, or the one source converted."""
    _Stream(frame, layout).run()


class _Stream:
    """Record 0 is dst and the sources follow. Their number is data, so any number will do."""

    def __init__(self, frame: Frame, layout: StreamLayout) -> None:
        self.frame = frame
        self.layout = layout
        self.vector = frame.vector(layout.real)
        self.tensors = frame.integer("tensors") if layout.is_sum else 2
        area = scratch_area(frame, frame.worker, WORD).cast(DataType.s64)
        self.planes = area
        self.rows = area + self.tensors
        self.copies = not layout.is_sum and layout.sources == (layout.dst,)
        self.narrowing = Narrowing.EXACT
        if layout.is_sum:
            only_bf16 = layout.sources == (DataType.bf16,)
            self.narrowing = Narrowing.FROM_BF16 if only_bf16 else Narrowing.MAY_FLUSH

    def run(self) -> None:
        frame = self.frame
        length = self.frame.integer("length")
        sizes = self.frame.table("bytes")
        chunks = (length + CHUNK - 1) // CHUNK
        for plane, first, last in spans(frame.first, frame.last, frame.integer("rows") * chunks):
            for number in loop(0, self.tensors):
                each = record(frame, number)
                (offset,) = plane_offsets(frame, plane, [each])
                data = frame.array(each[SLOT], DataType.u8, WORD)
                self.planes[number] = (data + offset * sizes[number]).as_integer()
            for row, start, stop in spans(first, last, chunks):
                for number in loop(0, self.tensors):
                    moved = row * record(frame, number)[ROW_STRIDE] * sizes[number]
                    self.rows[number] = self.planes[number] + moved
                self._row(start * CHUNK, minimum(stop * CHUNK, length))
        if self.layout.streaming:
            fence()

    def _row(self, start: Value, stop: Value) -> None:
        dst = self._pointer(0, self.layout.dst)
        lanes = self.vector.lanes
        first = None if self.layout.is_sum else self._pointer(1, self.layout.sources[0])
        parts = 1 if self.layout.strided else UNROLL
        distance = 256 if self.layout.is_sum else 2048  # many sources share the cache
        head = start
        end = stop
        if self.layout.streaming:
            size = dst.data_type.itemsize
            gap = -(dst + start).as_integer() & 63
            head = minimum(start + gap // size, stop)
            end = where(gap % size == 0, stop, head)  # else no element is ever aligned
            self._edge(dst, first, start, head)
        tail = head + ((end - head) & -(parts * lanes))
        for index in loop(head, tail, parts * lanes):

            def load(source: Pointer) -> Value:
                size = source.data_type.itemsize
                for ahead in range(0, 0 if self.layout.strided else parts * lanes * size, 64):
                    source.prefetch(index + (distance + ahead) // size)
                if self.copies:
                    return Value.join(source.read(index + k * lanes, lanes) for k in range(parts))
                return source.load(index, parts=parts)

            x = self._result(first, load)
            stored = x if self.copies else narrow(x, dst.data_type, self.narrowing)
            dst.write(index, stored, streaming=self.layout.streaming)
        self._edge(dst, first, tail, stop)

    def _edge(self, dst: Pointer, first: Pointer | None, start: Value, stop: Value) -> None:
        for offset, count in sweep(self.vector, stop - start):
            index = start + offset
            if self.copies:
                assert first is not None
                dst.write(index, first.read(index, self.vector.lanes, count), count)
            else:
                x = self._result(first, lambda source: source.load(index, count))
                dst.store(index, x, count, narrowing=self.narrowing)

    def _pointer(self, number: Value | int, data_type: DataType) -> Pointer:
        pointer = Pointer.at(self.rows[number], data_type, self.vector)
        return pointer.every(record(self.frame, number)[STEP]) if self.layout.strided else pointer

    def _result(self, only: Pointer | None, load: Load) -> Value:
        if only is not None:
            return load(only)
        # No FMA: separate roundings give the same bits on every tier, and memory sets the pace.
        total = Var(self._term(1, load))
        for number in loop(2, self.tensors):
            total.value += self._term(number, load)
        return total.value

    def _term(self, number: Value | int, load: Load) -> Value:
        scale = (
            self.frame.table("scales")
            .cast(self.layout.real, self.vector)
            .every(8 // self.layout.real.itemsize)[number]
        )
        usual, *others = self.layout.sources
        if not others:
            return load(self._pointer(number, usual)) * scale
        code = self.frame.table("types")[number]
        x = None
        for data_type in self.layout.sources:
            with when(code == TYPE_CODES[data_type]):
                loaded = load(self._pointer(number, data_type))
                x = x or Var(loaded)
                x.value = loaded
        assert x is not None
        return x.value * scale
