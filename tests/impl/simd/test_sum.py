import itertools
from fractions import Fraction

import numpy as np
import pytest
from helpers import DTYPES, FP8, count_steps, execute, logits, slow, wide
from numpy.testing import assert_array_equal

import prim
from prim import MemoryDesc


def left_to_right(arrays, scales, dtype):
    """In f32 with one rounding at the end; checked against float64 on the way."""
    terms = [
        array.astype(np.float32) * np.float32(s) for array, s in zip(arrays, scales, strict=True)
    ]
    total = sum(terms[1:], terms[0])
    exact = sum(wide(array) * scale for array, scale in zip(arrays, scales, strict=True))
    np.testing.assert_allclose(total, exact, atol=1e-5 * len(arrays))
    return total.astype(DTYPES[dtype])


@pytest.mark.parametrize(
    ("sources", "dst"),
    [("f32", "f32"), ("f32", "bf16"), ("bf16", "bf16"), ("f16", "f16"), ("bf16 f32 f16", "f32")],
)
def test_any_count_length_and_mix(backend, sources, dst):
    types = sources.split()
    for count, length in [(40, 1003), (1, 77), (3, 100001)] + [(3, n) for n in range(1, 70, 3)]:
        arrays = [logits(length, types[i % len(types)], seed=i) for i in range(count)]
        scales = logits(count, seed=99) / 3
        got = prim.scaled_sum(arrays, scales, dtype=dst)
        assert_array_equal(got, left_to_right(arrays, scales, dst), strict=True)


def test_f64(backend):
    x, y = logits(77, "f64"), logits(77, "f32")
    assert_array_equal(prim.scaled_sum([x, y], [0.1, 0.3]), x * 0.1 + wide(y) * 0.3)


@pytest.mark.parametrize("alias", range(3))
def test_dst_may_be_any_source(backend, alias):
    arrays = [logits((40, 1001), seed=i)[:, 3:] for i in range(3)]
    expected = left_to_right(arrays, [2, 3, 4], "f32")
    prim.scaled_sum(arrays, [2, 3, 4], out=arrays[alias])
    assert_array_equal(arrays[alias], expected)


def test_different_layouts(best):
    arrays = [logits((3, 19, 5, 7), seed=i) for i in range(3)]
    mds = [MemoryDesc((3, 19, 5, 7), "f32", tag) for tag in ("nhwc", "nChw8c", "nChw16c")]
    got = execute(best, prim.Sum(mds), src=arrays)["dst"]
    assert_array_equal(got.numpy(), left_to_right(arrays, [1, 1, 1], "f32"))


def test_streaming_stores_at_any_alignment(simd):
    x, buffer = logits(2**21 + 5), np.empty(2**23 + 99, np.uint8)
    for start in (0, 4, 1):
        out = buffer[start : start + x.nbytes].view(np.float32)
        assert_array_equal(prim.scaled_sum([x, x], [1, 2], out=out), x + x * 2)


def test_integers_round_and_saturate(best):
    arrays = np.int8([100, -100, 1, 3]), np.uint8([200, 0, 0, 0])
    assert prim.scaled_sum(arrays, [1.5, 1], dtype="s8").tolist() == [127, -128, 2, 4]


@pytest.mark.parametrize(
    ("sources", "scales", "expected"),
    [
        ("s64 f64", None, "f64"),
        ("s64 s64", [0.5, 0.5], "f64"),
        ("u8 u8", [0.25, 3], "f64"),
        ("s32 f16", None, "f64"),
        ("s8 bf16", [0.5, 100], "f32"),
        ("bool f32", None, "f32"),
        ("bool bool", [2, 3], "s64"),
        ("s8 u8", None, "s32"),
        ("s8 s64", [1, 1000], "s64"),
        ("s64 s64", [2.0, -1], "s64"),
        ("f32 s64", [0.5, 0.5], "f32"),
    ],
)
def test_integers_give_way(best, sources, scales, expected):
    types = [prim.DataType(name) for name in sources.split()]
    arrays = [np.array([0, 1, 3, 100.5]).astype(each.numpy) for each in types]
    exact = sum(wide(x) * scale for x, scale in zip(arrays, scales or [1, 1], strict=True))
    exact = exact.astype(prim.DataType(expected).numpy)
    for given in (arrays, arrays, map(prim.Memory.wrap, arrays)):  # the second has a plan
        assert_array_equal(prim.scaled_sum(given, scales), exact, strict=True)
    for dst in (None, "any"):
        desc = prim.Sum([MemoryDesc.of(x) for x in arrays], dst, scales=scales)
        assert_array_equal(execute(best, desc, src=arrays)["dst"].numpy(), exact, strict=True)


