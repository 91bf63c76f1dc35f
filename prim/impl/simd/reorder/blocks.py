"""A transpose that keeps the data type, block by block."""

from typing import NamedTuple

from prim.codegen.compiler.frame import Frame
from prim.codegen.compiler.kernel import Kernel
from prim.codegen.planning.geometry import ROW_STRIDE, SLOT, STEP
from prim.codegen.planning.records import plane_offsets, record, scratch_slot
from prim.codegen.rows.staging import Transposer
from prim.codegen.vector.control import loop, spans, when
from prim.codegen.vector.pointer import Pointer, fence
from prim.codegen.vector.value import Value, ValueLike, as_value, minimum, where
from prim.desc.data_type import DataType
from prim.engine.tiers import LINE_BYTES

SIDE = 64


class _Block(NamedTuple):
    top: Value
    left: Value
    rows: Value
    length: Value


class _Matrix(NamedTuple):
    """Contiguous runs of elements."""

    first: Pointer
    stride: Value

    def at(self, run: ValueLike, index: ValueLike) -> Pointer:
        return self.first + (run * self.stride + index)

    def prefetch(self, run: ValueLike, index: ValueLike) -> None:
        self.at(run, index).prefetch(level=2, count=SIDE)


@Kernel
def transpose(frame: Frame, data_type: DataType, real: DataType, inward: bool) -> None:
    """One tensor is contiguous across the rows and the other along them.

    `inward` means that dst is the one that is contiguous across them. A task is a block.
    """
    vector = frame.vector(real)
    dst, src = (record(frame, place) for place in range(2))
    records = [dst, src] if inward else [src, dst]
    strides = records[0][STEP], records[1][ROW_STRIDE]
    tile = scratch_slot(frame, frame.worker, "tile", 0, data_type, vector)
    for plane, first, last in spans(frame.first, frame.last, frame.integer("blocks")):
        offsets = plane_offsets(frame, plane, records)
        across, along = (
            _Matrix(frame.array(each[SLOT], data_type, vector) + offset, stride)
            for each, offset, stride in zip(records, offsets, strides, strict=True)
        )
        streams = (frame.integer("streams") != 0) & (across.first.as_integer() % LINE_BYTES == 0)
        for number in loop(first, last):
            block = _block(frame, number)
            following = _block(frame, number + 1)
            corner = across.at(block.left, block.top)
            # The tile gathers a line that is streamed, or that would not stay in the cache.
            gathers = streams | (frame.integer("collides") != 0)
            address = where(gathers, tile.as_integer(), corner.as_integer())
            pitch = where(gathers, SIDE, across.stride)
            for done in loop(0, block.rows, vector.lanes):
                # The next block lies in more runs than the CPU's own prefetcher can follow.
                with when(frame.integer("prefetches") != 0):
                    for run in loop(done, done + vector.lanes):
                        along.prefetch(following.top + run, following.left)
                        with when(~streams):
                            across.prefetch(following.left + run, following.top)
                row = minimum(done, block.rows - vector.lanes)  # the last vector may overlap
                Transposer(
                    along.at(block.top + row, block.left),
                    along.stride,
                    as_value(1),
                    Pointer.at(address, data_type, vector) + row,
                    pitch,
                    inward,
                ).move(as_value(vector.lanes), block.length)
            for streaming, is_chosen in ((True, streams), (False, gathers & ~streams)):
                with when(is_chosen):
                    _copy(_Matrix(tile, pitch), _Matrix(corner, across.stride), block, streaming)
    with when(frame.integer("streams") != 0):
        fence()


def _block(frame: Frame, number: Value) -> _Block:
    rows = frame.integer("rows")
    block_rows = frame.integer("block_rows")
    block_length = frame.integer("block_length")
    row_blocks = (rows + block_rows - 1) // block_rows
    top = number % row_blocks * block_rows
    left = number // row_blocks * block_length
    length = minimum(block_length, frame.integer("length") - left)
    return _Block(top, left, minimum(block_rows, rows - top), length)


def _copy(tile: _Matrix, target: _Matrix, block: _Block, streaming: bool) -> None:
    line = LINE_BYTES // tile.first.data_type.itemsize
    for run in loop(0, block.length):
        for index in loop(0, block.rows, line):
            target.at(run, index).write(0, tile.at(run, index).read(0, line), streaming=streaming)
