"""A result never depends on an earlier call, and a new length or number plans nothing."""

import decimal
import itertools
import logging
import random
import sys
import traceback
import tracemalloc
import weakref

import numpy as np
import oracle
import pytest
from helpers import assert_close, execute, logits, slow, wide
from numpy.testing import assert_array_equal

import prim
from prim import InvalidArguments, MemoryDesc
from prim.codegen.compiler import object_layout
from prim.desc.ops.sum import MAX_SOURCES
from prim.functions import plans


class Mutable:
    """A number that is hashed by identity and can change, as a 0-d tensor is."""

    shape = ()

    def __init__(self, value):
        self.value = value

    def __array__(self, dtype=None, copy=None):
        return np.array(self.value)

    def __float__(self):
        return float(self.value)

    def __index__(self):
        return self.value


X = logits((3, 3))
LABELS = np.arange(3)


@pytest.mark.parametrize(
    ("call", "first", "second"),
    [
        (lambda v: prim.softmax(X, temperature=v), 1.0, 0.1),
        (lambda v: prim.softmax(X, v), 0, 1),
        (lambda v: prim.softmax_backward(X, X, v), 0, 1),
        (lambda v: prim.softmax_backward(X, X, temperature=v), 1.0, 0.1),
        (lambda v: prim.logsumexp(X, v), 0, 1),
        (lambda v: prim.scaled_sum([X], [v]), 1.0, 2.0),
        (lambda v: prim.cross_entropy_with_grad(X, LABELS, loss_weight=v)[1], 1.0, 2.0),
        (lambda v: prim.cross_entropy(X, LABELS, ignore_index=v), 0, 1),
        (lambda v: prim.cross_entropy(X, LABELS, label_smoothing=v), 0.1, 0.2),
        (lambda v: prim.cross_entropy(X, LABELS[::-1].copy(), axis=v), 0, 1),
    ],
)
def test_an_option_that_changes_in_place(best, call, first, second):
    option = Mutable(first)
    before = call(option)
    option.value = second
    assert_array_equal(call(option), call(second))
    assert not np.array_equal(before, call(second))


def test_the_sign_of_a_zero(best):
    ones = np.ones(3, np.float32)
    md = MemoryDesc.of(ones)
    for zero in (0.0, -0.0, 0.0):
        linear = prim.Attr(post_ops=[prim.Eltwise("linear", zero, zero)])
        results = [
            prim.scaled_sum([ones], [zero]),
            execute(best, prim.Sum([md], scales=[zero]), src=[ones])["dst"].numpy(),
            execute(best, prim.SoftmaxForward(md), linear, src=ones)["dst"].numpy(),
            prim.cross_entropy_with_grad(ones, 0, loss_weight=zero)[1][1:],
        ]
        assert [np.signbit(each).all() for each in results] == [np.signbit(zero)] * 4


@pytest.mark.parametrize("twin", [True, np.True_, 1 + 0j, decimal.Decimal(1)])
def test_a_value_that_only_equals_a_valid_one(twin):
    for call in (
        lambda v: prim.softmax(X, temperature=v),
        lambda v: prim.softmax(X, v),
        lambda v: prim.scaled_sum([X], [v]),
        lambda v: prim.logsumexp(X, v),
        lambda v: prim.softmax(X, (0, v)),
        lambda v: prim.cross_entropy(X, LABELS, ignore_index=v),
    ):
        call(1)
        with pytest.raises(InvalidArguments):
            call(twin)


@pytest.mark.parametrize("bad", [0.0, -1.0, np.inf, np.nan])
def test_a_bad_temperature_after_a_good_one(bad):
    out = np.zeros_like(X)
    prim.softmax(X), prim.softmax(X, out=out.copy())
    for options in ({}, {"out": out}):
        with pytest.raises(InvalidArguments, match="temperature"):
            prim.softmax(X, temperature=bad, **options)
    assert not out.any()


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_bad_loss_weight_after_a_good_one(bad):
    prim.cross_entropy_with_grad(X, LABELS, loss_weight=2.0)
    with pytest.raises(InvalidArguments, match="loss_weight"):
        prim.cross_entropy_with_grad(X, LABELS, loss_weight=bad)


@prim.rowwise
def scaled(x, factor):
    return x * factor


