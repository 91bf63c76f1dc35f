"""Walks the rows along an axis in any layout, so that an op's kernel states only its maths."""

from prim.desc.data_type import DataType
from prim.impl.jit.frame import Frame
from prim.impl.simd.row_plan import RowLayout
from prim.impl.simd.rows.across import Across
from prim.impl.simd.rows.along import Along
from prim.impl.simd.rows.base import Patch, Rows, Step

__all__ = ["Patch", "Rows", "Step", "walk"]


def walk(frame: Frame, layout: RowLayout, *, keep_subnormals: bool = False) -> Rows:
    if layout.real is DataType.f32 and not keep_subnormals:
        frame.flush_subnormals()
    return (Along if layout.along else Across)(frame, layout)
