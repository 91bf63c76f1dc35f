"""The numeric rules of softmax, on every path."""

import numpy as np
import oracle
import pytest
import scipy.special
from helpers import DTYPES, INF, NAN, assert_close, execute, logits, stages_of, wide
from numpy.testing import assert_array_equal

import prim
from prim import MemoryDesc

# Staged, one block, several blocks, shared between threads, and across a strided axis.
WALKS = [((37, 3), 1), ((37, 13), 1), ((9, 77), 1), ((7, 1001), 1), ((1, 70001), 1), ((29, 70), 0)]


@pytest.mark.parametrize("data_type", DTYPES)
def test_accuracy(backend, data_type):
    for shape, axis in WALKS + [((5, n), 1) for n in range(1, 70)]:
        x = logits(shape, data_type)
        assert_close(prim.softmax(x, axis), oracle.softmax(x, axis))


@pytest.mark.parametrize("data_type", ["f32", "bf16", "f64"])
def test_log_accuracy(backend, data_type):
    for shape, axis in WALKS:
        x = logits(shape, data_type)
        assert_close(prim.log_softmax(x, axis), oracle.log_softmax(x, axis))


@pytest.mark.parametrize("algorithm", ["softmax", "log_softmax"])
@pytest.mark.parametrize("data_type", ["f32", "bf16"])
def test_backward(backend, algorithm, data_type):
    for shape, axis in [*WALKS, ((3, 5, 1024), 1)]:
        y = getattr(oracle, algorithm)(logits(shape), axis).astype(DTYPES[data_type])
        gradient = logits(shape, data_type, seed=1)
        got = prim.softmax_backward(y, gradient, axis, algorithm=algorithm, temperature=2)
        exact = oracle.softmax_backward(y, gradient, axis, algorithm) / 2
        assert_close(got, exact, cancelling=1 if algorithm == "softmax" else shape[axis] ** 0.5)


@pytest.mark.parametrize("types", ["bf16 f32", "f32 bf16", "f64 f16", "f32 f64", "s8 u8", "u8 s8"])
def test_mixed_types(best, types):
    src, dst = (MemoryDesc((9, 77), name) for name in types.split())
    x = np.abs(logits(src.dims)).astype(src.data_type.numpy)
    if dst.data_type.is_float:
        assert_close(
            execute(best, prim.SoftmaxForward(src, dst), src=x)["dst"].numpy(), oracle.softmax(x)
        )
        return
    got = execute(best, prim.SoftmaxForward(src, dst), prim.Attr(["dst"]), src=x, dst_scale=1 / 256)
    expected = np.minimum(oracle.softmax(x) * 256, np.iinfo(dst.data_type.numpy).max)
    assert np.abs(got["dst"].numpy() - expected).max() <= 0.5001


@pytest.mark.parametrize("data_type", ["f32", "bf16"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((8, 5), 1), ((8, 77), 1), ((8, 1001), 1), ((9, 40), 0)]
)
def test_special_rows(backend, data_type, shape, axis):
    x = logits(shape, data_type)
    rows = np.moveaxis(x, axis, -1)
    rows[0, -1], rows[1, 0], rows[2], rows[3, 1:], rows[4], rows[4, 2] = (
        NAN,
        INF,
        -INF,
        -INF,
        -INF,
        NAN,
    )
    rows[5, 1] = -130
    for function, nothing in ((prim.softmax, 0), (prim.log_softmax, -INF)):
        for masked_rows, emptied in (("nan", NAN), ("zero", nothing)):
            got = np.moveaxis(function(x, axis, masked_rows=masked_rows), axis, -1)
            assert np.isnan(wide(got[[0, 1, 4]])).all()
            assert_array_equal(wide(got[2]), emptied)
            assert_array_equal(
                wide(got[3]), [1 + max(nothing, -1)] + [nothing] * (got.shape[1] - 1)
            )
            assert_close(got[6:], getattr(oracle, function.__name__)(rows[6:]))
    assert np.moveaxis(prim.softmax(x, axis), axis, -1)[5, 1] == 0
    assert_close(prim.logsumexp(x, axis), scipy.special.logsumexp(wide(x), axis), cancelling=1)


