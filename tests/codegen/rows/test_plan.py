"""Which walk a problem gets, and that the rarer walks are right."""

import numpy as np
import oracle
import pytest
from helpers import assert_close, execute, logits, stages_of
from numpy.testing import assert_array_equal

import prim
from prim import MemoryDesc
from prim.codegen.planning.tensors import Access
from prim.codegen.rows.layout import Keep, Walk


def stages(desc, threads=1):
    return stages_of(prim.Engine(max_isa="portable", threads=threads).primitive_desc(desc))


@pytest.mark.parametrize(
    ("dims", "layout", "axis", "walk", "access", "keep"),
    [
        ((64, 1000), "ab", 1, Walk.ALONG, Access.UNIT, Keep.OUTPUT),
        ((64, 10), "ab", 1, Walk.ACROSS, Access.STAGED, Keep.SCRATCH),
        ((1000, 64), "ab", 0, Walk.ACROSS, Access.UNIT, Keep.SCRATCH),
        ((10**5, 64), "ab", 0, Walk.ACROSS, Access.UNIT, Keep.NOWHERE),
        ((1000, 2), "ab", 0, Walk.ALONG, Access.STRIDED, Keep.SCRATCH),
        ((2, 64, 50), "aBc16b", 1, Walk.ACROSS, Access.STAGED, Keep.SCRATCH),
        ((1, 10**7), "aB16b", 1, Walk.ALONG, Access.UNIT, Keep.OUTPUT),
        ((1, 10**6, 5), "aBc16b", 1, Walk.ALONG, Access.SEGMENTED, Keep.NOWHERE),
    ],
)
def test_the_walk(dims, layout, axis, walk, access, keep):
    (stage,) = stages(prim.SoftmaxForward(MemoryDesc(dims, "f32", layout), axis=axis))
    plan = stage.options[0]
    assert (plan.walk, plan.tensors[0].access, plan.keep) == (walk, access, keep)


@pytest.mark.parametrize("dims", [(1, 10**7), (1, 10**6, 3), (1, 10**6, 40), (1, 50000, 1, 1)])
def test_scratch_is_less_than_the_data(engine, dims):
    md = MemoryDesc(dims, "f32", "aBcd"[: len(dims)] + "16b")
    pd = engine.primitive_desc(prim.SoftmaxForward(md, axis=1), impl="simd")
    assert pd.scratch_bytes < md.nbytes / 2


def test_a_pd_compiles_nothing():
    before = prim.cache_info()
    prim.Engine().primitive_desc(prim.LogSumExp(MemoryDesc((3, 999), "s8", "ba")), impl="simd")
    assert prim.cache_info() == before


def test_a_long_blocked_axis(simd):
    x = logits((1, 70001, 9))
    desc = prim.SoftmaxForward(MemoryDesc(x.shape, "f32", "aBc16b"), axis=1)
    assert stages_of(simd.primitive_desc(desc))[0].options[0].tensors[0].access is Access.SEGMENTED
    assert_close(execute(simd, desc, src=x)["dst"].numpy(), oracle.softmax(x, 1))


@pytest.mark.parametrize(("shape", "axis"), [((1, 200003), 1), ((20011, 16), 0)])
def test_threads_share_a_long_row_or_a_long_strided_axis(engine, shape, axis):
    x = logits(shape)
    rows = np.delete(shape, axis)
    loss = prim.SoftmaxLossForward(MemoryDesc.of(x), MemoryDesc(rows, "s64"), axis=axis)
    assert max(stage.workers for stage in stages_of(engine.primitive_desc(loss))) == 3
    for label in (0, shape[axis] // 2, shape[axis] - 1, -100):
        labels = np.full(rows, label)
        results = []
        for threads in (1, 3):
            with prim.using(prim.Engine(max_isa=engine.isa, threads=threads)):
                copy = x.copy()
                results.append(prim.cross_entropy_with_grad(copy, labels, axis=axis, out=copy))
        for alone, shared in zip(*results, strict=True):
            assert_array_equal(alone, shared)
        if label >= 0:
            for got, exact in zip(results[1], oracle.cross_entropy(x, labels, axis), strict=True):
                assert_close(got, exact)
