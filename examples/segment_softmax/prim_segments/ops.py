"""The descriptors and their pds, which check all that the kernels rely on."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

import prim


class _SegmentsPd(prim.PrimitiveDesc[Any]):
    checked_inputs = ("offsets",)

    def check_values(self, arguments: Mapping[str, np.ndarray]) -> None:
        offsets = arguments["offsets"]
        edges = self.dst_md.dims[0]
        if offsets[0] != 0 or offsets[-1] != edges:
            raise prim.InvalidArguments(
                f"offsets: expected them to run from 0 to {edges}, "
                f"got {offsets[0]} to {offsets[-1]}"
            )
        if (falls := offsets[1:] < offsets[:-1]).any():
            raise prim.InvalidArguments(f"offsets: they fall after the index {falls.argmax()}")


class _ForwardPd(_SegmentsPd):
    def declare(self) -> tuple[dict[str, Any], dict[str, Any]]:
        op = self.op_desc
        return {"src": op.src, "offsets": op.offsets}, {"dst": self.follow(None, op.src)}


class _BackwardPd(_SegmentsPd):
    def declare(self) -> tuple[dict[str, Any], dict[str, Any]]:
        op = self.op_desc
        inputs = {"dst": op.dst, "diff_dst": op.diff_dst, "offsets": op.offsets}
        return inputs, {"diff_src": self.follow(None, op.dst)}


def _check_tensors(name: str, data: prim.MemoryDesc, offsets: prim.MemoryDesc) -> None:
    if not (data.ndims and data.data_type.is_float):
        raise prim.InvalidArguments(f"{name}: expected floats with a dim of edges, got {data}")
    if offsets.ndims != 1 or not offsets.size or offsets.data_type not in ("s32", "s64"):
        raise prim.InvalidArguments(
            f"offsets: expected a vector of one or more s32 or s64, got {offsets}"
        )


@attrs.frozen
class SegmentSoftmax(prim.OpDesc[_ForwardPd]):
    """dst[a:b] = softmax(src[a:b], axis=0), for each two neighbours a and b in `offsets`.

    src has the dims (edges,) or (edges, heads...). The offsets run from 0 to the number of edges
    and never fall, as a CSR matrix's `indptr` does.
    """

    kind = "segment_softmax"
    pd_class = _ForwardPd

    src: prim.MemoryDesc
    offsets: prim.MemoryDesc

    def __attrs_post_init__(self) -> None:
        _check_tensors("src", self.src, self.offsets)


@attrs.frozen
class SegmentSoftmaxBackward(prim.OpDesc[_BackwardPd]):
    """The gradient of the scores, from the forward result `dst` and its gradient `diff_dst`."""

    kind = "segment_softmax_backward"
    pd_class = _BackwardPd

    dst: prim.MemoryDesc
    diff_dst: prim.MemoryDesc
    offsets: prim.MemoryDesc

    def __attrs_post_init__(self) -> None:
        _check_tensors("dst", self.dst, self.offsets)
        if (self.diff_dst.dims, self.diff_dst.data_type) != (self.dst.dims, self.dst.data_type):
            raise prim.InvalidArguments(
                f"diff_dst: expected the dims and the type of {self.dst}, got {self.diff_dst}"
            )
