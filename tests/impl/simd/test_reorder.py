import itertools

import ml_dtypes
import numpy as np
import oracle
import pytest
from helpers import DTYPES, FP8, INF, NAN, assert_close, execute, logits, wide
from numpy.testing import assert_array_equal

import prim
from prim import MemoryDesc


def assert_converts_like_numpy(x, data_type):
    with np.errstate(all="ignore"):
        expected = x.astype(DTYPES[data_type])
        got, bits, is_nan = prim.convert(x, data_type), f"u{expected.itemsize}", np.isnan(x)
        assert np.isnan(got[is_nan]).all()
    assert ((got.view(bits) == expected.view(bits)) | is_nan).all()


@pytest.mark.parametrize("data_type", ["bf16", "f16"])
@pytest.mark.everywhere
def test_a_sample_of_f32_and_every_16_bit_value(backend, data_type):
    endings = np.uint32([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    edges = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | endings).ravel()
    random = np.random.default_rng(0).integers(0, 2**32, 10**6 + 3, np.uint32)
    assert_converts_like_numpy(np.concatenate([edges, random]).view(np.float32), data_type)
    assert_converts_like_numpy(np.arange(2**16, dtype=np.uint16).view(DTYPES[data_type]), "f32")


@pytest.mark.huge
@pytest.mark.parametrize("data_type", ["bf16", "f16"])
def test_every_f32(engine, simd, data_type):
    with prim.using(engine):
        for start in range(0, 2**32, 2**23):
            x = (np.arange(2**23, dtype=np.uint32) + np.uint32(start)).view(np.float32)
            assert_converts_like_numpy(x, data_type)


@pytest.mark.parametrize("shape", [(2,), (2, 100)])
def test_known_bits(backend, shape):
    x = np.broadcast_to(np.uint32([0x7F800001, 0x00400000]), shape[::-1]).T.copy("F")
    got = prim.convert(x.view(np.float32), "bf16", out=np.empty(shape, DTYPES["bf16"]))
    assert (got.view(np.uint16).T == [0x7FC0, 0x0040]).all()


def test_f64_is_rounded_once(backend):
    for data_type, ulp in (("bf16", 2.0**-7), ("f16", 2.0**-10)):
        x = np.array([1 + ulp / 2 + 1e-12, 1 + ulp * 1.5 - 1e-12, 1 + ulp / 2, 1e300, -1e-300])
        assert prim.convert(x, data_type).tolist() == [1 + ulp, 1 + ulp, 1, INF, 0]
    assert_converts_like_numpy(logits(999, "f64") * 1e-39, "f32")


@pytest.mark.everywhere
def test_integer_stores(backend):
    x = np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 127.5, 300, -300, INF, -INF, NAN])
    x = np.tile(x, 15)  # whole steps take another path than the tail
    assert prim.convert(x, "s8").tolist() == [0, 2, 2, 0, -2, 127, 127, -128, 127, -128, 0] * 15
    assert prim.convert(x, "u8").tolist() == [0, 2, 2, 0, 0, 128, 255, 0, 255, 0, 0] * 15


def test_wide_integers(backend):
    assert prim.convert([2.5, 1e30, -1e30, NAN], "s64").tolist() == [2, 2**63 - 1, -(2**63), 0]
    assert prim.convert([2**40, -(2**40), 5], "s32").tolist() == [2**31 - 1, -(2**31), 5]
    assert float(prim.convert(np.int64(2**60 + 2**52 + 1), "bf16")) == 2.0**60 + 2.0**53


def test_floats_at_the_ends_of_the_wide_integers(backend):
    for data_type, target in itertools.product(("f32", "f64"), (np.int32, np.int64)):
        limits = np.iinfo(target)
        ends = np.array([limits.min, limits.max, 2**23 + 0.5, -2.5], DTYPES[data_type])
        x = np.concatenate([ends, np.nextafter(ends, 0), np.nextafter(ends, ends * 2), logits(40)])
        x = x.astype(ends.dtype)
        expected = [min(max(round(float(each)), limits.min), limits.max) for each in x]
        assert prim.convert(x, target).tolist() == expected


