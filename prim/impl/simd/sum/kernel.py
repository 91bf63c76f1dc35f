"""The scaled sum. The number of sources and their scales are data, so one kernel serves all."""

from prim.desc.data_type import DataType
from prim.impl.jit.frame import Frame, number
from prim.impl.jit.kernel import Kernel
from prim.impl.rows.records import scratch_slot
from prim.impl.simd.stream import Piece, Stream
from prim.impl.simd.stream_plan import TYPE_CODES, StreamLayout
from prim.impl.vector.control import Var, loop, when
from prim.impl.vector.convert import Narrowing, narrow
from prim.impl.vector.value import Operand, Value

_PREFETCH_BYTES = 256  # many sources share the cache


@Kernel
def scaled_sum(frame: Frame, layout: StreamLayout) -> None:
    tensors = frame.integer("tensors")
    stream = Stream(frame, layout, tensors, _PREFETCH_BYTES)
    scales = scratch_slot(frame, frame.worker, "factors", 0, layout.real, stream.vector)
    for tensor in loop(1, tensors):
        scales[tensor] = number(frame, "scales", tensor - 1)
    rounding = Narrowing.FROM_BF16 if layout.sources == (DataType.bf16,) else Narrowing.MAY_FLUSH

    def source(piece: Piece, tensor: Operand) -> Value:
        if len(layout.sources) == 1:
            return piece.load(stream.row(tensor, layout.sources[0]))
        x = Var(stream.vector.full(0.0, piece.parts))
        for data_type in layout.sources:
            with when(frame.table("types")[tensor] == TYPE_CODES[data_type]):
                x.value = piece.load(stream.row(tensor, data_type))
        return x.value

    def result(piece: Piece) -> Value:
        # No FMA: separate roundings give the same bits on every tier, and memory sets the pace.
        total = Var(source(piece, 1) * scales[1])
        for tensor in loop(2, tensors):
            total.value += source(piece, tensor) * scales[tensor]
        return narrow(total.value, layout.dst, rounding)

    stream.run(lambda: result)
