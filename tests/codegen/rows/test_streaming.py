"""Stores that skip the cache."""

import numpy as np
import oracle
import pytest
from helpers import assert_close, logits, slow, stages_of
from numpy.testing import assert_array_equal

import prim
from prim import MemoryDesc
from prim.codegen.rows.layout import RowLayout

GUARD = 0xA5
# In bytes from the start of a cache line. At 1, no element starts a line.
MISALIGNMENTS = (0, 8, 16, 56, 1)


def streamed(pd):
    layouts = [stage.options[0] for stage in stages_of(pd)]
    return next(layout.streamed for layout in layouts if isinstance(layout, RowLayout))


@pytest.fixture
def everything_is_large(monkeypatch):
    monkeypatch.setattr("prim.codegen.rows.plan_along.STREAMING_BYTES", 0)
    monkeypatch.setattr("prim.impl.simd.reorder.plan.STREAMING_BYTES", 0)
    prim.clear_caches()
    yield
    prim.clear_caches()


def outputs_like(x):
    """An array at each misalignment. The bytes round it must outlast the caller's step."""
    for misalignment in MISALIGNMENTS:
        buffer = prim.Memory(MemoryDesc((x.nbytes + 192,), "u8")).raw()
        buffer[:] = GUARD
        start = 64 + misalignment
        stop = start + x.nbytes
        yield buffer[start:stop].view(x.dtype).reshape(x.shape)
        assert np.all(buffer[:start] == GUARD)
        assert np.all(buffer[stop:] == GUARD)


@pytest.mark.parametrize(
    ("dims", "data_type", "expected"),
    [
        ((10000, 1000), "f32", "dst"),
        ((512, 50257), "f32", "dst"),
        ((20000, 300), "f64", "dst"),
        ((1000, 1000), "f32", ""),
        ((100000, 100), "f32", ""),
        ((20000, 1000), "bf16", ""),
    ],
)
def test_which_problems_stream(simd, dims, data_type, expected):
    desc = prim.SoftmaxForward(MemoryDesc(dims, data_type))
    assert streamed(simd.primitive_desc(desc)) == expected


@pytest.mark.usefixtures("everything_is_large")
@pytest.mark.parametrize(
    ("length", "data_type", "causal"),
    [
        (259, "f32", False),
        (1024, "f32", False),
        slow(1000, "f32", True),
        slow(129, "f64", False),
    ],
)
def test_forward(engine, length, data_type, causal):
    x = logits((35, length), data_type)
    pd = engine.primitive_desc(prim.SoftmaxForward(MemoryDesc.of(x), causal=causal))
    assert streamed(pd) == "dst"
    is_visible = np.tri(*x.shape, length - len(x), dtype=bool) | (not causal)
    exact = oracle.softmax(np.where(is_visible, x, -np.inf))
    for out in outputs_like(x):
        prim.Primitive(pd).execute(src=x, dst=out)
        assert_close(out, exact)
        out[...] = x
        prim.Primitive(pd).execute(src=out, dst=out)
        assert_close(out, exact)


@pytest.mark.usefixtures("everything_is_large")
def test_backward(engine):
    y = prim.softmax(logits((35, 1001)))
    gradient = logits(y.shape, seed=1)
    pd = engine.primitive_desc(prim.SoftmaxBackward(MemoryDesc.of(y)))
    assert streamed(pd) == "diff_src"
    for out in outputs_like(y):
        prim.Primitive(pd).execute(dst=y, diff_dst=gradient, diff_src=out)
        assert_close(out, oracle.softmax_backward(y, gradient), cancelling=1)


@pytest.mark.usefixtures("everything_is_large")
@pytest.mark.parametrize("length", [1001, 1024])  # one plan serves both
def test_the_labels_gradient_outlasts_the_streamed_one(simd, length):
    x = logits((35, length))
    labels = np.linspace(0, length - 1, len(x)).astype(np.int64)
    labels[3] = -100
    desc = prim.SoftmaxLossForward(
        MemoryDesc.of(x), MemoryDesc.of(labels), diff_src=MemoryDesc.of(x)
    )
    assert streamed(simd.primitive_desc(desc)) == "diff_src"
    _, exact = oracle.cross_entropy(x, labels)
    for out in outputs_like(x):
        prim.cross_entropy_with_grad(x, labels, out=out)
        assert_close(out, exact)


@pytest.mark.usefixtures("everything_is_large")
@pytest.mark.parametrize("data_type", ["f32", slow("bf16"), slow("f64")])
@pytest.mark.parametrize(("channels", "streams"), [(96, True), (160, True), (100, False)])
def test_transposes(engine, data_type, channels, streams):
    x = logits((3, channels, 131), data_type).transpose(0, 2, 1)
    pd = engine.primitive_desc(prim.Reorder(MemoryDesc.of(x), MemoryDesc(x.shape, data_type)))
    assert stages_of(pd)[0].values["streams"] == streams
    for out in outputs_like(x):
        prim.Primitive(pd).execute(src=x, dst=out)
        assert_array_equal(out, x)


def test_the_stores_are_still_streaming_ones_after_llvm(simd):
    rows = MemoryDesc((10000, 1024), "f32")
    columns = MemoryDesc(rows.dims, "f32", "ba")
    for desc in (prim.SoftmaxForward(rows), prim.Reorder(columns, rows)):
        (stage,) = stages_of(simd.primitive_desc(desc))
        assert "vmovntps" in stage.kernel.assembly("avx2", *stage.options)
