import math
import pickle
import sys
import types

import numpy as np
import pytest
from helpers import DTYPES, INF, NAN, assert_close, logits, run, slow, stages_of, wide
from numpy.testing import assert_allclose, assert_array_equal

import prim
from prim import InvalidArguments, MemoryDesc
from prim.testing import CheckFailed, check_implementation

WALKS = [((37, 3), 1), ((9, 77), 1), ((1, 70001), 1), ((29, 70), 0)]


@prim.rowwise
def rms_norm(x, weight, *, eps=1e-6):
    return x / np.sqrt((x * x).mean() + eps) * weight


@prim.rowwise
def softmax_and_entropy(x):
    z = x - x.max()
    e = np.exp(z)
    return e / e.sum(), np.log(e.sum()) - (e * z).sum() / e.sum()


def exact_rms_norm(x, weight, axis=-1, eps=1e-6):
    return wide(x) / np.sqrt((wide(x) ** 2).mean(axis, keepdims=True) + eps) * wide(weight)


@pytest.mark.parametrize("data_type", ["f32", "bf16"])
def test_on_every_walk(backend, data_type):
    for shape, axis in WALKS:
        x = logits(shape, data_type)
        weight = logits(shape[-1], data_type, seed=1)
        got = rms_norm(x, weight, eps=0.1, axis=axis)
        assert got.dtype == x.dtype
        assert_close(got, exact_rms_norm(x, weight, axis, 0.1))
        assert rms_norm(x, weight, eps=0.1, axis=axis, out=x) is x
        assert_array_equal(x, got)


@pytest.mark.parametrize("data_type", DTYPES)
def test_a_tuple_of_results(best, data_type):
    for shape, axis in WALKS[1:] if data_type == "f32" else WALKS[1:2]:
        x = logits(shape, data_type)
        p = np.exp(wide(x)) / np.exp(wide(x)).sum(axis, keepdims=True)
        probabilities, entropy = softmax_and_entropy(x, axis=axis)
        assert entropy.dtype == (np.float64 if data_type == "f64" else np.float32)
        assert_close(probabilities, p)
        assert_close(entropy, -(p * np.log(p)).sum(axis), cancelling=1)
        outs = x, np.empty_like(entropy)
        assert softmax_and_entropy(x, axis=axis, out=outs)[1] is outs[1]
        assert_array_equal(x, probabilities)
        assert_array_equal(outs[1], entropy)


def everything(x, y, keep, *, power=1.5):
    changed = x + 0
    alias = changed
    changed -= y
    return (
        *(x + y, x - y, x * y, x / y, -x, +x, abs(x), alias, 2 - x, 1 / x, 2.0**x, x**y, x**power),
        *(x**0, x**2, x**3, x**-2, x**0.5, x**-0.5, x**11, np.square(x)),
        *(np.exp(x), np.expm1(x), np.log(x), np.log1p(x), np.sqrt(x), np.tanh(x)),
        *(np.maximum(x, y), np.minimum(x, y), np.clip(x, -1, y), np.clip(x, None, 1)),
        *(x < y, x <= y, x > y, x >= y, x == y, x != y, np.isfinite(x), np.isnan(x)),
        *(keep & (x > 0), keep | (x > 0), ~keep, keep + (x > 0), keep * x),
        *(np.where(keep, x, -np.inf), np.where(y, 1, 2), np.where(power > 1, x, y)),
    )


@pytest.mark.parametrize("data_type", ["f32", slow("f64")])
@np.errstate(all="ignore")
def test_every_operation_follows_numpy(simd, data_type):
    sizes = np.array([0, 1, 2, 3, 0.5, 1e-3, INF])
    values = [*sizes, *-sizes, 0.3, -0.97, 7.7, -9.1, NAN]
    x, y = (each.ravel().astype(DTYPES[data_type]) for each in np.meshgrid(values, values))
    keep = logits(x.shape) > 0
    results = prim.rowwise(everything)(x, y, keep)
    expected = everything(wide(x), wide(y), keep)
    tolerance = 1e-6 if data_type == "f32" else 1e-14
    for number, (got, exact) in enumerate(zip(results, expected, strict=True)):
        assert_allclose(got, exact.astype(x.dtype), tolerance, err_msg=f"result {number}")


