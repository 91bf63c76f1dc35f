"""`prim.function`, on the example plugins' ops."""

import importlib
import itertools

import numpy as np
import oracle
import pytest
from helpers import ROOT, assert_close, logits, slow, wide

import prim
from prim.testing import check_implementation


@pytest.fixture
def example(monkeypatch, register):
    monkeypatch.syspath_prepend(ROOT / "examples/plugin")
    module = importlib.import_module("prim_example")
    register(module.RowRMSNorm)
    return module


def by_segment(function, offsets, *arrays):
    pieces = [slice(a, b) for a, b in itertools.pairwise(offsets) if b > a]
    return np.concatenate([function(*[wide(x[each]) for x in arrays], 0) for each in pieces])


def test_a_function_on_the_row_engine_shares_its_plan(example):
    def check(rows, epsilon):
        x, weight = logits((rows, 50 + rows)), logits(50 + rows, seed=1)
        exact = wide(x) / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + epsilon) * weight
        assert_close(example.rms_norm(x, weight=weight, epsilon=epsilon), exact)

    check(20, 0.5)
    misses = prim.cache_info().misses
    check(21, 3)
    check(25, 1e-6)
    assert prim.cache_info().misses == misses
    with pytest.raises(prim.InvalidArguments, match="epsilon: expected 0 or more"):
        example.rms_norm(logits((20, 70)), logits(70), epsilon=-1.0)
    with pytest.raises(prim.InvalidArguments, match="weight: expected the last"):
        example.rms_norm(logits((20, 70)), logits(69))


@pytest.mark.parametrize(
    ("count", "named", "cause"),
    [
        (1, {}, "needs the argument 'weight'"),
        (3, {}, "only src, weight by position"),
        (2, {"eps": 1.0}, "takes no argument 'eps'"),
        (2, {"src": 1.0}, "got src twice"),
    ],
)
def test_a_wrong_call(example, count, named, cause):
    with pytest.raises(TypeError, match=cause):
        example.rms_norm(*[logits(4)] * count, **named)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"inputs": "src"}, "inputs: expected a sequence"),
        ({"inputs": ["x"]}, "inputs: expected names among"),
        ({"inputs": []}, "expected some names"),
        ({"outputs": ["dst"]}, "and a dict"),
        ({"outputs": {"dst": "y"}}, "outputs: expected names among"),
        ({"outputs": {"src": "src"}}, "src is among the inputs"),
        ({"per_row": ["total"]}, "per_row: expected names among"),
    ],
)
def test_a_wrong_declaration(example, wrong, cause):
    right = {"inputs": ["src", "weight"], "outputs": {"dst": "src"}}
    with pytest.raises(prim.InvalidArguments, match=cause):
        prim.function(example.RMSNorm, **right | wrong)


@pytest.mark.parametrize(
    ("outputs", "per_row", "cause"),
    [
        ({"y": "src"}, (), "y: unknown argument"),
        ({"dst": "offsets"}, (), "dst: expected data type"),
        ({"dst": "src"}, ["dst"], "dst: expected dims"),
    ],
)
def test_outputs_that_differ_from_the_pds(segments, outputs, per_row, cause):
    op = segments.SegmentSoftmax
    function = prim.function(op, inputs=["src", "offsets"], outputs=outputs, per_row=per_row)
    with pytest.raises(prim.InvalidArguments, match=cause):
        function(logits((5, 4)), [0, 5])


def test_outputs_that_differ_from_the_pds_on_the_row_engine(example):
    function = prim.function(example.RMSNorm, inputs=["src", "weight"], outputs={"y": "src"})
    with pytest.raises(prim.InvalidArguments, match="y: unknown argument"):
        function(logits((20, 70)), logits(70))


@pytest.mark.parametrize(
    ("heads", "data_type", "index_type"),
    [((4,), "f32", np.int64), slow((), "f32", np.int32), slow((3, 8), "f64", np.int64)],
)
def test_the_segment_softmax(segments, engine, heads, data_type, index_type):
    counts = [0, 30000, *np.random.default_rng(0).integers(0, 9, 300), 0]
    offsets = np.cumsum([0, *counts]).astype(index_type)
    x, gradient = (logits((offsets[-1], *heads), data_type, seed) for seed in (0, 1))
    with prim.using(engine):
        y = segments.segment_softmax(x, offsets)
        found = segments.segment_softmax_backward(y, gradient, offsets)
        assert (segments.segment_softmax(np.asfortranarray(x), offsets) == y).all()
    assert_close(y, by_segment(oracle.softmax, offsets, x))
    exact = by_segment(oracle.softmax_backward, offsets, y, gradient)
    assert_close(found, exact, cancelling=1.0)


@pytest.mark.slow
def test_the_segment_softmax_passes_the_kit(segments):
    def offsets(pd, rng):
        inner = np.sort(rng.integers(0, pd.src_md.dims[0] + 1, 5))
        return {"offsets": [0, *inner, pd.src_md.dims[0]]}

    def reference(pd, inputs):
        return {"dst": by_segment(oracle.softmax, inputs["offsets"], inputs["src"])}

    op, md = segments.SegmentSoftmax, prim.MemoryDesc
    problems = [op(md((n, 4), "f32"), md((7,), "s64")) for n in (1, 9, 100)]
    (cls,) = prim.implementations(op)
    assert check_implementation(cls, problems=problems, reference=reference, inputs=offsets) == (
        3,
        0,
    )


@pytest.mark.parametrize(
    ("offsets", "cause"),
    [
        ([0, 9], "from 0 to 5"),
        ([-1, 5], "from 0 to 5"),
        ([0, 7, 5], "fall after the index 1"),
        ([0.0, 5.0], "s32 or s64"),
        (np.zeros(0, int), "one or more"),
    ],
)
def test_bad_offsets(segments, offsets, cause):
    with pytest.raises(prim.InvalidArguments, match=cause):
        segments.segment_softmax(logits((5, 4)), offsets)


def test_a_graph_without_edges(segments):
    assert segments.segment_softmax(logits((0, 4)), [0, 0, 0]).shape == (0, 4)
