"""Temperature, masks and attributes."""

import math

import numpy as np
import oracle
import pytest
import scipy.special
from helpers import DTYPES, INF, NAN, assert_close, execute, logits, run_code, slow, wide
from numpy.testing import assert_allclose, assert_array_equal

import prim
from prim import Attr, Binary, Eltwise, MemoryDesc


def test_known_values(backend):
    f32 = np.float32
    assert prim.softmax(f32([1000, 0, 0]), mask=[False, True, True]).tolist() == [0, 0.5, 0.5]
    assert prim.softmax(f32([0, 0, -1e30])).tolist() == [0.5, 0.5, 0]
    assert_allclose(prim.softmax(f32([0, 2 * math.log(3)]), temperature=2), [0.25, 0.75], 1e-6)


@pytest.mark.parametrize("temperature", [1e-300, 1e-9, 1e-3, 1e9, 1e300])
def test_extreme_temperatures(temperature):
    x = np.float32([3e38, 1, 1, -INF]) if temperature < 1 else np.float32([1, 2, 3, -INF])
    expected = [1, 0, 0, 0] if temperature < 1 else [1 / 3, 1 / 3, 1 / 3, 0]
    assert_allclose(prim.softmax(x, temperature=temperature), expected, 1e-6)


@pytest.mark.parametrize("shape", [(2, 5, 5), (2, 40, 9), (2, 70, 50), (2, 45, 301), (1, 1, 70001)])
def test_attention(backend, shape):
    x, (rows, cols) = logits(shape), shape[1:]
    keys = np.random.default_rng(1).random((shape[0], 1, cols)) < 0.8
    kept = keys & np.tri(rows, cols, cols - rows, dtype=bool)
    z = np.where(kept, wide(x) / 8, -INF)
    x[~kept] = NAN  # what is dropped has no effect
    got = prim.softmax(x, temperature=8, mask=keys, causal=True, masked_rows="zero")
    assert_close(got, np.where(kept.any(-1, keepdims=True), np.exp(oracle.log_softmax(z)), 0))
    assert_array_equal(prim.softmax(x, temperature=8, mask=keys, causal=True)[~kept.any(-1)], NAN)


def test_causal_log_softmax_and_a_nan_row(best):
    x = logits((60, 60))
    x[7, 2] = NAN
    expected = oracle.log_softmax(np.where(np.tri(60), x, -INF))
    assert np.isnan(expected[7]).all()
    assert_close(prim.log_softmax(x, causal=True), expected)


@pytest.mark.parametrize("mask_shape", [(3, 20, 50), (50,), (20, 1), (3, 1, 1), ()])
@pytest.mark.parametrize("axis", [1, 2])
def test_float_masks_broadcast(best, mask_shape, axis):
    x, mask = logits((3, 20, 50)), logits(mask_shape, seed=1)
    got = prim.softmax(x, axis, temperature=2, mask=mask)
    assert_close(got, oracle.softmax(wide(x) / 2 + mask, axis))


@pytest.mark.slow
def test_a_decoding_loop_compiles_once_for_each_walk(tmp_path):
    code = """
        def step(length):
            x, keys = np.ones((12, 1, length), np.float32), np.ones(length, bool)
            y = prim.softmax(x, temperature=1 + length % 3 / 7, mask=keys, causal=True)
            np.testing.assert_allclose(y, 1 / length, 1e-6)
        step(1), step(2)
        early = prim.cache_info().kernels_compiled
        for length in (*range(3, 600), 5000, 50000):
            step(length)
        print(early > 0, prim.cache_info().kernels_compiled - early)
    """
    assert run_code(code, PRIM_CACHE_DIR=tmp_path).stdout == "True 2\n"  # short and long rows


A, B = 0.3, 0.8
expit = scipy.special.expit
ELTWISE = {
    "relu": lambda x: np.where(x > 0, x, A * x),
    "elu": lambda x: np.where(x > 0, x, A * np.expm1(x)),
    "linear": lambda x: A * x + B,
    "clip": lambda x: np.minimum(np.maximum(x, A), B),
    "clip_v2_use_dst_for_bwd": lambda x: np.minimum(np.maximum(x, A), B),
    "logistic": expit,
    "swish": lambda x: x * expit(A * x),
    "hardsigmoid": lambda x: np.clip(A * x + B, 0, 1),
    "hardswish": lambda x: x * np.clip(A * x + B, 0, 1),
    **{"round": np.round, "abs": abs, "square": np.square, "sqrt": np.sqrt},
    **{"exp": np.exp, "log": np.log},
    "pow": lambda x: A * x**B,
    "soft_relu": lambda x: np.log1p(np.exp(A * x)) / A,
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "gelu_erf": lambda x: x / 2 * (1 + scipy.special.erf(x / 2**0.5)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "tanh": np.tanh,
}
BINARY = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"min": np.minimum, "max": np.maximum, "ge": np.greater_equal, "gt": np.greater},
    **{"le": np.less_equal, "lt": np.less, "eq": np.equal, "ne": np.not_equal},
}


