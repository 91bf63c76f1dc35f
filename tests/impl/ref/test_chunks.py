"""The reference works a bounded chunk at a time."""

import tracemalloc

import numpy as np
import oracle
import pytest
from helpers import assert_close, execute, logits, slow

import prim
from prim import Memory, MemoryDesc
from prim.impl.ref import chunks


@pytest.mark.parametrize("dims", [(2000, 1000), (1, 2_000_000), (1_000_000, 2)])
@pytest.mark.parametrize("layout", ["ab", slow("aB16b")])
def test_temporaries_do_not_grow_with_the_data(dims, layout):
    md = MemoryDesc(dims, "f32", layout if dims[1] > 2 else "ba")
    labels = MemoryDesc(dims[:1], "s64")
    for desc in (
        prim.SoftmaxForward(md, causal=True),
        prim.SoftmaxBackward(md),
        prim.LogSumExp(md),
        prim.SoftmaxLossForward(md, labels, diff_src="any", label_smoothing=0.1),
        prim.SoftmaxLossBackward(labels, src=md),
        prim.Sum([md, md]),
        prim.Reorder(md, md.dense("s64")),
    ):
        pd = prim.Engine().primitive_desc(desc, impl="ref")
        arguments = {
            name: list(map(Memory, each)) if isinstance(each, tuple) else Memory(each)
            for name, each in {**pd.inputs, **pd.outputs}.items()
        }
        tracemalloc.start()
        prim.Primitive(pd).execute(**arguments)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < md.nbytes, desc


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("most", [5, 40])
def test_chunks_that_cut_rows_and_blocks(monkeypatch, only, axis, most):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", most)
    x = logits((7, 19, 3))
    labels = np.random.default_rng(0).integers(0, x.shape[axis], np.delete(x.shape, axis))
    weight = np.abs(logits(x.shape[axis], seed=1))
    desc = prim.SoftmaxLossForward(
        MemoryDesc(x.shape, "f32", "aBc4b"),
        MemoryDesc.of(labels),
        weight=MemoryDesc.of(weight),
        dst="any",
        diff_src="any",
        axis=axis,
        label_smoothing=0.1,
    )
    with only("ref"):
        got = execute(prim.Engine(), desc, src=x, labels=labels, weight=weight)
    loss, gradient = oracle.cross_entropy(x, labels, axis, weight, label_smoothing=0.1)
    assert_close(got["loss"].numpy(), loss)
    assert_close(got["dst"].numpy(), oracle.softmax(x, axis))
    assert_close(got["diff_src"].numpy(), gradient, cancelling=0.01)
