"""Arrays as people really have them."""

import numpy as np
import oracle
import pandas as pd
import pytest
import scipy.special
from helpers import INF, assert_close, logits, wide
from numpy.testing import assert_array_equal

import prim
from prim import InvalidArguments

X = logits((6, 50))


def memory_mapped(folder):
    np.save(folder / "x.npy", X)
    return np.load(folder / "x.npy", mmap_mode="r")


def packed_field(_):
    records = np.zeros(X.shape, [("flag", "u1"), ("x", "f4")])
    records["x"] = X
    return records["x"]


ODD_ARRAYS = {
    "fortran": lambda _: np.asfortranarray(X),
    "negative strides": lambda _: X[::-1, ::-1],
    "zero stride": lambda _: np.broadcast_to(X[0], X.shape),
    "zero stride along the axis": lambda _: np.broadcast_to(X[:, :1], X.shape),
    "sliding windows": lambda _: np.lib.stride_tricks.sliding_window_view(X.ravel()[:55], 50),
    "read-only": lambda _: np.frombuffer(X.tobytes(), np.float32).reshape(X.shape),
    "unaligned": lambda _: np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(X.shape),
    "memory-mapped": memory_mapped,
    "byte-swapped": lambda _: X.astype(">f4"),
    "packed field": packed_field,
    "list": lambda _: X.tolist(),
    "data frame": lambda _: pd.DataFrame(X),
    "integers": lambda _: X.astype(np.int16),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ODD_ARRAYS)
def test_odd_arrays(simd, kind, tmp_path):
    x = ODD_ARRAYS[kind](tmp_path)
    values, labels = wide(x), np.arange(6)
    for _ in range(2):  # the second call takes the cached plan
        y = prim.softmax(x)
        assert type(y) is np.ndarray
        assert y.dtype == (np.float64 if kind in ("list", "integers") else np.float32)
        assert_close(y, oracle.softmax(values))
    assert_close(prim.logsumexp(x), scipy.special.logsumexp(values, -1))
    assert_close(prim.cross_entropy(x, labels), oracle.cross_entropy(values, labels)[0])
    assert_close(prim.softmax_backward(y, x), oracle.softmax_backward(y, values), cancelling=10)
    if kind != "integers":
        assert_array_equal(prim.scaled_sum([x, x]), 2 * values)
        assert_array_equal(prim.convert(x, "f64"), values)
    assert_array_equal(wide(x), values)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (np.ma.array(X, mask=X > 0), "masked"),
        ([np.ma.array([1.0, 2.0], mask=[0, 1])], "masked"),
        (X.astype(complex), "real numbers.*complex"),
        ([["a"]], "real numbers"),
        (None, "real numbers"),
        ([[1, 2], [3]], "cannot be read"),
        (np.zeros(3, "M8[s]"), "real numbers"),
        (np.zeros((1,) * 13), "at most 12"),
    ],
)
def test_refused_arrays(bad, cause):
    for call in (prim.softmax, prim.logsumexp, lambda x: prim.convert(x, "f32")):
        with pytest.raises(InvalidArguments, match=cause):
            call(bad)


def test_scalars_and_empty_arrays():
    assert prim.softmax(3.0).shape == () and prim.softmax(np.float32(3), None) == 1
    assert prim.logsumexp(3.0) == 3 == prim.convert(3, "f16") == prim.scaled_sum([1.0, 2.0])
    for shape in ((3, 0), (0, 3)):
        empty = np.zeros(shape, np.float32)
        for result in (prim.softmax(empty), prim.convert(empty, "f16"), prim.scaled_sum([empty])):
            assert result.shape == shape
    assert prim.logsumexp(np.zeros((3, 0))).tolist() == [-INF] * 3


@pytest.mark.parametrize("axis", [None, (0, 2), (2, 1), (-1,), (), np.int64(1), [0, 1]])
def test_several_axes(simd, axis):
    axes = tuple(axis) if isinstance(axis, list) else axis
    for x in (logits((4, 5, 6)), logits((6, 5, 4)).T, logits((4, 5, 12))[..., ::2]):
        y, gradient = prim.softmax(x, axis), logits(x.shape, seed=1)
        assert_close(y, oracle.softmax(x, axes))
        exact = oracle.softmax_backward(y, gradient, axes)
        assert_close(prim.softmax_backward(y, gradient, axis), exact, cancelling=3)
        for keepdims in (False, True):
            exact = scipy.special.logsumexp(wide(x), axes, keepdims=keepdims)
            assert_close(prim.logsumexp(x, axis, keepdims=keepdims), exact, cancelling=1)
        mask = logits((5, 1))
        assert_close(prim.softmax(x, axis, mask=mask), oracle.softmax(wide(x) + mask, axes))


