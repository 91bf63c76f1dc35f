"""The reorder with attributes. It has no FMA, so its bits are the same on every tier."""

from typing import NamedTuple

from prim.codegen.rows.base import Rows, Step
from prim.codegen.rows.kernel import row_kernel
from prim.codegen.rows.layout import Passes
from prim.codegen.vector.convert import Narrowing, round_even, widen
from prim.codegen.vector.emitter import F64
from prim.codegen.vector.value import Value, maximum, minimum
from prim.desc.data_type import LARGEST_FP8, DataType


class Options(NamedTuple):
    saturates: bool


@row_kernel(lambda _: Passes(cost=0.3, strip=2), keeps_subnormals=True)
def quantize(rows: Rows, options: Options) -> None:
    """A step runs only if its operand is given. The tensor "old" is what dst held before."""
    tensors = rows.tensors
    dst_type = tensors["dst"].data_type

    def exact(at: Step, name: str, beside: DataType) -> Value:
        """A tensor's values, in f64 if they are to meet integers too wide for f32."""
        element = F64 if beside.itemsize > 1 else rows.vector.element
        return widen(at.read(name), tensors[name].data_type, element)

    def visit(at: Step) -> None:
        if "src_zero_point" in tensors:
            src_type = tensors["src"].data_type
            shifted = exact(at, "src", src_type) - exact(at, "src_zero_point", src_type)
            x = shifted.to(rows.vector.element)
        else:
            x = at.load("src")
        if "src_scale" in tensors:
            x *= at.load("src_scale")
        if "old" in tensors:
            x += at.load("old") * rows.frame.real("accumulation")
        if "dst_scale" in tensors:
            x /= at.load("dst_scale")
        if "dst_zero_point" in tensors:
            zero_point = exact(at, "dst_zero_point", dst_type)
            x = round_even(x).to(zero_point.element) + zero_point
        if options.saturates and dst_type in LARGEST_FP8:
            x = minimum(LARGEST_FP8[dst_type], maximum(-LARGEST_FP8[dst_type], x))
        at.store("dst", x, Narrowing.EXACT)

    rows.each(visit)
