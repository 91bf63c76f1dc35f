"""quantize and dequantize against ONNX's formulas, and the reorder's attributes."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from helpers import DTYPES, FP8, INF, NAN, logits, slow, wide
from numpy.testing import assert_array_equal

import prim
from prim import Accumulate, Attr, Memory, MemoryDesc

INTEGERS = {"s8": np.int8, "u8": np.uint8, "s32": np.int32}


def along(values, axis, ndim):
    return np.reshape(values, [-1 if dim == axis else 1 for dim in range(ndim)])


def quantize_linear(x, dtype, scale, zero_point):
    ratio = x.astype(np.float32) / np.float32(scale)
    if dtype in FP8.values():
        largest = float(ml_dtypes.finfo(dtype).max)
        return np.clip(ratio, -largest, largest).astype(dtype)
    limits = np.iinfo(dtype)
    return np.clip(wide(np.rint(ratio)) + zero_point, limits.min, limits.max).astype(dtype)


def dequantize_linear(q, scale, zero_point):
    return (wide(q) - zero_point).astype(np.float32) * np.float32(scale)


@pytest.mark.parametrize("data_type", INTEGERS | FP8)
def test_per_tensor_with_ties_and_overflow(backend, data_type):
    dtype = (INTEGERS | FP8)[data_type]
    halves = np.arange(-600, 601, dtype=np.float32) / 2
    for scale, zero_point in [(0.25, 0), (0.1, 3), (3e-5, 100)]:
        zero_point = 0 if data_type in FP8 else zero_point
        x = np.concatenate([halves * np.float32(scale), logits(333), np.float32([INF, -INF, 1e12])])
        q = prim.quantize(x, data_type, scale, zero_point)
        assert q.dtype == dtype
        assert q.tobytes() == quantize_linear(x, dtype, scale, zero_point).tobytes()
        back = prim.dequantize(q, scale, zero_point)
        assert_array_equal(back, dequantize_linear(q, scale, zero_point), strict=True)


def test_a_tie_is_rounded_before_the_zero_point_is_added(best):
    assert prim.quantize(np.float32([0.5, 1.5, NAN]), "u8", 1, 1).tolist() == [1, 3, 0]
    assert prim.quantize(np.float32([2.0]), "s32", 1, 2**30 + 1).tolist() == [2**30 + 3]
    assert prim.dequantize(np.int32([2**30 + 3]), 1, 2**30 + 1).tolist() == [2]


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("source", ["f32", slow("bf16")])
def test_per_channel(backend, source, axis):
    for x in (logits((5, 37, 67), source), logits((67, 37, 3), source).transpose(1, 2, 0)):
        channels = x.shape[axis]
        scale = np.linspace(0.02, 0.3, channels, dtype=np.float32)
        zero_point = (np.arange(channels) * 7 % 256).astype(np.uint8)
        spread = [along(each, axis % 3, 3) for each in (scale, zero_point)]
        q = prim.quantize(x, "u8", scale, zero_point, axis=axis)
        assert_array_equal(q, quantize_linear(x, np.uint8, *spread), strict=True)
        out = np.empty(x.shape, DTYPES[source])
        assert prim.dequantize(q, scale, zero_point, axis=axis, dtype=source, out=out) is out
        assert out.tobytes() == dequantize_linear(q, *spread).astype(out.dtype).tobytes()


@pytest.mark.parametrize(("real", "integer"), [(float, int), (np.float32, np.int8)])
def test_new_scales_need_no_new_plan(simd, real, integer):
    x = logits((4, 50))
    prim.quantize(x, "s8", 0.5, 1)
    misses = prim.cache_info().misses
    got = prim.quantize(x, "s8", real(0.07), integer(-3))
    assert_array_equal(got, quantize_linear(x, np.int8, 0.07, -3))
    assert prim.cache_info().misses == misses


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[
            ({"scale": bad}, "scale: expected a positive")
            for bad in (0, -1.0, INF, NAN, 1e-60, 1e60, np.float32(0), np.float32(NAN))
        ],
        ({"scale": [1, 0, 1], "axis": 0}, "got 0 at index 1"),
        ({"scale": np.float32([1, 1, INF]), "axis": 0}, "got inf at index 2"),
        ({"scale": np.float32([-1, 1, 1]), "axis": 0}, "got -1.0 at index 0"),
        ({"scale": [1, 2, 3]}, "or an axis"),
        ({"scale": [1, 2, 3], "axis": 1}, "one number or 5"),
        ({"axis": 2}, "axis"),
        ({"zero_point": 128}, "from -128 to 127"),
        ({"zero_point": np.uint8(128)}, "from -128 to 127"),
        ({"zero_point": np.array([0, -129, 0]), "axis": 0}, "got -129 at index 1"),
        ({"zero_point": 0.5}, "an integer"),
        ({"dtype": "f8_e4m3", "zero_point": 1, "out": None}, "0 for f8_e4m3"),
        ({"dtype": "f16"}, "dtype: expected one of s8"),
        ({"dtype": "int4"}, "dtype: expected one of"),
        ({"dtype": "u8"}, "out: expected the data type u8"),
    ],
)
def test_bad_arguments_write_nothing(options, message):
    out = np.zeros((3, 5), np.int8)
    with pytest.raises(prim.InvalidArguments, match=message):
        prim.quantize(logits((3, 5)), **{"dtype": "s8", "scale": 0.1, "out": out} | options)
    assert not out.any()


def test_dequantize_takes_quantised_data_only():
    with pytest.raises(prim.InvalidArguments, match="x: expected one of s8"):
        prim.dequantize(logits(3), 0.1)
    with pytest.raises(prim.InvalidArguments, match="scale"):
        prim.dequantize(np.int8([1]), -1.0)


@pytest.mark.parametrize(
    ("before", "after"), list(itertools.permutations(["nchw", "nhwc", "nChw16c"], 2))
)
def test_every_attribute_with_a_change_of_layout(best, before, after):
    rng = np.random.default_rng(0)
    dims = 2, 37, 5, 9
    src, dst = Memory(MemoryDesc(dims, "u8", before)), Memory(MemoryDesc(dims, "s8", after))
    x, old = rng.integers(0, 256, dims), rng.integers(-128, 128, dims)
    src.write(x), dst.write(old)
    values = {
        "src_scale": (2.0 ** rng.integers(-3, 0, (2, 37))).astype(np.float32),
        "src_zero_point": rng.integers(100, 150, 9, np.int32),
        "dst_scale": 2.0,
        "dst_zero_point": rng.integers(-9, 9, 37, np.int32),
    }
    attr = Attr(
        runtime_scales=["src", "dst"],
        runtime_zero_points=["src", "dst"],
        post_ops=[Accumulate(0.5)],
        vary_along={"src_scale": [0, 1], "src_zero_point": -1, "dst_zero_point": [1]},
    )
    pd = best.primitive_desc(prim.Reorder(src.md, dst.md), attr)
    prim.Primitive(pd).execute(src=src, dst=dst, **values)
    total = values["src_scale"][..., None, None] * (x - values["src_zero_point"]) + 0.5 * old
    expected = np.rint(total / 2) + values["dst_zero_point"][:, None, None]
    assert_array_equal(dst.numpy(), np.clip(expected, -128, 127))
    assert np.count_nonzero(dst.raw()) == np.count_nonzero(dst.numpy())


def test_accumulating_touches_each_element_once(backend):
    for shape in [(1, 70001), (9, 77), (50, 3)]:
        x, dst = logits(shape), logits(shape, seed=1)
        expected = x + dst * np.float32(0.3)
        attr = Attr(post_ops=[Accumulate(0.3)])
        pd = backend.primitive_desc(prim.Reorder(*map(MemoryDesc.of, (x, dst))), attr)
        prim.Primitive(pd).execute(src=x, dst=dst)
        assert_array_equal(dst, expected)


MD = MemoryDesc((3, 5), "f32")


@pytest.mark.parametrize(
    ("desc", "fields", "message"),
    [
        (prim.Reorder(MD, MD), {"runtime_zero_points": "src"}, "expected an integer src"),
        (prim.Reorder(MD, MD), {"post_ops": [prim.Eltwise("relu")]}, "but one Accumulate"),
        (prim.Reorder(MD, MD), {"vary_along": {"src_scale": 0}}, "one of its scales"),
        (prim.Reorder(MD, MD), {"runtime_scales": "src", "vary_along": {"src_scale": 2}}, "rank 2"),
        (prim.SoftmaxForward(MD), {"post_ops": [Accumulate()]}, "only a reorder"),
        (prim.SoftmaxForward(MD), {"saturate": True}, "only a reorder"),
    ],
)
def test_attributes_that_do_not_apply(desc, fields, message):
    with pytest.raises(prim.PrimError, match=message):
        prim.Engine().primitive_desc(desc, Attr(**fields))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: prim.Eltwise("dropout"), "got 'dropout'"),
        (lambda: Attr(post_ops=["dropout"]), "got 'dropout'"),
        (lambda: MemoryDesc((2,), "s4"), "got 's4'"),
        (lambda: prim.convert(np.zeros(2, ml_dtypes.float4_e2m1fn), "f32"), "float4"),
        (lambda: MemoryDesc((-(2**63), 3), "f32"), "dims"),
        (lambda: prim.softmax(np.ones(2, complex)), "complex"),
    ],
)
def test_what_prim_leaves_out_is_named(ask, message):
    with pytest.raises(prim.InvalidArguments, match=message):
        ask()


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
@pytest.mark.parametrize("data_type", FP8)
def test_fp8_tensors(library, data_type):
    xp = pytest.importorskip(library)
    x = logits((3, 40))
    name = prim.DataType(data_type).numpy_name
    tensor = xp.asarray(xp.asarray(x), dtype=getattr(xp, name))
    assert_array_equal(prim.dequantize(tensor, 2), x.astype(FP8[data_type]).astype(np.float32) * 2)
    if library == "torch":
        assert prim.quantize(x, tensor.dtype, 0.5, out=tensor) is tensor
        assert tensor.float().equal(xp.asarray(x * 2).to(tensor.dtype).float())


@pytest.mark.parametrize("data_type", ["s8", "u8", "f8_e4m3"])
def test_against_onnx_itself(simd, data_type):
    helper = pytest.importorskip("onnx.helper")
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator

    def in_onnx(op, x):
        node = helper.make_node(op, ["x", "scale", "zero"], ["y"], axis=0)
        (y,) = evaluator(node, opsets={"": 21}).run(None, {"x": x, "scale": scale, "zero": zero})
        return y

    scale = np.float32([0.25, 0.1, 0.003])
    zero = np.array([0, 0, 0] if data_type in FP8 else [3, 0, 100], (INTEGERS | FP8)[data_type])
    x = np.concatenate([logits((3, 200)), np.outer(scale, np.arange(-50, 50) + 0.5)], 1, dtype="f4")
    q = prim.quantize(x, data_type, scale, zero, axis=0)
    assert q.tobytes() == in_onnx("QuantizeLinear", x).tobytes()
    assert_array_equal(prim.dequantize(q, scale, zero, axis=0), in_onnx("DequantizeLinear", q))


def test_dequantize_takes_a_stored_scale_of_zero(best):
    stored = np.int8([[0, 0], [3, -4]])
    assert prim.dequantize(stored, [0, 0.5], axis=0).tolist() == [[0, 0], [1.5, -2]]
    assert not prim.dequantize(stored, 0.0).any()