def test_results_follow_the_stride_order():
    x = logits((2, 3, 4, 5)).transpose(0, 3, 1, 2)
    for result in (prim.softmax(x, 1), prim.softmax(x, (0, 1)), prim.scaled_sum([x])):
        assert result.strides == x.strides
    assert prim.softmax(x[..., ::-1]).strides == x.strides
    assert prim.softmax(np.broadcast_to(X[0], X.shape)).flags.c_contiguous


@pytest.mark.parametrize(
    "choose",
    [lambda b: b[1:], lambda b: b[:6][::-1], lambda b: np.empty((6, 50), ">f4"), lambda b: b[:6]],
    ids=["overlapping", "reversed", "byte-swapped", "in place"],
)
def test_awkward_out(best, choose):
    buffer = logits((7, 50))
    expected, out = oracle.softmax(buffer[:6]), choose(buffer)
    assert prim.softmax(buffer[:6], out=out) is out
    assert_close(out.astype(np.float32), expected)


def test_out_transposed_over_its_input(best):
    x = logits((40, 40))
    assert_array_equal(prim.convert(x, "f32", out=x.T), logits((40, 40)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"out": np.zeros((6, 49), np.float32)}, "out: expected shape"),
        ({"out": np.zeros((6, 50), np.float32), "dtype": "f16"}, "out: expected the data type"),
        ({"out": np.broadcast_to(np.float32(0), (6, 50))}, "read-only"),
        ({"out": np.lib.stride_tricks.as_strided(np.zeros(50, "f"), (6, 50), (0, 4))}, "overlap"),
        ({"out": X.tolist()}, "out.*list"),
        ({"dtype": "int64"}, "s64"),
        ({"axis": (0, 0)}, "distinct"),
        ({"axis": 1.0}, "axis"),
        ({"axis": None, "causal": True}, "causal"),
        ({"mask": np.ones(50, np.int16)}, r"astype\(bool\)"),
        ({"mask": np.ones(49, bool), "axis": None}, "mask.*broadcast"),
        ({"temperature": [1.0]}, "temperature"),
        ({"temperature": True, "axis": 1}, "temperature"),
    ],
)
def test_refused_options(options, cause):
    prim.softmax(X, 1)  # a cached plan must not let a bad twin through
    with pytest.raises(InvalidArguments, match=cause):
        prim.softmax(X, **options)
    assert not np.any(options.get("out", 0)) or isinstance(options["out"], list)


def test_options_in_other_spellings():
    got = prim.softmax(X, np.array(1), temperature=np.array(2.0), masked_rows="ZERO", dtype="F64")
    assert_close(got, oracle.softmax(wide(X) / 2))
    assert prim.cross_entropy(X, np.arange(6), reduction="None").shape == (6,)


def test_using_nests(register):
    seen = []

    @register
    class Spy(prim.Implementation):
        name, op = "spy", prim.SoftmaxForward

        def build(self):
            return lambda ctx: seen.append(ctx.pd.engine.threads)

    with prim.using(prim.Engine(threads=101)):
        with prim.using(prim.Engine(threads=102)):
            prim.softmax(X)
        prim.softmax(X)
    prim.softmax(X)
    assert seen == [102, 101, prim.Engine().threads]


def test_a_scalar_has_axis_zero_in_a_tuple_too():
    assert prim.logsumexp(np.float32(3), (0,)) == 3
    assert prim.softmax(np.float32(3), (-1,)) == 1


def test_ignore_index_beside_probabilities_warns_every_time():
    md = prim.MemoryDesc.of(X)
    for call in [
        lambda: prim.cross_entropy(X, X, ignore_index=0),
        lambda: prim.cross_entropy_with_grad(X, X, ignore_index=0),
        lambda: prim.SoftmaxLossForward(md, md, ignore_index=0),
    ] * 2:
        with pytest.warns(UserWarning, match="ignore_index=0 has no effect") as caught:
            call()
        assert [warning.filename for warning in caught] == [__file__]