def elementwise_vocabulary(x, y):
    from scipy import special

    return (
        *(np.sign(x), np.fabs(x), np.reciprocal(x), np.exp2(x), np.log2(x), np.log10(x)),
        *(np.floor(x), np.ceil(x), np.rint(x), np.round(x), x.round(-1), np.logaddexp(x, y)),
        *(np.logical_and(x, y), np.logical_or(x, y), np.logical_xor(x, y), np.logical_not(x)),
        *(np.isinf(x), np.nan_to_num(x, nan=1, posinf=2, neginf=3), np.zeros_like(x)),
        *(np.ones_like(x), special.erf(x), special.expit(x), special.xlogy(x, y)),
    )


@pytest.mark.parametrize("data_type", ["f32", slow("f64")])
@np.errstate(all="ignore")
def test_the_wider_vocabulary_follows_numpy_and_scipy(engine, only, data_type):
    pytest.importorskip("scipy")
    sizes = np.array([0, 1, 8, 2.5, 0.5, 0.49, 1e-3, 80, INF])
    values = [*sizes, *-sizes, 0.3, -0.97, 1.7, -9.1, NAN]
    x, y = (each.reshape(-1, 1).astype(DTYPES[data_type]) for each in np.meshgrid(values, values))
    with only("simd"), prim.using(engine):
        results = prim.rowwise(elementwise_vocabulary)(x, y)
    expected = elementwise_vocabulary(wide(x), wide(y))
    tolerance = 3e-6 if data_type == "f32" else 3e-14
    for number, (got, exact) in enumerate(zip(results, expected, strict=True)):
        assert_allclose(got, exact.astype(x.dtype), tolerance, err_msg=f"result {number}")


def test_powers_of_two_are_exact(simd):
    exponents = np.arange(-149, 128, dtype=np.float32)
    powers, back = prim.rowwise(lambda n: (np.exp2(n), np.log2(np.exp2(n))))(exponents)
    assert_array_equal(powers, 2.0 ** wide(exponents))
    assert_array_equal(back, exponents)


