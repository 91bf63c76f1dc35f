"""Copies that convert exactly, or not at all."""

from prim.desc.data_type import DataType
from prim.impl.jit.frame import Frame
from prim.impl.jit.kernel import Kernel
from prim.impl.rows.base import Rows
from prim.impl.rows.geometry import ROW_STRIDE, SLOT, STEP
from prim.impl.rows.kernel import row_kernel
from prim.impl.rows.layout import LINE_BYTES, Passes
from prim.impl.rows.records import plane_offsets, record
from prim.impl.rows.staging import Transposer
from prim.impl.simd.stream import Result, Stream
from prim.impl.simd.stream_plan import StreamLayout
from prim.impl.vector.control import loop, spans, when
from prim.impl.vector.convert import recast
from prim.impl.vector.value import as_value, minimum

BLOCK_SIDE = 64
_PREFETCH_BYTES = 2048


@Kernel
def convert(frame: Frame, layout: StreamLayout) -> None:
    """For tensors that are contiguous along the same dimension, or along none."""
    stream = Stream(frame, layout, 2, _PREFETCH_BYTES)
    (src_type,) = layout.sources

    def start_row() -> Result:
        src = stream.row(1, src_type)
        return lambda piece: recast(piece.read(src), src_type, layout.dst, stream.vector.element)

    stream.run(start_row)


@row_kernel(lambda _: Passes(cost=0.5, strip=2), keeps_subnormals=True)
def transpose(rows: Rows, _: None) -> None:
    """For tensors that are contiguous along different dimensions."""
    types = rows.tensors["src"].data_type, rows.tensors["dst"].data_type
    rows.each(lambda at: at.write("dst", recast(at.read("src"), *types, rows.vector.element)))


@Kernel
def transpose_directly(frame: Frame, data_type: DataType, real: DataType, inward: bool) -> None:
    """As `transpose` without a conversion, which needs no tile between the two tensors.

    One is contiguous across the rows and the other along them; `inward` if dst is the first. A task
    is a block of `block_rows` rows and `block_length` elements.
    """
    vector = frame.vector(real)
    dst, src = (record(frame, place) for place in range(2))
    records = [dst, src] if inward else [src, dst]
    pitch = records[0][STEP]
    row_stride = records[1][ROW_STRIDE]
    rows = frame.integer("rows")
    length = frame.integer("length")
    block_rows = frame.integer("block_rows")
    block_length = frame.integer("block_length")
    row_blocks = (rows + block_rows - 1) // block_rows
    blocks = row_blocks * ((length + block_length - 1) // block_length)
    for plane, first, last in spans(frame.first, frame.last, blocks):
        across, along = (
            frame.array(each[SLOT], data_type, vector) + offset
            for each, offset in zip(records, plane_offsets(frame, plane, records), strict=True)
        )
        for block in loop(first, last):
            top = block % row_blocks * block_rows
            left = block // row_blocks * block_length
            next_top = (block + 1) % row_blocks * block_rows
            next_left = (block + 1) // row_blocks * block_length
            for done in loop(0, minimum(block_rows, rows - top), vector.lanes):
                # The next block lies in more runs than the CPU's own prefetcher can follow.
                with when(frame.integer("prefetches") != 0):
                    for run in loop(done, done + vector.lanes):
                        for line in range(0, BLOCK_SIDE, LINE_BYTES // data_type.itemsize):
                            along.prefetch((next_top + run) * row_stride + next_left + line, 2)
                            across.prefetch((next_left + run) * pitch + next_top + line, 2)
                row = minimum(top + done, rows - vector.lanes)  # the last vector may overlap
                Transposer(
                    along + (row * row_stride + left),
                    row_stride,
                    as_value(1),
                    across + (left * pitch + row),
                    pitch,
                    inward,
                ).move(as_value(vector.lanes), minimum(block_length, length - left))