def fp8_boundaries(data_type):
    """Every value of the type, every point between two, and the f32 neighbours of both."""
    values = np.arange(128, dtype=np.uint8).view(FP8[data_type]).astype(np.float32)
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, np.float32([1e-45, 3e38])])
    near = [points, np.nextafter(points, np.float32(INF)), np.nextafter(points, np.float32(0))]
    positive = np.concatenate([*near, np.float32([INF, NAN])])
    return np.concatenate([positive, -positive])


@pytest.mark.parametrize("data_type", FP8)
@np.errstate(all="ignore")
@pytest.mark.everywhere
def test_fp8_equals_ml_dtypes(backend, data_type):
    every = np.arange(256, dtype=np.uint8).view(FP8[data_type])
    assert prim.convert(every, "f32").tobytes() == every.astype(np.float32).tobytes()
    for target in ("bf16", "f16", "f64"):
        assert_converts_like_numpy(every, target)
    every_16_bits = [np.arange(2**16, dtype=np.uint16).view(DTYPES[t]) for t in ("bf16", "f16")]
    others = [every.view(dtype) for name, dtype in FP8.items() if name != data_type]
    for x in (fp8_boundaries(data_type), *every_16_bits, *others):
        expected = x.astype(np.float32).astype(FP8[data_type])
        assert_array_equal(prim.convert(x, data_type).view(np.uint8), expected.view(np.uint8))
    tie = 1 + float(ml_dtypes.finfo(FP8[data_type]).eps) / 2
    assert prim.convert([tie + 1e-12, tie], data_type).tolist() == [2 * tie - 1, 1]


@pytest.mark.parametrize("data_type", FP8)
def test_fp8_in_softmax(backend, data_type):
    x = logits((5, 77)).astype(FP8[data_type])
    assert_close(prim.softmax(x, dtype="f32"), oracle.softmax(x))
    found = prim.softmax(x)
    assert found.dtype == x.dtype
    assert_array_equal(wide(found), wide(oracle.softmax(x).astype(x.dtype)))


@pytest.mark.slow
def test_every_pair_of_types(best):
    values = np.array([0, 1, 1, 0, 96])
    for source, target in itertools.product(prim.DataType, repeat=2):
        x = values.astype(source.numpy)
        expected = x.astype(np.float64).astype(target.numpy)
        assert_array_equal(prim.convert(x, target), expected, strict=True)


@pytest.mark.parametrize("types", ["f32 f32", "f32 bf16", "u8 u8"])
def test_common_layouts(best, types):
    source, target = types.split()
    x = np.random.default_rng(0).integers(1, 256, (3, 37, 9, 15))
    for before, after in itertools.permutations(["nchw", "nhwc", "nChw8c", "NChw16n16c"], 2):
        desc = prim.Reorder(MemoryDesc(x.shape, source, before), MemoryDesc(x.shape, target, after))
        dst = execute(best, desc, src=x)["dst"]
        assert_array_equal(dst.numpy().astype(int), x)
        assert np.count_nonzero(dst.raw()) == x.size


@pytest.mark.parametrize("shape", [(256, 197), (272, 64), (512, 65), (272, 256)])
def test_a_transpose_into_rows_that_collide_in_the_cache(simd, shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    room = np.zeros((shape[1], 512), np.float32)
    prim.convert(x.T, "f32", out=room[:, : shape[0]])
    assert np.array_equal(room[:, : shape[0]], x.T) and not room[:, shape[0] :].any()


def test_blocks_that_do_not_nest_go_to_the_reference():
    x, engine = logits((5, 25)), prim.Engine()
    desc = prim.Reorder(MemoryDesc(x.shape, "f32", "aB3b"), MemoryDesc(x.shape, "f32", "aB4b"))
    assert "do not nest" in engine.explain(desc)[0].reason
    assert_array_equal(execute(engine, desc, src=x)["dst"].numpy(), x)
