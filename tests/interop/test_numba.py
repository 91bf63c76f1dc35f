"""prim inside @njit functions, and the helpers for writing fast ones."""

import re

import ml_dtypes
import numba
import numpy as np
import oracle
import pytest
import scipy.special
from helpers import INF, NAN, assert_close, logits, run, run_code, slow, wide
from numba.core.errors import TypingError
from numpy.testing import assert_array_equal

import prim
from prim.interop import numba as helpers


@numba.njit(nogil=True)
def softmax_into(x, axis, temperature, out):
    return prim.softmax(x, axis, temperature=temperature, out=out)


def strided(shape, seed=0):
    """Arrays of one Numba type, so that they share a compilation."""
    return logits((*shape[:-1], 2 * shape[-1]), seed=seed)[..., ::2]


def test_softmax_on_any_axis_and_strides():
    for x in (strided((3, 4, 70)), logits((5, 6, 1001))[:, ::-1], strided((2, 3, 5)).T):
        for axis in (0, 1, -1):
            got = softmax_into(x, axis, 0.5, strided(x.shape))
            assert_close(got, oracle.softmax(wide(x) * 2, axis))


@pytest.mark.parametrize("shape", [(3, 7, 2), (2, 17, 32), (19, 1, 33), slow((0, 3, 2))])
def test_short_and_adjacent_rows_write_nothing_else(shape):
    x = logits(tuple(size + 1 for size in shape))[1:, 1:, 1:]
    for axis in range(3):
        padded = np.full([size + 2 for size in shape], 7, np.float32)
        out = softmax_into(x, axis, 1.0, padded[1:-1, 1:-1, 1:-1])
        if x.size:
            assert_close(out, oracle.softmax(x, axis))
        out[...] = 7
        assert (padded == 7).all()


@pytest.mark.slow
def test_logsumexp_into_an_out():
    @numba.njit
    def totals(x, axis, out):
        return prim.logsumexp(x, axis, out=out)

    x = logits((5, 19, 3), "f64")
    for axis in range(3):
        expected = scipy.special.logsumexp(x, axis)
        out = np.zeros((*expected.shape, 2))[..., 0]
        assert_close(totals(x, axis, out), expected, cancelling=1)
    with pytest.raises(prim.InvalidArguments, match="shape"):
        totals(x, 0, out)
    assert_close(totals(x, 2, x[::-1, :, 1]), expected, cancelling=1)


@pytest.mark.slow
def test_keepdims_and_all_axes():
    @numba.njit
    def totals(x, out):
        kept = prim.logsumexp(x, 0, keepdims=True), prim.logsumexp(x, None, keepdims=True)
        return *kept, prim.logsumexp(x, axis=None), prim.logsumexp(x, None, out=out)

    @numba.njit
    def softmaxes(x, out):
        return prim.softmax(x, None), prim.log_softmax(x, axis=None, out=out)

    x = logits((7, 9), "f64").T
    columns, kept, number, out = totals(x, np.zeros(()))
    assert_close(columns, scipy.special.logsumexp(x, 0, keepdims=True), cancelling=1)
    assert_close(kept, scipy.special.logsumexp(x, keepdims=True))
    assert number == out == kept.item()
    p, log_p = softmaxes(x, np.zeros((9, 14))[:, ::2])
    assert_close(p, scipy.special.softmax(x))
    assert_close(log_p, scipy.special.log_softmax(x), cancelling=1)


def test_an_out_that_overlaps_x():
    for choose in (lambda b: b[:3], lambda b: b[1:], lambda b: b[:3][::-1]):
        buffer = strided((4, 2, 9))
        expected = oracle.softmax(buffer[:3])
        assert_close(softmax_into(buffer[:3], -1, 1.0, choose(buffer)), expected)


def test_a_strided_row_sums_to_one():
    x = strided((256, 1, 2))
    x[...] = -17
    x[0] = 0
    assert np.abs(wide(softmax_into(x, 0, 1.0, strided(x.shape))).sum(0) - 1).max() < 3e-7


@pytest.mark.parametrize(
    "strides", [(48, 4, 4), (48, 12, 4), (32, 16, 4), (48, -8, 4), (0, 16, 4), (96, 32, 2)]
)
def test_an_out_that_overlaps_itself(strides):
    buffer = np.zeros(100, np.float32)
    out = np.lib.stride_tricks.as_strided(buffer[20:], (2, 3, 4), strides)
    for call in (softmax_into, softmax_into.py_func):
        with pytest.raises(prim.InvalidArguments, match="out: its elements overlap one another"):
            call(strided(out.shape), -1, 1.0, out)
    assert not buffer.any()


