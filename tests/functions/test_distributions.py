"""Entropy and the divergences."""

import numpy as np
import oracle
import pytest
from helpers import DTYPES, INF, NAN, assert_close, logits, slow, wide
from numpy.testing import assert_allclose, assert_array_equal

import prim

KINDS = pytest.mark.parametrize("kind", ["kl", "reverse_kl", "js"])
SHAPES = [((7, 333), -1), ((2, 19, 37), 1), slow((2, 40001), 1)]
TYPES = [
    "f32",
    *(slow(each) for each in ("bf16", "f16", "f64")),
]


def assert_gradient(got, exact):
    assert_close(got, exact, cancelling=4 * np.abs(exact).max())


@pytest.mark.parametrize("data_type", TYPES)
@pytest.mark.parametrize(("shape", "axis"), SHAPES)
def test_entropy(backend, shape, axis, data_type):
    x = logits(shape, data_type)
    np.moveaxis(x, axis, -1)[..., 1::5] = -INF
    expected, gradient = oracle.entropy(x, axis, 0.7)
    assert_close(prim.entropy(x, axis, temperature=0.7), expected)
    desc = prim.Entropy(prim.MemoryDesc.of(x), diff_src="any", axis=axis, temperature=0.7)
    pd = backend.primitive_desc(desc)
    prim.Primitive(pd).execute(src=x, dst=prim.Memory(pd.dst_md), diff_src=x)
    assert_gradient(x, gradient)


def test_entropy_at_the_edges(best):
    x = np.float32(
        [[20, 0, -INF], [1, 1, 1], [5, -INF, -INF], [0, NAN, 1], [-INF] * 3, [INF, 0, 0]]
    )
    tiny = oracle.entropy(x[0])[0]
    assert_close(prim.entropy(x), np.array([tiny, np.log(3), 0, NAN, NAN, NAN]))
    assert_close(prim.entropy(x[:3], None), oracle.entropy(x[:3].ravel())[0])


def test_empty_rows():
    empty = np.zeros((2, 0), np.float32)
    assert prim.entropy(empty).tolist() == [0, 0]
    assert prim.divergence(empty, empty) == prim.divergence(empty.T, empty.T) == 0


@KINDS
@pytest.mark.parametrize("data_type", TYPES)
@pytest.mark.parametrize(("shape", "axis"), SHAPES)
def test_divergence(backend, shape, axis, data_type, kind):
    x, target = logits(shape, data_type), logits(shape, data_type, 1)
    for each in (x, target):
        np.moveaxis(each, axis, -1)[..., 1::5] = -INF
    options = {"kind": kind, "beta": 0.3, "axis": axis, "temperature": 2.0}
    expected, gradient = oracle.divergence(x, target, **options)
    loss, found = prim.divergence_with_grad(x, target, reduction="none", out=x, **options)
    assert found is x
    assert_close(loss, expected, cancelling=1)
    assert_gradient(found, gradient)


@KINDS
@pytest.mark.parametrize("beta", [0.5, 1e-4, 0.999])
def test_nearly_equal_rows(backend, kind, beta):
    x = logits((6, 5000))
    sizes = np.float32([[0], [1e-4], [1.5e-3], [3e-3], [0.05], [0.4]])
    target = x + sizes * logits(x.shape, seed=1) / 3 + np.float32([[0], [0], [40], [0], [0], [0]])
    expected, _ = oracle.divergence(x, target, kind, beta)
    loss, gradient = prim.divergence_with_grad(x, target, kind=kind, beta=beta, reduction="none")
    assert loss[0] == 0 and not gradient[0].any()
    assert_allclose(loss[1:], expected[1:], rtol=5e-3)


def test_a_divergence_at_the_end_of_the_range(best):
    lowest = float(np.finfo(np.float32).min)
    even = np.float32([0, 0])
    masked = np.float32([0, lowest])
    assert prim.divergence(masked, even, temperature=0.9) == pytest.approx(-lowest / 1.8, 1e-6)
    spread = np.float32([3e38, -3e38])
    assert prim.divergence(spread, even, temperature=100) == pytest.approx(3e36, 1e-6)
    loss, gradient = prim.divergence_with_grad(even, masked, temperature=0.9, kind="reverse_kl")
    assert loss == pytest.approx(-lowest / 1.8, 1e-6)
    assert_allclose(gradient, np.array([lowest, -lowest]) / (4 * 0.9**2), 1e-6)


def test_a_class_that_only_one_side_has(best):
    full, masked = logits((3, 50)), logits((3, 50), seed=1)
    masked[:, ::3] = -INF
    for kind, pair in [("kl", (full, masked)), ("reverse_kl", (masked, full))]:
        assert prim.divergence(*pair[::-1], kind=kind) == INF
        for each in (kind, "js"):
            loss, gradient = prim.divergence_with_grad(*pair, kind=each, reduction="none")
            expected = oracle.divergence(*pair, each)
            assert_close(loss, expected[0])
            assert_gradient(gradient, expected[1])
    masked[:, ::3] = np.finfo(np.float32).min
    p = oracle.softmax(full)
    expected = (p * (np.log(p) - oracle.log_softmax(masked))).sum(-1).mean()
    assert_close(prim.divergence(masked, full), expected)


@pytest.mark.slow
@KINDS
def test_row_mask_and_reductions(best, kind):
    x, target = logits((2, 5, 61)), logits((2, 5, 61), seed=1)
    counted = np.arange(10).reshape(2, 5) % 3 > 0
    losses, gradient = oracle.divergence(x, target, kind)
    losses, gradient = losses * counted, gradient * counted[..., None]
    x[~counted] = NAN
    options = {"kind": kind, "axis": -1, "row_mask": counted}
    assert_close(prim.divergence(x, target, reduction="none", **options), losses)
    assert_close(prim.divergence(x, target, reduction="sum", **options), losses.sum())
    loss, found = prim.divergence_with_grad(x, target, **options)
    assert_close(loss, losses.sum() / counted.sum())
    assert_gradient(found, gradient / counted.sum())
    assert not found[~counted].any()
    loss, found = prim.divergence_with_grad(x, target, **options | {"row_mask": counted & False})
    assert loss == 0 and not found.any()


def test_a_teacher_of_another_type(best):
    x, target = logits((4, 99)), logits((4, 99), "bf16", 1)
    assert_close(prim.divergence(x, target), oracle.divergence(x, target)[0].mean())
    assert prim.divergence(x.astype(DTYPES["bf16"]), wide(target)).dtype == np.float32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "tv"}, "kind: expected one of kl"),
        ({"beta": 1.0}, "beta: .* between 0 and 1"),
        ({"beta": NAN}, "beta"),
        ({"temperature": 0}, "temperature"),
        ({"row_mask": np.ones(4, np.int64)}, "row_mask: .* bool"),
        ({"row_mask": np.ones(3, bool)}, r"row_mask: expected dims \(4,\)"),
        ({"target_logits": logits((4, 8))}, "target_logits: expected shape"),
        ({"reduction": "batchmean"}, "reduction"),
    ],
)
def test_bad_arguments_write_nothing(options, message):
    x = logits((4, 9))
    with pytest.raises(prim.InvalidArguments, match=message):
        prim.divergence_with_grad(x, **{"target_logits": x + 1, "out": x} | options)
    assert_array_equal(x, logits((4, 9)))
