"""Casts in row functions. The oracle is NumPy, which runs the same body on each row."""

import numpy as np
import pytest
from helpers import DTYPES, FP8, INF, NAN, assert_close, logits, slow, wide
from numpy.testing import assert_allclose, assert_array_equal
from test_rowwise import elementwise_vocabulary, everything, statistics

import prim
from prim.testing import CheckFailed, check_implementation

F16, BF16, F32, F64 = (DTYPES[name] for name in ("f16", "bf16", "f32", "f64"))
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def by_numpy(body, *tensors, **numbers):
    rows = [body(*each, **numbers) for each in zip(*tensors, strict=True)]
    return [np.array([wide(each) for each in column]) for column in zip(*rows, strict=True)]


def assert_is_numpys(body, *tensors, **numbers):
    results = prim.rowwise(body)(*tensors, **numbers)
    expected = by_numpy(body, *tensors, **numbers)
    for number, (got, exact) in enumerate(zip(results, expected, strict=True)):
        assert_array_equal(wide(got), wide(exact.astype(got.dtype)), f"result {number}")


def variance(x):
    x = x.astype(np.float64)
    return (x * x).mean() - x.mean() ** 2


@pytest.mark.parametrize(
    "body",
    [
        variance,
        slow(lambda x: variance(np.astype(x, float))),
        slow(lambda x: np.square(y := x + np.zeros_like(x, F64)).mean() - y.mean() ** 2),
    ],
)
def test_a_wider_cast_widens_the_arithmetic(best, body):
    x = logits((3, 100)) + F32(1e4)
    got = prim.rowwise(body)(x)
    assert got.dtype == F32
    assert_close(got, wide(x).var(1))


@pytest.mark.parametrize("data_type", ["f32", slow("f64")])
def test_a_narrower_cast_rounds(backend, data_type):
    def round_trips(x, *, number=0.1):
        types = F32, F16, BF16, *FP8.values()
        return (
            *(x.astype(each).astype(x.dtype) for each in types),
            *(x.min().astype(each) for each in types),
            *(np.full_like(x, number, each) for each in types),
            *(np.full_like(x, 0.3, dtype=each) for each in types),
        )

    x = logits((3, 37), data_type)
    x[0, :10] = 0, 1e-40, 1e-7, 2e-3, 460, 470, 7e4, 1 + 2**-11, INF, NAN
    assert_is_numpys(round_trips, x)


def narrow_arithmetic(x, y, *, gain=0.1):
    h = x.astype(F16)
    changed = h.copy()
    changed += y
    same = h.astype(F16, copy=False)
    same *= 3
    return (
        *((h + 1000) - 1000, h * 0.1, h * gain, h * (1 - gain), h / h.max(), h * y, changed),
        *(h * np.sqrt(gain), h * np.float32(0.1), np.full_like(h, 0.1), np.where(y > 0, h, 0.1)),
        *(np.clip(h, -0.1, 0.3), np.nan_to_num(h * 6e4), h.round(1), (h * y).astype(h.dtype)),
        *(np.full_like(h, 0.1) == 0.1, h * y.astype(BF16), y.astype(BF16) * x.astype(BF16)),
        *((x * y).astype(F64) - x.astype(F64) * y, (y > 0).astype(F16) / 3, h * (y > 0).sum()),
    )


@pytest.mark.parametrize("data_type", ["f32", slow("f64")])
def test_arithmetic_after_a_cast_has_numpys_types(best, data_type):
    assert_is_numpys(narrow_arithmetic, *logits((2, 3, 37), data_type))


def test_a_sum_is_rounded_once(best):
    x = np.ones((1, 1001), F32)
    sums = prim.rowwise(lambda x: (x.astype(BF16).sum(), x.astype(F16).sum() + 0.1))(x)
    assert np.ravel(sums).tolist() == [1000, 1001]


def test_a_16_bit_tensor_is_computed_on_in_f32_and_shows_its_type(best):
    def body(x):
        squares = x * x * 1e4
        masked = prim.log_softmax(x, mask=x > 0)
        return squares / 1e4, squares.astype(squares.dtype), np.nan_to_num(masked).min()

    x = logits((3, 37), "f16")
    squares, rounded, least = prim.rowwise(body)(x, dtype="f32")
    assert_close(squares, wide(x) ** 2)
    assert_array_equal(rounded, (F32(x) * F32(x) * 1e4).astype(F16))
    assert_array_equal(least, -65504)


def test_the_dtype_of_prims_own_functions(best):
    def body(x):
        h = x.astype(F16)
        return prim.softmax(x, dtype="f16"), prim.softmax(h), prim.softmax(x, dtype="f64") - 0.25

    x = F32([[0, 1, 2, 3], [0, 0, 0, 1e-7]])
    p = np.exp(wide(x)) / np.exp(wide(x)).sum(1, keepdims=True)
    narrowed, of_narrow, widened = prim.rowwise(body)(x)
    assert_array_equal([narrowed, of_narrow], [p.astype(F16)] * 2)
    assert_allclose(widened, p - 0.25, 1e-6)


def test_an_integer_tensor_has_its_own_type(best):
    x, counts = logits((2, 5)), np.ones((2, 5), np.int32)
    assert_is_numpys(lambda x, n: (np.full_like(n, -1.5) * x,), x, counts)
    assert_is_numpys(lambda x, n: ((n * 2049).astype(F16),), x, counts)
    with pytest.raises(prim.InvalidArguments, match="a cast to"):
        prim.rowwise(lambda x, n: x.astype(n.dtype))(x, counts)


@pytest.mark.parametrize(
    "body", [elementwise_vocabulary, statistics, lambda x, y: everything(x, y, y > 0)]
)
@pytest.mark.parametrize("implementation", ["ref", slow("simd")])
def test_the_whole_vocabulary_after_a_cast(only, implementation, body):
    pytest.importorskip("scipy")

    def narrowed(x, y):
        return body(x.astype(F32), y.astype(F32))

    tensors = logits((2, 3, 7), "f64")
    with only(implementation):
        results = prim.rowwise(narrowed)(*tensors)
    for got, exact in zip(results, by_numpy(narrowed, *tensors), strict=True):
        assert_allclose(got, exact, 1e-5, 1e-6)
        assert_array_equal(F32(got) == got, F32(exact) == exact)


def test_the_kit_finds_a_dropped_cast():
    rounding = prim.rowwise(lambda x: x.astype(FP8["f8_e5m2"]).astype(F32) * 2)

    class Unrounded(prim.Implementation):
        name, op, supports = "unrounded", rounding.op, {"f32"}

        def build(self):
            return lambda ctx: ctx["dst"].write(ctx["x"].numpy() * 2)

    with pytest.raises(CheckFailed, match="expected"):
        check_implementation(Unrounded)


def llama_norm(x, weight, *, eps=1e-6):
    h = x.astype(F32)
    return (h / np.sqrt((h * h).mean() + eps)).astype(x.dtype) * weight


@pytest.mark.slow
@pytest.mark.parametrize("body", [variance, llama_norm, lambda x: np.tanh(x.astype(BF16)) * 3])
def test_the_kit_passes_bodies_that_cast(body):
    assert check_implementation(prim.rowwise(body), variants=1).accepted > 30
