"""The queries that ops along one axis share."""

import math
from typing import Any

from prim.desc.errors import InvalidArguments
from prim.desc.memory_desc import MemoryDesc
from prim.desc.primitive_desc import Op, PrimitiveDesc

FORWARD_KINDS = ("forward_training", "forward_inference")


class AxisPrimitiveDesc(PrimitiveDesc[Op]):
    """The pd of an op that works on the rows along `axis` of its first input."""

    @property
    def _data(self) -> MemoryDesc:
        return self.src_md or self.dst_md

    @property
    def axis(self) -> int:
        return self._op_desc.axis  # type: ignore[attr-defined]

    @property
    def ndims(self) -> int:
        return self._data.ndims

    @property
    def outer_size(self) -> int:
        return math.prod(self._data.dims[: self.axis])

    @property
    def axis_size(self) -> int:
        return self._data.dims[self.axis]

    @property
    def inner_size(self) -> int:
        return math.prod(self._data.dims[self.axis + 1 :])

    @property
    def outer_stride(self) -> int:
        return self._data.strides[self.axis - 1] if self.axis else 1

    @property
    def prop_kind(self) -> str:
        return getattr(self._op_desc, "prop_kind", "backward")

    @property
    def is_fwd(self) -> bool:
        return self.prop_kind in FORWARD_KINDS

    @property
    def MB(self) -> int:
        return self._data.dims[0]

    @property
    def C(self) -> int:
        return self._extent(1, from_rank=2)

    @property
    def D(self) -> int:
        return self._extent(-3, from_rank=5)

    @property
    def H(self) -> int:
        return self._extent(-2, from_rank=4)

    @property
    def W(self) -> int:
        return self._extent(-1, from_rank=3)

    def _extent(self, dim: int, from_rank: int) -> int:
        return self._data.dims[dim] if self.ndims >= from_rank else 1

    def _check_forward(self, hint: Any, expected: type, fields: tuple[str, ...]) -> None:
        if not isinstance(hint, AxisPrimitiveDesc) or not isinstance(hint.op_desc, expected):
            raise InvalidArguments(f"hint: expected the pd of a {expected.__name__}, got {hint!r}")
        pairs = {
            name: (getattr(self.op_desc, name), getattr(hint.op_desc, name)) for name in fields
        }
        for name, (own, hinted) in ({"dims": (self._data.dims, hint._data.dims)} | pairs).items():
            if own != hinted:
                raise InvalidArguments(f"hint: expected {name} {own!r}, got {hinted!r}")