@pytest.mark.parametrize("length", [9, 12])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, other: prim.softmax(x, out=other),
        lambda x, other: prim.softmax(x, mask=other),
        lambda x, other: prim.softmax_backward(x, other),
        lambda x, other: prim.logsumexp(x, mask=other),
        lambda x, other: prim.scaled_sum([x, other]),
        lambda x, other: prim.convert(x, "f32", out=other),
        lambda x, other: scaled(x, other),
    ],
)
def test_a_strided_array_of_the_last_calls_length(simd, call, length):
    memory = np.zeros((1, 40), np.float32)
    strided = memory[:, :20:2]
    for _ in range(2):
        call(logits((1, 10)), strided)
    memory[...] = 0
    with pytest.raises(InvalidArguments, match=r"shape|dims"):
        call(logits((1, length)), strided)
    assert not memory.any()


def test_an_empty_array_after_one_of_a_lower_rank(simd):
    scalar = np.array(1.5, np.float32)
    empty = np.ones(0, np.float32)
    for _ in range(2):
        prim.scaled_sum([scalar, scalar])
        prim.convert(scalar, "f64", out=np.zeros(()))
    with pytest.raises(InvalidArguments, match="shape"):
        prim.scaled_sum([empty, scalar])
    with pytest.raises(InvalidArguments, match="shape"):
        prim.convert(empty, "f64", out=np.zeros(()))


def test_an_option_that_can_change_is_not_kept():
    option = Mutable(0.1)
    prim.cross_entropy(X, LABELS, label_smoothing=option)
    kept = weakref.ref(option)
    del option
    assert kept() is None


def test_a_debugger_that_reads_the_callers_variables():
    """Before Python 3.13, that resets the dict that `locals()` gave."""

    def trace(frame, event, argument):
        for outer, _ in traceback.walk_stack(frame):
            assert outer.f_locals is not None
        return trace

    prim.softmax(X)
    expected = prim.softmax(X)
    sys.settrace(trace)
    try:
        got = prim.softmax(X)
    finally:
        sys.settrace(None)
    assert_array_equal(got, expected)


@prim.rowwise
def shifted_and_total(x, shift, *, gain=1.0):
    return (x + shift) * gain, x.sum()


def random_call(rng):
    """Few choices for each argument, so that calls often differ in only one."""
    shape = (*rng.choice([(), (2,), (1, 2)]), rng.choice([0, 1, 2, 3, 7, 8, 60, 63, 64]))
    x = logits(shape, rng.choice(["f32", "f32", "f64"]), rng.randrange(3))
    other = rng.choice([x + 1, x[..., :1].copy(), np.ones(shape[-1], x.dtype), x > 0, x[..., ::-1]])
    axis = rng.choice([-1, -1, len(shape) - 1, 0, None, (0, -1)])
    number = rng.choice([1.0, 1, 0.5, 0.0, -0.0, True])
    labels = np.full(shape[:-1], rng.choice([0, 0, 5, -100]))
    out = rng.choice([lambda x: None, lambda x: None, lambda x: x, np.zeros_like, lambda x: x.T])
    function = rng.choice(
        [
            lambda x: prim.softmax(x, axis, temperature=number, out=out(x)),
            lambda x: prim.log_softmax(x, axis, out=out(x)),
            lambda x: prim.softmax(x, axis, mask=other),
            lambda x: prim.logsumexp(x, axis, keepdims=bool(number)),
            lambda x: prim.softmax_backward(x, other, axis, temperature=number, out=out(x)),
            lambda x: prim.scaled_sum([x, other], [number, 2.0], out=out(x)),
            lambda x: prim.convert(x, "f32", out=out(x)),
            lambda x: prim.cross_entropy_with_grad(x, labels, axis=-1, loss_weight=number),
            lambda x: shifted_and_total(x, other, gain=number, axis=axis),
            lambda x: scaled(x, other, axis=axis, out=out(x)),
        ]
    )
    return lambda: function(x.copy())


def outcome(call):
    try:
        results = call()
    except InvalidArguments as error:
        return str(error)
    results = results if isinstance(results, tuple) else (results,)
    return [(each.shape, each.dtype, each.tobytes()) for each in results]


NEAR_SHAPES = (), (0,), (1,), (2,), (3,), (1, 2), (2, 0), (2, 1), (2, 3), (2, 2, 0)