def test_bad_shapes_raise_before_anything_is_written():
    x = strided((2, 3, 4))
    out = strided(x.shape, seed=1)
    for arguments, cause in (
        ((3, 1.0, out), "axis"),
        ((0, 1.0, out[:, :2]), "shape"),
    ):
        with pytest.raises(prim.InvalidArguments, match=cause):
            softmax_into(x, *arguments)
    assert_array_equal(out, strided(x.shape, seed=1))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: prim.softmax(x.astype(np.int64)), "float32 or float64"),
        (lambda x: prim.softmax(x, 0.5), "axis"),
        (lambda x: prim.softmax(x, out=x[0]), "rank 2"),
        (lambda x: prim.logsumexp(x, out=x), "rank 1"),
        (lambda x: prim.logsumexp(x, keepdims=x.size > 1), "constant"),
        (lambda x: prim.softmax(x, causal=True), "causal"),
        (lambda x: prim.cross_entropy(x, x[0]), "class indices"),
    ],
)
def test_bad_types_raise(function, cause):
    with pytest.raises(TypingError, match=cause):
        numba.njit(function)(np.ones((2, 2)))


@numba.njit
def reductions(x, labels):
    return prim.logsumexp(x), prim.logsumexp(x, 0), prim.cross_entropy(x, labels)


@pytest.mark.parametrize("length", [9, 300])
@np.errstate(all="ignore")
def test_logsumexp_and_the_loss(length):
    x = logits((8, length), "f64")
    x[0, 5], x[1, 5], x[2], x[3, :2], x[4] = NAN, INF, -INF, (NAN, INF), -INF
    x[4, :2] = 0, -20
    labels = np.array([-100] * 4 + [0, 7, length - 1, -100])
    rows, columns, loss = reductions(x, labels)
    assert_close(rows, scipy.special.logsumexp(x, 1))
    assert_close(columns, scipy.special.logsumexp(x, 0), cancelling=1)
    chosen = scipy.special.log_softmax(x[4:7], 1)[range(3), labels[4:7]]
    assert loss == pytest.approx(-chosen.mean(), 1e-14)
    assert reductions(x, np.full(8, -100))[2] == 0
    for bad in (-1, length):
        assert np.isnan(reductions(x, np.where(labels == 7, bad, labels))[2])
    with pytest.raises(prim.InvalidArguments, match="labels"):
        reductions(x, labels[1:].copy())


@pytest.mark.parametrize("temperature", [0.0, -1.0, NAN, INF, 1e-31])
def test_a_bad_temperature_gives_nan(temperature):
    for shape in ((2, 3, 4), (2, 3, 70), (1, 1, 1)):
        x = logits(tuple(size + 1 for size in shape))[1:, 1:, 1:]
        assert np.isnan(softmax_into(x, -1, temperature, strided((*shape, 2))[..., 0])).all()


@pytest.mark.slow
def test_bad_data_in_prange_spoils_only_its_own_item():
    @numba.njit(parallel=True)
    def each(x, labels, temperatures, losses, log_p):
        for item in numba.prange(len(x)):
            losses[item] = prim.cross_entropy(x[item], labels[item])
            prim.log_softmax(x[item], temperature=temperatures[item], out=log_p[item])

    x = logits((16, 1, 40), "f64")
    labels, temperatures = np.zeros((16, 1), int), np.ones(16)
    expected = oracle.log_softmax(x)
    labels[[1, 9], 0], temperatures[[1, 9]], expected[[1, 9]] = (40, -1), (0, -1), NAN
    losses, log_p = np.zeros(16), np.zeros_like(x)
    each(x, labels, temperatures, losses, log_p)
    assert_close(losses, -expected[:, 0, 0], cancelling=1)
    assert_close(log_p, expected, cancelling=1)


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_bad_shapes_on_a_prange_worker_give_nan(layer):
    code = """
    import numba, prim.interop.numba

    @numba.njit(parallel=True)
    def each(x, labels, out, found):
        for item in numba.prange(len(out)):
            is_bad = numba.get_thread_id() == 1 and item % 2 == 0
            axis, rows = (2, 1) if is_bad else (1, 2)
            found[item, 0] = is_bad
            found[item, 1] = prim.cross_entropy(x, labels[:rows])
            found[item, 2] = prim.logsumexp(x, axis)[0]
            found[item, 3] = prim.logsumexp(x[0], axis - 1)
            found[item, 4] = -prim.log_softmax(x, axis)[0, 0]
            found[item, 5] = -prim.log_softmax(x, out=out[item, :rows])[0, 0]

    found = np.zeros((8, 6))
    each(np.zeros((2, 3)), np.zeros(2, int), np.zeros((8, 2, 3)), found)
    assert found[:, 0].sum() == 2
    np.testing.assert_allclose(found[:, 1:], np.where(found[:, :1], np.nan, [np.log(3)] * 5))
    """
    run_code(code, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS=2)