def test_the_same_integers_with_other_scales_or_an_out(best):
    x = np.array([1, 3])
    assert prim.scaled_sum([x], [2]).dtype == np.int64
    assert prim.scaled_sum([x], [0.5]).tolist() == [0.5, 1.5]
    assert prim.scaled_sum([x], [np.inf]).tolist() == [np.inf, np.inf]
    assert prim.scaled_sum([x], [0.5], out=x).tolist() == [0, 2]


@pytest.mark.everywhere
def test_wide_integers_are_exact(backend):
    if np.finfo(np.longdouble).nmant < 63 and prim.implementations()[0].name.startswith("ref"):
        pytest.skip("long double is f64 here")
    assert prim.scaled_sum([np.int32([2**24 + 1, 2**31 - 1])] * 2).tolist() == [
        2**25 + 2,
        2**31 - 1,
    ]
    rng = np.random.default_rng(0)
    edges = [2**63 - 1, -(2**63), 2**63 - 6, 2**53 + 1, 1, -1, 3, 0]
    pairs = np.array(list(itertools.product(edges, edges))).T
    random = rng.integers(-(2**63), 2**63, (2, 300)) >> rng.integers(0, 60, 300)
    x, y = np.concatenate([pairs, random], 1)
    for a, b in [(1, 1), (1, -1), (0.5, 0), (-1, 0)]:
        exact = [round(int(i) * Fraction(a) + int(j) * b) for i, j in zip(x, y, strict=True)]
        expected = [min(max(each, -(2**63)), 2**63 - 1) for each in exact]
        assert prim.scaled_sum([x, y], [a, b], dtype="s64").tolist() == expected


def test_s64_beside_other_types(backend):
    big = np.int64([2**60 + 1, 5, -7, 2**60 + 2**36 + 1])
    floats = np.float32([1.5, np.inf, np.nan, 0])
    assert prim.scaled_sum([big, floats], dtype="s64").tolist() == [2**60 + 2, 2**63 - 1, 0, big[3]]
    assert_array_equal(prim.scaled_sum([big, floats]), wide(big) + wide(floats), strict=True)
    assert prim.scaled_sum([big], dtype="f32")[3] == 2.0**60 + 2.0**37
    assert prim.scaled_sum([big], [0.1], dtype="s8").tolist() == [127, 1, -1, 127]


@pytest.mark.parametrize("data_type", FP8)
def test_fp8(backend, data_type):
    arrays = [logits(301, seed=seed).astype(FP8[data_type]) for seed in range(3)]
    expected = left_to_right(arrays, [2, -1, 0.3], "f32").astype(FP8[data_type])
    assert prim.scaled_sum(arrays, [2, -1, 0.3]).tobytes() == expected.tobytes()


SUMS = {
    "plain": lambda rows: prim.scaled_sum(list(rows)),
    "integers": lambda rows: prim.scaled_sum(list(rows.astype(np.int32)), [1] * len(rows)),
    "strided": lambda rows: prim.scaled_sum(list(np.asfortranarray(rows))),
    "out": lambda rows: prim.scaled_sum(list(rows), out=np.empty(4)),
}


@pytest.mark.parametrize("name", ["plain", *map(slow, ["integers", "strided", "out"])])
def test_the_steps_for_each_array_do_not_grow_with_their_number(simd, name):
    def steps_per_array(count):
        """Of the first call, which makes a plan, and of the second, which finds it."""
        rows = np.ones((count, 4))
        call = lambda: assert_array_equal(SUMS[name](rows), [count] * 4)  # noqa: E731
        return np.array([count_steps(call), count_steps(call)]) / count

    SUMS[name](np.ones((2, 4)))  # compiles
    assert (steps_per_array(400) < 1.3 * steps_per_array(50)).all()
