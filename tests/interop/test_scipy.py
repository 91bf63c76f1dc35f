import inspect
import itertools
import json

import numpy as np
import pandas as pd
import pytest
import scipy.special
from helpers import INF, NAN, assert_close, logits, run_code, wide
from numpy.testing import assert_allclose, assert_array_equal

import prim
from prim.interop import scipy as P

NAMES = pytest.mark.parametrize("name", P.__all__)


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
        return
    tolerance = 20 * np.finfo(expected.dtype).eps
    assert_allclose(found, expected, tolerance, tolerance, strict=True)


@NAMES
def test_signatures(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (P, scipy.special))
    assert [(p.name, p.default) for p in ours.values()] == [
        (p.name, p.default) for p in theirs.values()
    ]


@NAMES
def test_results_and_their_types(name):
    x = logits((3, 4, 5))
    for given in (x, wide(x), x.astype(np.float16), x.astype(int), x.tolist(), 2.5, np.float32(1)):
        for axis in (None, 1, (0, -1))[: 1 + np.ndim(given)]:
            assert_same(*(getattr(m, name)(given, axis) for m in (P, scipy.special)))


def test_weights_broadcast_and_promote(best):
    a, b = logits((4, 50)), np.abs(logits((4, 50), seed=1))
    pairs = [(a, b), (a, wide(b[0])), (a[0], b), (a, 2), (a, b > 1), (1.5, b[:, :1]), (a, None)]
    for (a, b), axis, flags in itertools.product(pairs, (None, 0, -1), (False, True)):
        options = {"axis": axis, "b": b, "keepdims": flags, "return_sign": flags}
        assert_same(P.logsumexp(a, **options), scipy.special.logsumexp(a, **options))


@pytest.mark.parametrize("data_type", ["f32", "f64"])
@pytest.mark.parametrize(("shape", "axis"), [((9, 333), 1), ((70, 40), 0), ((1, 70001), 1)])
def test_signed_weights(backend, shape, axis, data_type):
    a, b = logits(shape, data_type), logits(shape, data_type, 1)
    terms = wide(b).astype(np.longdouble) * np.exp(wide(a).astype(np.longdouble))
    total = terms.sum(axis)
    size, sign = P.logsumexp(a, axis, b, return_sign=True)
    assert_close(size, wide(np.log(abs(total))), cancelling=wide(abs(terms).sum(axis) / abs(total)))
    assert_array_equal(sign, np.sign(total))


@pytest.mark.parametrize(
    ("a", "b", "size", "sign"),
    [
        ([INF, 1], [0, 1], 1, 1),
        ([NAN, 1], [0, -1], 1, -1),
        ([1, 1], [1, -1], -INF, 0),
        ([5, 5, 1], [1, -1, -1], 1, -1),
        ([1, 2], [0, 0], -INF, 0),
        ([-INF, -INF], [1, 2], -INF, 0),
        ([INF, 1], [-2, 1], INF, -1),
        ([INF, INF], [1, -1], NAN, NAN),
        ([NAN, 1], [1, 1], NAN, NAN),
        ([0, -40], [1, 1], np.exp(-40), 1),
        ([1e4, 1], [0, 1], 1, 1),
    ],
)
def test_special_sums(best, a, b, size, sign):
    assert_allclose(P.logsumexp(a, b=b, return_sign=True), (size, sign), 1e-14)
    assert_allclose(P.logsumexp(a, b=b), NAN if sign < 0 else size, 1e-14)


def test_weights_at_the_ends_of_f32(best):
    a, b = np.float32([[0, -90], [0, 0]]), np.float32([[1e-38, 1e30], [1e-42, 0]])
    assert_allclose(P.logsumexp(a, 1, b), scipy.special.logsumexp(wide(a), 1, wide(b)), 1e-5)


def test_empty_input():
    assert_same(P.logsumexp([]), np.float64(-INF))
    for options in ({"axis": 1, "return_sign": True}, {"axis": 0, "b": 2.0}):
        assert_same(*(m.logsumexp(np.zeros((2, 0)), **options) for m in (P, scipy.special)))


def test_scalars_behave_as_numbers():
    assert json.dumps(round(P.logsumexp([0, 0]), 3)) == "0.693"


def test_pandas_and_xarray():
    frame = pd.DataFrame(logits((6, 2), "f64"), index=list("aabbcc"))
    for use in (
        lambda m: frame.agg(m.logsumexp).to_frame(),
        lambda m: frame.groupby(level=0).agg(m.logsumexp),
        lambda m: frame.rolling(2).apply(m.logsumexp),
        lambda m: frame.groupby(level=0).transform(m.softmax),
    ):
        pd.testing.assert_frame_equal(use(P), use(scipy.special))
    xarray = pytest.importorskip("xarray")
    array = xarray.DataArray(logits((3, 4, 5), "f64"), dims=list("xyz"))
    for dim in (None, "y", ["x", "z"]):
        xarray.testing.assert_allclose(
            *(array.reduce(m.logsumexp, dim) for m in (P, scipy.special))
        )


def test_bad_arguments():
    with pytest.raises(prim.InvalidArguments, match="b: expected real numbers"):
        P.logsumexp([1.0], b=[1j])
    with pytest.raises(prim.InvalidArguments, match="b: expected a shape"):
        P.logsumexp([1.0, 2.0], b=[1, 2, 3])


def test_it_does_not_import_scipy():
    run_code("""
        import sys, prim.interop.scipy
        prim.interop.scipy.logsumexp([1.0, 2.0], b=[1, 2])
        assert "scipy.special" not in sys.modules
    """)