def call_on_near_shapes(rng):
    """Its arrays often do not fit each other, in ways that a key might overlook."""

    def array(shape):
        values = np.array(logits(shape))
        return np.repeat(values, 2, -1)[..., ::2] if shape and rng.random() < 0.3 else values

    shape = rng.choice(NEAR_SHAPES)
    x = array(shape)
    other = array(rng.choice([shape, rng.choice(NEAR_SHAPES)]))
    axis = rng.choice([-1, -1, 0, 1, None, (0, 1)])
    return rng.choice(
        [
            lambda: prim.softmax(x, axis, mask=other),
            lambda: prim.logsumexp(x, axis, mask=other),
            lambda: prim.softmax(x, axis, out=other),
            lambda: prim.scaled_sum([x, other]),
            lambda: prim.convert(x, "f32", out=other),
            lambda: scaled(x, other, axis=axis),
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("draw, count", [(random_call, 1500), (call_on_near_shapes, 8000)])
def test_any_sequence_of_calls_gives_what_each_gives_alone(draw, count):
    rng = random.Random(0)
    calls = [draw(rng) for _ in range(count)]
    prim.clear_caches()
    in_sequence = list(map(outcome, calls))
    assert prim.cache_info().hits > 300
    for call, expected in zip(calls, in_sequence, strict=True):
        prim.clear_caches()
        assert outcome(call) == expected


def test_every_length_gives_the_bits_of_its_own_descriptor(engine):
    for length in (*range(1, 70), 127, 129, 255, 257, 513, 1000, 1025, 30001):
        x = logits((5, length))
        mask = logits((length,), seed=1) > -3
        desc = prim.SoftmaxForward(MemoryDesc.of(x), mask=MemoryDesc.of(mask), causal=True)
        expected = execute(engine, desc, src=x, mask=mask)["dst"].numpy()
        buffer = np.full(x.size + 64, 7, np.float32)
        with prim.using(engine):
            got = prim.softmax(x, mask=mask, causal=True, out=buffer[: x.size].reshape(x.shape))
            assert_array_equal(got, expected)
            assert_array_equal(prim.scaled_sum([x, x], out=got), 2 * x)
        assert (buffer[x.size :] == 7).all()


def test_new_lengths_and_numbers_plan_nothing(simd):
    def calls(length, number):
        x = logits((12, 1, length))
        assert_close(prim.softmax(x, temperature=number), oracle.softmax(wide(x) / number))
        gradient = oracle.softmax_backward(x, x) / number
        assert_close(prim.softmax_backward(x, x, temperature=number), gradient, cancelling=1e4)
        assert_array_equal(prim.scaled_sum([x], [number]), x * np.float32(number))
        assert_close(shifted_and_total(x, x, gain=number)[0], wide(x) * 2 * number)
        assert prim.logsumexp(x).shape == (12, 1)

    calls(1000, 1.0)
    before = prim.cache_info().misses
    for length in range(1001, 1024):
        calls(length, length / 999)
    assert prim.cache_info().misses == before


@pytest.mark.parametrize("axis", [None, (0, 1), [2, 1], (0, 2), (1,)])
@pytest.mark.parametrize(
    "layout",
    [np.asarray, np.asfortranarray, lambda x: x[::2], lambda x: x[..., 1:], lambda x: x[:, ::-1]],
    ids=["dense", "fortran", "every other", "padded", "reversed"],
)
def test_several_axes_again_on_other_data(simd, axis, layout):
    """Some layouts fold as views, and share a plan; the others need copies in every call."""
    axes = axis and tuple(axis)
    for seed in range(3):
        x = layout(logits((4, 3, 7), seed=seed))
        mask = logits(x.shape[1:], seed=seed + 3)
        powers = np.exp(wide(x) / (seed + 1))
        assert_close(prim.logsumexp(x, axis, temperature=seed + 1), np.log(powers.sum(axes)))
        masked = np.exp(wide(x) + mask)
        assert_close(prim.softmax(x, axis, mask=mask), masked / masked.sum(axes, keepdims=True))
        prim.softmax(x, axis, temperature=seed + 1, out=x)
        assert_close(x, powers / powers.sum(axes, keepdims=True))


def test_a_plugin_sees_every_problem(register):
    seen = []

    @register
    class Picky(prim.Implementation):
        name, op, supports = "picky", prim.SoftmaxForward, {"f32", "temperature"}

        def __init__(self, pd):
            seen.append((pd.axis_size, pd.op_desc.temperature))
            raise prim.Unimplemented("only looking")

        def build(self):
            raise AssertionError

    problems = list(itertools.product((1001, 1002), (1.0, 0.5)))
    for length, temperature in problems:
        x = logits((2, length))
        assert_close(prim.softmax(x, temperature=temperature), oracle.softmax(x / temperature))
    assert seen == problems


@pytest.mark.parametrize("words", [{"f16", "temperature"}, {"f32"}])
def test_a_plugin_that_cannot_serve_a_call_costs_it_nothing(register, monkeypatch, words):
    @register
    class Marker(prim.Implementation):
        name, op = "marker", prim.SoftmaxForward
        supports = words

        def build(self):
            return lambda ctx: ctx["dst"].write(7)

    x = logits((2, 1001))
    prim.softmax(x, temperature=0.5)
    assert (prim.softmax(x) == 7).all() == ("f32" in words)
    monkeypatch.delattr("prim.functions.calls._CheckedCall")
    assert_close(prim.softmax(x, temperature=0.7), oracle.softmax(wide(x) / 0.7))


SMALL = logits((4, 40))
REPEATED = {
    "strided": lambda: prim.softmax(SMALL.T),
    "row temperatures": lambda: prim.softmax(SMALL, temperature=np.arange(1.0, 5)),
    "logsumexp": lambda: prim.logsumexp(SMALL, 0),
    "all axes": lambda: prim.softmax(SMALL.T, None),
    "two axes": lambda: prim.logsumexp(SMALL.reshape(4, 5, 8), (1, 2)),
    "logsumexp of one element": lambda: prim.logsumexp(SMALL.reshape(-1, 1)),
    "entropy": lambda: prim.entropy(SMALL),
    "divergence": lambda: prim.divergence_with_grad(SMALL, SMALL / 2)[1],
    "loss": lambda: prim.cross_entropy(SMALL, np.arange(4)),
    "quantize": lambda: prim.quantize(SMALL, "s8", 0.1, 3),
    "convert": lambda: prim.convert(SMALL, np.float16, out=np.empty((4, 40), np.float16)),
    "sum": lambda: prim.scaled_sum([SMALL, SMALL]),
    "sample": lambda: prim.sample(SMALL, top_k=3, rng=0),
    "row function": lambda: scaled(SMALL, 2),
    "row function with two results": lambda: shifted_and_total(SMALL, SMALL[0])[0],
    "list": lambda: prim.cross_entropy(SMALL, [0, 1, 2, 3]),
    "attention": lambda: prim.attention(SMALL, SMALL, SMALL, causal=True),
}


@pytest.mark.parametrize("name", REPEATED)
def test_a_repeated_call_goes_straight_to_its_plan(simd, monkeypatch, name):
    first = REPEATED[name]()
    monkeypatch.delattr("prim.functions.calls._CheckedCall")
    assert_array_equal(REPEATED[name](), first, strict=True)


def test_an_unknown_object_layout_leaves_the_slower_implementations(monkeypatch):
    monkeypatch.setattr(object_layout, "DATA", object_layout.DATA - 1)
    object_layout._is_as_expected.cache_clear()
    try:
        verdicts = prim.Engine().explain(prim.SoftmaxForward(MemoryDesc.of(X)))
    finally:
        object_layout._is_as_expected.cache_clear()
    assert "lays its objects out" in verdicts[0].reason
    assert verdicts[-1].accepted


def test_the_log_sees_every_problem(settings, caplog):
    prim.softmax(logits((2, 1001)))
    settings("PRIM_VERBOSE", "profile_exec")
    prim.Engine()
    with caplog.at_level(logging.INFO, "prim"):
        prim.softmax(logits((2, 1001)))
        prim.softmax(logits((2, 1002)), temperature=0.5)
    options_and_dims = [message.split(",")[-3:-1] for message in caplog.messages]
    assert options_and_dims == [["axis:1", "2x1001"], ["axis:1 temperature:0.5", "2x1002"]]


@pytest.mark.slow
def test_a_sum_of_many_arrays(simd):
    rows = np.arange(32000 * 4, dtype=np.float64).reshape(32000, 4)
    for _ in range(2):
        assert_array_equal(prim.scaled_sum(list(rows)), rows.sum(0))


@pytest.mark.parametrize("through", ["function", "descriptor"])
def test_fresh_scales_take_bounded_memory(settings, through):
    settings("PRIM_PRIMITIVE_CACHE_CAPACITY", "64")
    engine = prim.Engine()
    arrays = list(logits((500, 8)))
    mds = [MemoryDesc.of(arrays[0])] * 500

    def call(number):
        scales = [number + 0.5] * 500
        if through == "function":
            prim.scaled_sum(arrays, scales)
        else:
            prim.Primitive(engine.primitive_desc(prim.Sum(mds, scales=scales)))

    call(0)
    tracemalloc.start()
    for number in range(1, 30):
        call(number)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1e6


def test_limits_are_refused_without_reading_on():
    md = MemoryDesc((2,), "f32")
    for call, limit in (
        (lambda: prim.scaled_sum(itertools.repeat(X)), MAX_SOURCES),
        (lambda: prim.Sum(itertools.repeat(md)), MAX_SOURCES),
        (lambda: prim.Attr(post_ops=itertools.repeat(prim.Eltwise("abs"))), 32),
        (lambda: MemoryDesc(itertools.repeat(1), "f32"), 12),
    ):
        with pytest.raises(InvalidArguments, match=f"at most {limit} "):
            call()


def test_a_plan_for_new_results_does_not_vouch_for_an_out(simd):
    read_only = np.zeros(SMALL.shape, np.float16)
    read_only.flags.writeable = False
    prim.convert(SMALL, prim.DataType.f16)
    with pytest.raises(InvalidArguments, match="writable"):
        prim.convert(SMALL, prim.DataType.f16, out=read_only)


def attention_of(x):
    tokens = x.reshape(1, *x.shape)
    dst, logsumexp = prim.attention(tokens, tokens, tokens, causal=True, return_logsumexp=True)
    return prim.attention_backward(tokens, tokens, tokens, dst, logsumexp, dst, causal=True)[0]


def by_row(x):
    return np.arange(len(x)) % x.shape[1]


ON_ANY_SHAPE = {
    "softmax": lambda x: prim.softmax(x, mask=x[0] > -3, causal=True),
    "columns": lambda x: prim.log_softmax(x, 0),
    "sliced": lambda x: prim.softmax_backward(x[:, 1:], x[:, :-1]),
    "all axes": lambda x: prim.logsumexp(x, None),
    "entropy": prim.entropy,
    "loss": lambda x: prim.cross_entropy_with_grad(x, by_row(x), label_smoothing=0.1)[1],
    "divergence": lambda x: prim.divergence(x, x * 2),
    "sample": lambda x: prim.sample(x, top_k=3, rng=0),
    "sum": lambda x: prim.scaled_sum([x, x], [2, 3]),
    "transpose": lambda x: prim.convert(x.T, "f16", out=np.empty(x.T.shape, np.float16)),
    "quantize": lambda x: prim.quantize(x, "s8", abs(x[0]) + 1, axis=1),
    "row function": lambda x: scaled(x, x[0]),
    "attention": attention_of,
}


@pytest.mark.parametrize(
    "name", [name if name in ("softmax", "loss") else slow(name) for name in ON_ANY_SHAPE]
)
def test_new_shapes_are_planned_only_by_class_of_size(simd, monkeypatch, name):
    """And a shape that another's plan serves gets the bits of its own."""
    planned = []
    plan = plans._plan
    monkeypatch.setattr(plans, "_plan", lambda *given: planned.append(1) or plan(*given))
    prim.clear_caches()
    arrays = [logits(shape) for shape in np.random.default_rng(0).integers(70, 200, (300, 2))]
    results = list(map(ON_ANY_SHAPE[name], arrays))
    assert 0 < len(planned) <= 12
    assert prim.cache_info().size <= 4
    for array, result in zip(arrays[::15], results[::15], strict=True):
        prim.clear_caches()
        assert_array_equal(ON_ANY_SHAPE[name](array), result)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_new_result_owns_its_memory_and_keeps_its_inputs_order(simd, order):
    for shape in ((3, 4, 20), (3, 4, 20), (5, 3, 21)):
        x = logits(shape).transpose(order)
        result = prim.convert(x, "f64")
        assert_array_equal(result, x)
        assert result.flags.owndata
        assert result.strides == tuple(2 * stride for stride in x.strides)