def statistics(x, y):
    return (
        *(x.std(), np.var(x, ddof=1), np.ptp(x), x @ y, np.dot(x, y), x.sum() / len(x), x.size),
        *(np.linalg.norm(x), np.linalg.norm(x, 1), np.linalg.norm(x, ord=np.inf)),
        *((x > 5).any(), np.all(x), np.count_nonzero(x), np.nansum(x), np.nanmean(x)),
        *(np.nanmax(x), np.nanmin(x), np.nanstd(x), np.nanvar(x, ddof=1)),
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_statistics_follow_numpy(best):
    x, y = logits((2, 5, 7))
    x[0, 2] = x[1] = x[2, 1:] = NAN
    x[3, 4] = 0
    expected = np.array([statistics(*rows) for rows in zip(wide(x), wide(y), strict=True)], float)
    for got, exact in zip(prim.rowwise(statistics)(x, y), expected.T, strict=True):
        assert_close(got, exact, cancelling=10)


@np.errstate(all="ignore")
def test_prims_own_functions_may_be_called(best):
    @prim.rowwise
    def fused(x, keep, *, t=1.0):
        return prim.softmax(x, temperature=t, mask=keep), prim.log_softmax(x), prim.logsumexp(x)

    x = logits((3, 9))
    x[2] = -INF
    keep = logits(9, seed=1) > 0
    kept = np.exp(wide(x) / 2) * keep
    log_total = np.log(np.exp(wide(x)).sum(1))
    expected = kept / kept.sum(1, keepdims=True), x - log_total[:, None], log_total
    for got, exact in zip(fused(x, keep, t=2), expected, strict=True):
        assert_close(got, exact, cancelling=1)


def test_the_length_and_the_type_are_the_calls(best):
    @prim.rowwise
    def fused(x):
        return np.nan_to_num(x.astype(np.float16) / math.sqrt(len(x))).astype(x.dtype)

    for length in (5, 6, 5):  # a plan would serve both
        x = logits((2, length))
        x[0, 0] = INF
        assert_array_equal(fused(x), np.minimum(x.astype(np.float16) / length**0.5, 65504))


@prim.rowwise
def optional(x, weight=None, bias=None, *, centre=False):
    if centre:
        x = x - x.mean()
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def test_optional_tensors_and_flags(best):
    x = logits((3, 5))
    bias = logits(5, seed=1)
    for _ in range(2):
        assert_close(optional(x, bias), wide(x) * bias)
        assert_close(optional(x, None, bias), wide(x) + bias)
        centred = wide(x) - wide(x).mean(1, keepdims=True)
        assert_close(optional(x, bias=bias, centre=True), centred + bias, cancelling=10)
    with pytest.raises(InvalidArguments, match="centre: expected True or False"):
        optional(x, centre=0.5)
    desc = optional.descriptor(MemoryDesc.of(x), bias=MemoryDesc.of(bias), centre=True)
    assert pickle.loads(pickle.dumps(desc)) == desc
    assert list(best.primitive_desc(desc).inputs) == ["x", "bias"]


@pytest.mark.slow
def test_the_kit_checks_optional_tensors_and_flags():
    assert check_implementation(optional, variants=1).accepted > 30


def changes_in_place(x):
    root = (x * x).mean(keepdims=True)
    np.sqrt(root, out=root)
    top = also_top = x.max(keepdims=True)
    copy_of_top = top.max()
    also_top += 1
    total = earlier_total = np.sum(a=x)
    total += 1  # a scalar does not change
    steps = x + 0
    np.greater(x, 0, out=steps)
    return x / root, x - top, copy_of_top, total, earlier_total, steps + steps


def test_changes_in_place_reach_the_names_that_they_do_in_numpy(simd):
    x = logits(9, "f64")
    for got, exact in zip(prim.rowwise(changes_in_place)(x), changes_in_place(x), strict=True):
        assert_allclose(got, exact, 1e-14)


def test_the_inverse_root_of_a_subnormal(simd):
    x = np.float32([1e-40, -1e-40, -0.0])
    assert_allclose(prim.rowwise(lambda x: x**-0.5)(x), [wide(x[0]) ** -0.5, NAN, INF], 1e-6)


def reductions(x):
    positive = x > 0
    counts = positive.sum(), positive.mean(), positive.max() & ~positive.min()
    return x.max(), np.min(x), np.sum(x, axis=-1), x.mean(keepdims=True), *counts, 3.0


@pytest.mark.parametrize(("shape", "axis"), [((8, 5), 1), ((8, 1001), 1), ((9, 40), 0)])
@np.errstate(all="ignore")
@pytest.mark.everywhere
def test_reductions_treat_special_values_as_numpy_does(simd, shape, axis):
    x = logits(shape)
    rows = np.moveaxis(x, axis, -1)
    rows[0, 0] = rows[1, -1] = rows[2, rows.shape[1] // 2] = NAN
    rows[3, 1] = rows[4, 2] = INF
    rows[4, 3] = rows[5] = -INF
    expected = np.array([np.hstack(reductions(row)) for row in wide(rows)]).T
    for got, exact in zip(prim.rowwise(reductions)(x, axis=axis), expected, strict=True):
        assert_close(got, exact, cancelling=10)


def test_a_long_sum_is_as_accurate_as_softmaxs(simd):
    x = np.full(2**22, 0.1, np.float32) + logits(2**22) * np.float32(1e-3)
    assert prim.rowwise(lambda x: x.sum())(x) == pytest.approx(wide(x).sum(), 1e-6)


def test_division_by_a_per_row_value_at_the_ends_of_the_range(simd):
    x = np.float32([[1e38, 2e38], [2e-38, 4e-38], [41, 47]])
    by_sum, by_max = prim.rowwise(lambda x: (x / x.sum(), x / x.max()))(x)
    assert_close(by_sum, wide(x) / wide(x).sum(1, keepdims=True))
    assert_array_equal(by_max, x / x.max(1, keepdims=True))


def through_subnormals(x, tiny):
    shifted = np.exp(x - x.max())
    return np.exp(x) / np.exp(x).sum(), tiny / np.sqrt((tiny * tiny).mean()), shifted * 1e30


def test_subnormal_intermediates_are_kept(backend):
    x = np.float32([[-88, -89, -90], [0, -90, -INF]])
    tiny = np.float32([1e-20, 2e-20, 3e-20])
    results = prim.rowwise(through_subnormals)(x, tiny)
    for row in range(2):
        expected = through_subnormals(wide(x[row]), wide(tiny))
        assert_allclose([each[row] for each in results], expected, 1e-4)


def centred(x):
    return x - x.mean(), (x * x).mean() - x.mean() ** 2, x.mean()


@pytest.mark.parametrize("data_type", ["f32", slow("f64")])
def test_the_mean_of_a_constant_row_is_that_constant(simd, data_type):
    fused = prim.rowwise(centred)
    constants = np.array([3000.7, -0.1, 1e-30, 1e18, *logits(16)], DTYPES[data_type])
    for length, axis in ((7, 1), (4096, 1), (70001, 1), (1000, 0)):
        x = np.moveaxis(constants[:, None].repeat(length, 1), 1, axis).copy()
        differences, variances, means = fused(x, axis=axis)
        assert_array_equal(means, constants)
        assert not differences.any() and not variances.any()
        np.moveaxis(x, axis, 1)[:, length // 2] *= 2
        exact = [math.fsum(row) / length for row in np.moveaxis(wide(x), axis, 1)]
        assert_close(fused(x, axis=axis)[2], np.array(exact))


def test_a_quotient_that_is_compared_is_exact(simd):
    x = np.arange(1, 200, dtype=np.float32)[:, None].repeat(4, axis=1)
    assert_array_equal(prim.rowwise(lambda x: (x / x.mean() >= 1).sum())(x), 4)
    assert not prim.rowwise(lambda x: np.where(x / x.mean() - 1, 1.0, 0.0))(x).any()


def corners(x, *, half=0.5):
    m = x > 0
    sums = abs(m) + abs(m), m.max().sum() + m.max().sum(), m.max().mean() + m.max()
    return *sums, x**half, x ** x.max(), x.min() ** half, x.min() ** 0.5


@np.errstate(all="ignore")
def test_booleans_and_roots_follow_numpy(best):
    x = np.array([-INF, -0.0, -1, 0.25, 0.5])
    for got, exact in zip(prim.rowwise(corners)(x), corners(x), strict=True):
        assert_allclose(got, exact, 1e-14)
        assert_array_equal(np.signbit(got[got == 0]), np.signbit(exact[got == 0]))


@pytest.mark.parametrize(
    ("function", "reducing", "writes", "kept"),
    [
        (lambda x: x * 2, (), True, 0),
        (lambda x: (x.sum(), (x * x).mean(), x.max()), (6,), False, 0),
        (lambda x: (x * 2, x.sum()), (1,), False, 0),
        (lambda x: (x - x.mean()) / ((x - x.mean()) ** 2).mean() ** 0.5, (3, 1), True, 0),
        (softmax_and_entropy.__wrapped__, (2, 2), True, 1),
        (lambda x: (np.exp(x) / np.exp(x).sum(), np.tanh(x) - np.tanh(x).sum()), (2,), True, 2),
    ],
)
def test_as_few_passes_as_the_reductions_allow(simd, function, reducing, writes, kept):
    fused = prim.rowwise(function)
    (stage,) = stages_of(simd.primitive_desc(fused.descriptor(MemoryDesc((4, 100), "f32"))))
    passes = stage.kernel.passes(stage.options[1])
    assert (passes.reductions, passes.writes, passes.kept) == (reducing, writes, kept)
    x = logits(1003)
    assert_close(np.hstack(fused(x)), np.hstack(function(wide(x))), cancelling=30)


def test_arguments_as_people_pass_them(best):
    x = logits((4, 5, 6))
    weight = logits(6, seed=1)
    assert_close(rms_norm(weight=weight.tolist(), x=x, eps=1), exact_rms_norm(x, weight, eps=1))
    assert_close(rms_norm(x[::-1], 2), exact_rms_norm(x[::-1], 2))
    assert_close(rms_norm(x, weight, axis=(0, 2)), exact_rms_norm(x, weight, (0, 2)))
    assert_close(rms_norm(x, weight, dtype="f64"), exact_rms_norm(x, weight))
    assert_close(rms_norm([1, 2], np.int64([3, 4])), exact_rms_norm([1, 2], [3, 4]))
    assert softmax_and_entropy(x, axis=None)[1].shape == ()
    first_row = x[0, 0].copy()
    assert_close(rms_norm(x, x[0, 0], out=x), exact_rms_norm(logits(x.shape), first_row))


def test_empty_tensors():
    assert rms_norm(np.ones((0, 3)), np.ones(3)).shape == (0, 3)
    assert prim.rowwise(lambda x: x.sum())(np.ones((2, 0))).tolist() == [0, 0]
    with pytest.raises(InvalidArguments, match="empty row"):
        softmax_and_entropy(np.ones((2, 0)))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x if x.sum() > 0 else -x, "`if`"),
        (lambda x: max(x, 0), "built-in max"),
        (lambda x: np.sin(x), "np.sin"),
        (lambda x: np.cumsum(x), "np.cumsum"),
        (lambda x: np.add.accumulate(x), "np.add.accumulate"),
        (lambda x: np.sort(x), "np.sort"),
        (lambda x: x.argmax(), r"\.argmax"),
        (lambda x: x.astype(int), "astype"),
        (lambda x: x.astype(np.longdouble if np.longdouble().itemsize > 8 else complex), "a cast"),
        (lambda x: np.ones_like(x, dtype=np.int32), "a cast"),
        (lambda x: np.add(x, x, dtype=np.float16), "dtype"),
        (lambda x: np.float16(x), "on data|converting data"),
        (lambda x: np.linalg.norm(x, 3), "ord=3"),
        (lambda x: x @ x.sum(), "two rows"),
        (lambda x: prim.softmax(x, causal=True), "causal"),
        (lambda x, bias=None: x + bias, "None"),
        (lambda x: x[0], "indexing"),
        (lambda x: x / len(x.sum()), "len"),
        (lambda x: x // 2, "//"),
        (lambda x: x & x, "& on numbers"),
        (lambda x: x * np.ones(3), "array that is not a parameter"),
        (lambda x: x * math.sqrt(x.sum()), "math"),
        (lambda x: np.asarray(x), "np.asarray"),
        (lambda x: x.sum(axis=1), "axis=1"),
        (lambda x: x.sum(dtype=float), "dtype"),
        (lambda x: np.sqrt(x.sum(), out=x.max()), "into a scalar"),
        (lambda x: np.sqrt(x, out=x.max(keepdims=True)), "between a row and a single value"),
        (lambda x: np.sqrt(x, out=x > 0), "into booleans"),
        (lambda x: rms_norm(x, 1), "rms_norm.__wrapped__"),
        (lambda x: x * 1j, "1j"),
        (lambda x: None, "return a value"),
        (lambda x, axis: x, "cannot be called 'axis'"),
        (lambda *xs: xs[0], "named parameters"),
        (lambda *, a=1: a, "positional parameter"),
    ],
)
def test_what_is_not_supported_is_named(function, cause):
    with pytest.raises(InvalidArguments, match=cause):
        prim.rowwise(function)(np.ones(3))


def test_bad_calls():
    x = logits((4, 6))
    out = np.zeros_like(x)
    for call, cause in (
        (lambda: rms_norm(x, np.ones(5), out=out), "weight.*broadcast"),
        (lambda: rms_norm(x, 1, eps="small", out=out), "eps"),
        (lambda: rms_norm(x, 1, axis=2, out=out), "axis"),
        (lambda: rms_norm(x, 1, dtype="s8"), "dtype"),
        (lambda: softmax_and_entropy(x, out=out), "sequence of 2"),
        (lambda: softmax_and_entropy(x, out=[out, out[:, 0]]), "overlap"),
    ):
        with pytest.raises(InvalidArguments, match=cause):
            call()
    assert not out.any()
    with pytest.raises(TypeError, match="epsilon"):
        rms_norm(x, 1, epsilon=1.0)


GAIN = 2.0


def test_what_the_function_captures_may_change(simd, monkeypatch):
    offset = 1.0
    settings = types.SimpleNamespace(gain=2.0)
    by_name = prim.rowwise(lambda x: x * GAIN + offset)
    by_attribute = prim.rowwise(lambda x: x * settings.gain)
    x = np.ones(1)
    assert (by_name(x), by_attribute(x)) == (3, 2)
    offset = 2.0
    settings.gain = 5.0
    assert (by_name(x), by_attribute(x)) == (4, 5)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert by_name(x) == 5


def test_what_the_body_imports_or_looks_up_may_change(simd, monkeypatch):
    def imports(x):
        from row_settings import gain

        return x * gain

    functions = prim.rowwise(imports), prim.rowwise(lambda x: x * globals()["GAIN"])
    for gain in (2.0, 5.0):
        monkeypatch.setitem(sys.modules, "row_settings", types.SimpleNamespace(gain=gain))
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert [function(np.ones(1)) for function in functions] == [gain, gain]


def test_a_helpers_defaults_may_change(simd):
    def helper(x, gain=2.0, *, offset=1.0):
        return x * gain + offset

    fused = prim.rowwise(lambda x: helper(x))
    assert fused(np.ones(1)) == 3
    helper.__kwdefaults__["offset"] = 2.0
    assert fused(np.ones(1)) == 4
    helper.__defaults__ = (3.0,)
    assert fused(np.ones(1)) == 5


def test_a_functions_attribute_may_change(simd):
    def scaled(x):
        return x * scaled.gain

    fused = prim.rowwise(scaled)
    for gain in (2.0, 5.0):
        scaled.gain = gain
        assert fused(np.ones(1)) == gain


def test_the_reference_refuses_a_descriptor_whose_constants_are_out_of_date(monkeypatch):
    x = np.ones(3)
    desc = prim.rowwise(lambda x: x * GAIN).descriptor(MemoryDesc.of(x))
    primitive = prim.Primitive(prim.Engine().primitive_desc(desc, impl="ref"))
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    with pytest.raises(InvalidArguments, match="has changed"):
        primitive.execute(x=x, dst=x)


def test_the_descriptor(simd):
    x = logits((4, 60))
    weight = logits(60, seed=1)
    desc = rms_norm.descriptor(x=MemoryDesc.of(x), weight=MemoryDesc.of(weight), axis=-1, eps=0.5)
    assert isinstance(desc, prim.OpDesc)
    assert pickle.loads(pickle.dumps(desc)) == desc
    assert pickle.loads(pickle.dumps(rms_norm)) is rms_norm
    pd = simd.primitive_desc(desc)
    assert (pd.kind, pd.axis_size, list(pd.inputs)) == ("rms_norm", 60, ["x", "weight"])
    y = np.empty_like(x)
    prim.Primitive(pd).execute(x=x, weight=weight, dst=y)
    assert_close(y, exact_rms_norm(x, weight, eps=0.5))


def test_a_plugin_replaces_one_function_only(register):
    def implementation(error):
        class Mine(prim.Implementation):
            name, op, supports = "mine", rms_norm.op, {"f32", "eps"}

            def build(self):
                @np.errstate(all="ignore")
                def run(ctx):
                    arrays = ctx["x"].numpy(), ctx["weight"].numpy()
                    exact = exact_rms_norm(*arrays, self.pd.axis, self.pd.op_desc.eps)
                    ctx["dst"].write(exact + error)

                return run

        return Mine

    assert check_implementation(implementation(0), variants=3).accepted > 100
    with pytest.raises(CheckFailed, match="rms_norm"):
        check_implementation(implementation(0.01))
    register(implementation(100))
    x = logits((4, 6))
    assert rms_norm(x, np.float32([1])).min() > 90
    assert prim.rowwise(rms_norm.__wrapped__)(x, np.float32([1])).max() < 10


def test_the_kit_checks_a_function():
    assert check_implementation(softmax_and_entropy, variants=1).accepted > 30


@pytest.mark.slow
def test_the_kit_finds_which_tensors_are_masks():
    masked_sum = prim.rowwise(lambda x, weight, keep: np.where(~keep, 0, x * weight).sum())
    assert check_implementation(masked_sum, variants=1).accepted > 30


@pytest.mark.slow
def test_closures_come_from_the_disk_cache(tmp_path):
    code = """
import sys, numpy, prim
def scaled(gain):
    return prim.rowwise(lambda x: x * gain)
print(scaled(float(sys.argv[1]))(numpy.ones(1))[0], prim.cache_info().kernels_compiled > 0)
"""
    outputs = [run("-c", code, gain, PRIM_CACHE_DIR=tmp_path).stdout for gain in (2, 2, 3)]
    assert outputs == ["2.0 True\n", "2.0 False\n", "3.0 True\n"]