def post_op_results(engine, values, post_op, *operands):
    """A softmax over one element is 1, so multiplying by `values` feeds them to the post-op."""
    md = MemoryDesc((1, len(values)), values.dtype)
    attr, operands = (
        Attr(post_ops=[Binary("mul", md), post_op]),
        [v[None] for v in (values, *operands)],
    )
    outputs = execute(engine, prim.SoftmaxForward(md, axis=0), attr, src=0, post_op_src=operands)
    return outputs["dst"].numpy()[0]


@pytest.mark.parametrize("data_type", ["f32", slow("f64")])
@pytest.mark.parametrize("name", ELTWISE)
@np.errstate(all="ignore")
def test_eltwise(backend, name, data_type):
    x = np.array([*logits(60), 0, 0.5, 1.5, -2.5, 1e-20, NAN, 80, -80], DTYPES[data_type])
    got = post_op_results(backend, x, Eltwise(name, A, B))
    assert_close(got, ELTWISE[name](wide(x)), cancelling=0.05)


@pytest.mark.parametrize("exponent", [0, 2, -3, 0.5, -0.5, 7, 2.5])
@np.errstate(all="ignore")
def test_powers(best, exponent):
    x = np.float32([*logits(60), 0, INF, NAN])
    assert_close(post_op_results(best, x, Eltwise("pow", 3, exponent)), 3 * wide(x) ** exponent)


def test_the_small_tails_keep_their_digits(best):
    x = np.linspace(-12, -3, 50)
    tails = {
        "gelu_erf": x / 2 * scipy.special.erfc(-x / 2**0.5),
        "soft_relu": np.log1p(np.exp(x)),
        "mish": x * np.tanh(np.log1p(np.exp(x))),
    }
    for name, expected in tails.items():
        np.testing.assert_allclose(post_op_results(best, x, Eltwise(name, 1)), expected, 1e-13)


@pytest.mark.parametrize(
    ("condition_type", "size"), [("bool", 1), ("s8", 1), ("f32", 1), ("f64", 1e-300)]
)
def test_select(best, condition_type, size):
    x, other = logits(70), logits(70, seed=1)
    condition = ((np.arange(70) % 3 - 1) * size).astype(prim.DataType(condition_type).numpy)
    select = prim.Select(MemoryDesc((1, 70), "f32"), MemoryDesc((1, 70), condition_type))
    got = post_op_results(best, x, select, other, condition)
    assert_array_equal(got, np.where(condition != 0, x, other))


@pytest.mark.parametrize("name", BINARY)
def test_binary(best, name):
    x, y = np.float32([1, 2, 3, NAN, 5, -1]), np.float32([2, 2, -1, 4, NAN, INF])
    got = post_op_results(best, x, Binary(name, MemoryDesc((1, 6), "f32")), y)
    assert_array_equal(got, BINARY[name](x, y))


@pytest.mark.parametrize("axis", [1, 3])
def test_order_of_scales_and_broadcast_post_ops(backend, axis):
    x = logits((2, 19, 3, 50))
    operands = [logits(dims, seed=1) for dims in ((1, 1, 1, 1), (1, 19, 1, 1), x.shape)]
    scalar, channel, full = map(MemoryDesc.of, operands)
    chain = [Binary("add", scalar), Eltwise("abs"), Binary("mul", channel), Binary("sub", full)]
    desc, attr = prim.SoftmaxForward(full, axis=axis), Attr(("src", "dst"), chain)
    got = execute(backend, desc, attr, src=x, src_scale=3, dst_scale=0.5, post_op_src=operands)
    expected = (abs(oracle.softmax(x, axis) * 3 + operands[0]) * operands[1] - operands[2]) / 0.5
    assert_close(got["dst"].numpy(), expected, cancelling=10)


def test_scales_are_read_at_each_execution(best):
    x, scale = logits((3, 50)), np.float32([2])
    pd = best.primitive_desc(prim.SoftmaxForward(MemoryDesc.of(x)), Attr(["src", "dst"]))
    context = prim.Primitive(pd).bind(src=x, dst=np.empty_like(x), src_scale=scale, dst_scale=4.0)
    scale[0] = 8
    context.execute()
    assert_close(context["dst"].numpy(), oracle.softmax(x) * 2)


def test_post_ops_leave_the_padding_zero(best):
    md = MemoryDesc((2, 19, 3, 3), "f32", "nChw16c")
    attr = Attr(post_ops=[Eltwise("linear", 1, 5)])
    raw = execute(best, prim.SoftmaxForward(md, axis=1), attr, src=logits(md.dims))["dst"].raw()
    assert np.count_nonzero(raw) == np.count_nonzero(raw >= 5) == md.size
