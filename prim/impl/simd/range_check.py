"""The stage that checks a per-row option before anything is written."""

from prim.codegen.compiler.frame import Frame
from prim.codegen.compiler.kernel import Kernel
from prim.codegen.planning.geometry import ROW_STRIDE, SLOT, STEP
from prim.codegen.planning.records import plane_offsets, record
from prim.codegen.vector.control import loop, when
from prim.codegen.vector.pointer import VectorType
from prim.desc.data_type import DataType


@Kernel
def check_range(frame: Frame, data_type: DataType) -> None:
    """Fails unless each value lies from `low` to `high`, or is `also`."""
    tensor = record(frame, 0)
    values = frame.array(tensor[SLOT], data_type, VectorType(DataType.f64, 0))
    for plane in loop(0, frame.integer("planes")):
        (offset,) = plane_offsets(frame, plane, [tensor])
        for row in loop(0, frame.integer("rows")):
            for index in loop(0, frame.integer("length")):
                value = values[offset + row * tensor[ROW_STRIDE] + index * tensor[STEP]]
                is_inside = (value >= frame.real("low")) & (value <= frame.real("high"))
                with when(~is_inside & (value != frame.real("also")), likely=False):
                    frame.stop(failed=True)