def test_a_callers_fastmath_and_an_unsigned_axis_change_nothing():
    @numba.njit(fastmath=True)
    def total(x, axis):
        return prim.logsumexp(x, axis)

    x = np.array([[NAN, 0, 1], [-INF, -INF, -INF], [0, -INF, -INF]])
    assert_array_equal(total(x, np.uint64(1)), [NAN, -INF, 0])


USERS_SCRIPT = """
import numba, numpy as np, prim
from numba.core.runtime import rtsys

@numba.njit(parallel=True, nogil=True, cache=True)
def in_parallel(x, totals):
    for row in numba.prange(len(x)):
        totals[row] = prim.logsumexp(x[row])

@numba.njit(cache=True)
def repeat(x, out, times):
    total = 0.0
    for _ in range(times):
        total += prim.logsumexp(prim.log_softmax(x, out=out))
    return total

def allocations(times):
    before = rtsys.get_allocation_stats().alloc
    assert abs(repeat(x[0], x[1].copy(), times)) < 1e-4
    return rtsys.get_allocation_stats().alloc - before

x = np.random.default_rng(0).normal(0, 3, (64, 100)).astype("f")
totals = np.empty(64, "f")
in_parallel(x, totals)
np.testing.assert_allclose(totals, np.log(np.exp(x.astype(float)).sum(1)), 1e-6)
repeat(x[0], x[1].copy(), 1)
assert allocations(100) == allocations(0) > 0
print([sum(f.stats.cache_hits.values()) for f in (in_parallel, repeat)])
"""


@pytest.mark.slow
def test_found_without_an_import_cached_and_free_of_allocations(tmp_path):
    (tmp_path / "user.py").write_text(USERS_SCRIPT)
    outputs = [run(tmp_path / "user.py", NUMBA_NRT_STATS=1).stdout for _ in range(2)]
    assert outputs == ["[0, 0]\n", "[1, 1]\n"]


def mapped(function, x, dtype):
    """The function over x, in a loop that must have been vectorised."""

    @numba.njit
    def loop(x, y):
        for index in range(x.size):
            y[index] = function(x[index])

    y = np.empty(x.shape, dtype)
    loop(x, y)
    assert "vector.body" in loop.inspect_llvm(loop.signatures[0])
    return y


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_exp_and_log(dtype):
    info = np.finfo(dtype)
    powers = np.linspace(np.log(info.tiny) + 0.01, np.log(info.max) - 0.01, 20001)
    special = [0, -1, INF, -INF, NAN, -1e30, 1e30]
    x = np.array([*powers, *special], dtype)
    assert_close(mapped(helpers.exp, x, dtype), np.exp(wide(x)))
    assert_close(mapped(helpers.exp_nonpositive, x[~(x > 0)], dtype), np.exp(wide(x[~(x > 0)])))
    x = np.array([*np.exp(powers), *special, info.smallest_subnormal], dtype)
    assert_close(mapped(helpers.log, x, dtype), np.log(wide(x)))


@pytest.mark.parametrize(("name", "dtype"), [("bf16", ml_dtypes.bfloat16), ("f16", np.float16)])
@np.errstate(all="ignore")
def test_conversions_are_exact(name, dtype):
    bits = np.arange(2**16, dtype=np.uint16)
    values = bits.view(dtype).astype(np.float32)
    assert (
        mapped(getattr(helpers, f"{name}_to_f32"), bits, np.float32).tobytes() == values.tobytes()
    )
    middles = (values[:-1] / 2 + values[1:] / 2).view(np.uint32)
    x = np.concatenate([values.view(np.uint32), middles - 1, middles, middles + 1]).view(np.float32)
    got = mapped(getattr(helpers, f"f32_to_{name}"), x, np.uint16)
    assert_array_equal(got[~np.isnan(x)], x[~np.isnan(x)].astype(dtype).view(np.uint16))
    assert np.isnan(wide(got[np.isnan(x)].view(dtype))).all()


def test_reductions_vectorise_without_fastmath():
    @numba.njit
    def top_and_total(x):
        top = np.float32(-np.inf)
        total = np.float32(0)
        for index in range(x.size):
            top = helpers.running_max(top, x[index])
            total = helpers.running_sum(total, x[index])
        return top, total

    x = logits(1003)
    assert top_and_total(x) == (x.max(), pytest.approx(wide(x).sum(), abs=1e-3))
    code = top_and_total.inspect_llvm(top_and_total.signatures[0])
    assert re.search(r"reduce\.fmax", code) and re.search(r"reduce\.fadd", code)
    x[::3] = NAN
    assert top_and_total(x)[0] == np.nanmax(x)