@pytest.mark.slow
def test_tall_columns_take_wide_strips(simd):
    x = logits((12_301, 256))
    pd = simd.primitive_desc(prim.SoftmaxForward(MemoryDesc.of(x), axis=0))
    assert stages_of(pd)[0].options[0].width > 4
    found = prim.softmax(x, 0)
    assert_close(found, oracle.softmax(x, 0))
    assert_array_equal(found[:, :64], prim.softmax(x[:, :64], 0))
    assert_array_equal(prim.softmax(x, 0, out=x), found)


def test_a_nan_payload_survives_rounding_to_bf16(backend):
    x = np.zeros((2, 77), np.float32)
    x.view(np.uint32)[:, 3] = 0x7FFFFFFF, 0xFFFF8000
    assert np.isnan(wide(prim.softmax(x, dtype="bf16"))).all()


def test_huge_logits_and_f64_subnormals(backend):
    assert prim.softmax(np.float32([3e38, -3e38, 3e38])).tolist() == [0.5, 0, 0.5]
    assert prim.softmax([0, -720, -800]).tolist() == [1, pytest.approx(np.exp(-720), 1e-9, 0), 0]


@pytest.mark.parametrize("length", [2, 77, 1001, 70001])
def test_a_dominant_class_keeps_its_tiny_value(backend, length):
    x = np.full(length, -INF, np.float32)
    x[0], x[-1] = 20, 0
    assert prim.log_softmax(x)[0] == pytest.approx(-2.0611536e-9, 1e-5, 0)
    assert prim.logsumexp(x - 20) == pytest.approx(2.0611536e-9, 1e-5, 0)


@pytest.mark.parametrize("shape", [(1, 250), (1, 2**20 + 3), (2**16, 16), (12, 16)])
def test_rows_sum_to_one(backend, shape):
    axis = int(shape[0] == 1)
    just_lost = np.full(shape, -16.7, np.float32)  # each term is under half a unit of the first
    np.moveaxis(just_lost, axis, 0)[0] = 0
    for x in (logits(shape), just_lost, logits(shape) * 1e-4):
        assert np.abs(wide(prim.softmax(x, axis)).sum(axis) - 1).max() < 1e-6


@pytest.mark.parametrize("length", [2, 13, 30, 77, 1001, 70001])
def test_a_row_does_not_depend_on_its_batch(backend, length):
    x = logits((70 if length < 2000 else 4, length))
    for function in (prim.softmax, prim.log_softmax):
        whole = function(x)
        assert_array_equal(function(x[-1]), whole[-1])
        assert_array_equal(function(x[1:4]), whole[1:4])


@pytest.mark.parametrize("tag", ["nhwc", "chwn", "nChw8c", "nChw16c", "NChw16n16c"])
def test_layouts(best, tag):
    x = logits((3, 19, 5, 7))
    for axis in range(4):
        desc = prim.SoftmaxForward(MemoryDesc(x.shape, "f32", tag), axis=axis)
        dst = execute(best, desc, src=x)["dst"]
        assert_close(dst.numpy(), oracle.softmax(x, axis))
        assert np.count_nonzero(dst.raw()) == x.size


def test_views_run_on_simd_without_a_copy(simd, monkeypatch):
    x, seen = logits((6, 50, 90)), []
    wrapped = MemoryDesc.of
    monkeypatch.setattr(MemoryDesc, "of", lambda array: seen.append(array) or wrapped(array))
    for view in (x[:, :-1], x[..., :-1], x[..., ::2], x.transpose(2, 0, 1), x[::2, 3]):
        seen.clear()
        assert_close(prim.softmax(view), oracle.softmax(view))
        assert seen[0] is view


@pytest.mark.parametrize(("shape", "axis"), [*WALKS, ((5, 33), 0), ((5, 9), 0)])
def test_in_place(backend, shape, axis):
    for function in (prim.softmax, prim.log_softmax):
        x = logits(shape)
        expected = function(x, axis)
        assert function(x, axis, out=x) is x
        assert_array_equal(x, expected)
