"""The kernels of a plain reorder: a copy of the bits, or a conversion that is rounded once."""

from prim.codegen.compiler.frame import Frame
from prim.codegen.compiler.kernel import Kernel
from prim.codegen.rows.base import Rows
from prim.codegen.rows.kernel import row_kernel
from prim.codegen.rows.layout import Passes
from prim.codegen.vector.convert import recast
from prim.impl.simd.shared.stream import Result, Stream
from prim.impl.simd.shared.stream_plan import StreamLayout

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
