"""The queries that ops along one axis share."""

import math
from typing import Any

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import Dims, without_axis
from prim.desc.pd_state import members
from prim.desc.primitive_desc import Op, PrimitiveDesc

FORWARD_KINDS = ("forward_training", "forward_inference")


def checked_prop_kind(value: Any) -> str:
    return checks.choice("prop_kind", value, FORWARD_KINDS)


class AxisPrimitiveDesc(PrimitiveDesc[Op]):
    """The pd of an op that works on the rows along `axis` of its data.

    The data is `src`; without one it is the input `dst`, or else the first input.

    It is made as any PrimitiveDesc is, from the `op_desc`, the `attr` and the `engine`.
    """

    @property
    def _data(self) -> MemoryDesc:
        inputs = self._state.inputs
        return members(inputs.get("src") or inputs.get("dst") or next(iter(inputs.values())))[0]

    @property
    def axis(self) -> int:
        """The dimension that the rows run along, counted from the front."""
        return self._op_desc.axis  # type: ignore[attr-defined]

    @property
    def ndims(self) -> int:
        """The rank of the data."""
        return self._data.ndims

    @property
    def outer_size(self) -> int:
        """The product of the dims before the axis."""
        return math.prod(self._data.dims[: self.axis])

    @property
    def axis_size(self) -> int:
        """The length of a row."""
        return self._data.dims[self.axis]

    @property
    def inner_size(self) -> int:
        """The product of the dims after the axis."""
        return math.prod(self._data.dims[self.axis + 1 :])

    @property
    def outer_stride(self) -> int:
        """The stride of the dimension just before the axis; 1 if there is none."""
        return self._data.strides[self.axis - 1] if self.axis else 1

    @property
    def prop_kind(self) -> str:
        """One of "forward_training", "forward_inference" and "backward"."""
        return getattr(self._op_desc, "prop_kind", "backward")

    @property
    def is_fwd(self) -> bool:
        """Whether this is a forward pass."""
        return self.prop_kind in FORWARD_KINDS

    @property
    def MB(self) -> int:
        """The minibatch: the first extent."""
        return self._data.dims[0]

    @property
    def C(self) -> int:
        """The channels: the second extent, or 1 at rank 1."""
        return self._extent(1, from_rank=2)

    @property
    def D(self) -> int:
        """The depth: the third extent from the end, or 1 below rank 5."""
        return self._extent(-3, from_rank=5)

    @property
    def H(self) -> int:
        """The height: the second extent from the end, or 1 below rank 4."""
        return self._extent(-2, from_rank=4)

    @property
    def W(self) -> int:
        """The width: the last extent, or 1 below rank 3."""
        return self._extent(-1, from_rank=3)

    def _extent(self, dim: int, from_rank: int) -> int:
        return self._data.dims[dim] if self.ndims >= from_rank else 1

    def _check_forward(self, hint: Any, expected: type, fields: tuple[str, ...]) -> None:
        if not isinstance(hint, AxisPrimitiveDesc) or not isinstance(hint.op_desc, expected):
            raise InvalidArguments(f"hint: expected the pd of a {expected.__name__}, got {hint!r}")
        _check_same("dims", self._data.dims, hint._data.dims)
        for name in fields:
            _check_same(name, getattr(self.op_desc, name), getattr(hint.op_desc, name))


def _check_same(name: str, own: Any, hinted: Any) -> None:
    if own != hinted:
        raise InvalidArguments(f"hint: expected {name} {own!r}, got {hinted!r}")


class LogitsPrimitiveDesc(AxisPrimitiveDesc[Op]):
    """The pd of an op on the logits `src` that has no backward op of its own."""

    src_md: MemoryDesc

    @property
    def row_dims(self) -> Dims:
        """The dims of the logits without the axis."""
        return without_axis(self._op_desc.src.dims, self.axis)  # type: ignore[attr-defined]

    @property
    def prop_kind(self) -> str:
        """It is "forward_training" if the gradient is computed too."""
        return "forward_training" if self.diff_src_md else "forward_inference"
