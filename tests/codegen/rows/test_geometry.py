import itertools

import numpy as np
import pytest

from prim import Memory, MemoryDesc, Unimplemented
from prim.codegen.planning.geometry import Loop, boxes, operand


def operands(*mds):
    return [operand(f"tensor{slot}", md, slot, mds[0].dims) for slot, md in enumerate(mds)]


def test_loops_merge_where_every_tensor_allows():
    dense = MemoryDesc((2, 3, 4), "f32")
    assert boxes(dense.dims, operands(dense, dense))[0].loops == [Loop(24, (1, 1))]
    assert boxes(dense.dims, operands(dense), axis=2)[0].loops == [Loop(6, (4,))]
    (box,) = boxes(dense.dims, operands(dense, MemoryDesc((3, 4), "f32")))
    assert box.loops == [Loop(12, (1, 1)), Loop(2, (12, 0))]


@pytest.mark.parametrize("layouts", [("abc", "cba"), ("aBc4b", "abc"), ("ABc2a8b", "aBc4b")])
def test_boxes_pair_up_each_element_once(layouts):
    values = np.arange(1, 5 * 11 * 3 + 1).reshape(5, 11, 3)
    memories = [Memory(MemoryDesc(values.shape, "s32", layout)) for layout in layouts]
    for memory in memories:
        memory.write(values)
    pairs = []
    for box in boxes(values.shape, operands(*(memory.md for memory in memories))):
        for index in itertools.product(*(range(loop.size) for loop in box.loops)):
            places = np.add(box.offsets, np.dot(index, [loop.strides for loop in box.loops]))
            pairs.append([int(m.raw()[p]) for m, p in zip(memories, places, strict=True)])
    assert sorted(pairs) == [[value, value] for value in values.ravel()]


def test_blocks_that_do_not_nest_are_declined():
    mds = [MemoryDesc((12,), "f32", tag) for tag in ("A4a", "A6a")]
    with pytest.raises(Unimplemented, match="do not nest"):
        boxes((12,), operands(*mds))
