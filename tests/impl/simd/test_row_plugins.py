"""Plugins on the row engine: their results, the plans that they share, and their mistakes."""

import importlib
from typing import Any

import attrs
import numpy as np
import oracle
import pytest
from helpers import ROOT, assert_close, logits, run, slow, wide

import prim
from prim import kernel
from prim.desc.primitive_desc import state_of
from prim.kernel import RowImplementation, Var, exp, loop, sum_lanes, where
from prim.testing import check_implementation


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/plugin")
    return importlib.import_module("prim_example")


def plugin(body, op=prim.SoftmaxForward, **members):
    members |= {"name": "test:rows", "op": op, "body": staticmethod(body)}
    return type("Plugin", (RowImplementation,), members)


def source(at):
    return at.load("src")


@pytest.mark.parametrize(
    ("shape", "axis", "data_type"),
    [
        ((7, 101), 1, "f32"),
        ((1, 300007), 1, "f32"),
        slow((301, 5), 1, "bf16"),
        slow((20011, 19), 0, "f32"),
        slow((1, 300007), 1, "f16"),
        slow((3, 50, 37), 1, "f64"),
    ],
)
def test_the_example_softmax(example, simd, only, register, shape, axis, data_type):
    register(example.RowSoftmax)
    x = logits(shape, data_type)
    exact = oracle.softmax(wide(x) / 2, axis)
    with only("example"):
        assert_close(prim.softmax(x, axis, temperature=2.0), exact)
        assert_close(prim.softmax(x, axis, temperature=2.0, out=x), exact)


@pytest.mark.slow
def test_the_example_softmax_passes_the_kit(example):
    assert check_implementation(example.RowSoftmax, variants=2).accepted > 60


def test_new_shapes_and_temperatures_share_a_plan(example, simd, only, register):
    register(example.RowSoftmax)
    with only("example"):
        prim.softmax(logits((20, 101)))
        misses = prim.cache_info().misses
        for rows, temperature in ((21, 0.5), (25, 1.0), (30, 3)):
            x = logits((rows, 80 + rows))
            exact = oracle.softmax(wide(x) / temperature)
            assert_close(prim.softmax(x, temperature=temperature), exact)
        assert prim.cache_info().misses == misses
        with pytest.raises(prim.Unimplemented, match="temperature is outside 1e-09 to 1e"):
            prim.softmax(x, temperature=1e12)


def marker(rows):
    """No softmax gives this, so a result shows who ran."""
    rows.write(dst=lambda at: -rows.scalar("temperature"))


@pytest.mark.parametrize(
    ("supports", "limits", "served"),
    [
        ({"f32"}, (0.1, 10), {1.0}),
        ({"f32", "temperature"}, (0.1, 2), {0.5, 1.0, 2.0}),
        ({"f32", "temperature"}, (-np.inf, np.inf), {0.5, 1.0, 2.0, 4.0}),
    ],
)
def test_a_plan_serves_only_what_dispatch_would(simd, register, supports, limits, served):
    register(plugin(marker, supports=supports, scalars={"temperature": limits}))
    x = logits((7, 101))
    for temperature in (1.0, 2.0, 4.0, 1.0, 0.5, 4.0):
        result = prim.softmax(x, temperature=temperature)
        if temperature in served:
            assert (result == -temperature).all()
        else:
            assert_close(result, oracle.softmax(wide(x) / temperature))
    for temperature in (0.0, -1.0, np.nan, np.inf):
        with pytest.raises(prim.InvalidArguments, match="temperature"):
            prim.softmax(x, temperature=temperature)
    every_other = logits((14, 101))[::2]
    assert_close(prim.softmax(every_other), oracle.softmax(every_other))


class _StatisticsPd(prim.PrimitiveDesc):
    def declare(self):
        op = self.op_desc
        assert op.src.size / 2 >= 0 if op.divides else True  # a symbolic size cannot
        inputs = {"src": op.src, "shift": op.shift, "mask": op.mask}
        return inputs, {"dst": self.follow(op.dst, op.src), "total": op.total}


@attrs.frozen
class Statistics(prim.OpDesc):
    kind, pd_class, optional_tensors = "statistics", _StatisticsPd, ("mask",)
    src: Any
    shift: Any
    dst: Any
    total: Any
    mask: Any = None
    axis: int = -1
    mean: bool = False
    divides: bool = False
    gain: float = 1.0


def statistics_body(rows):
    shift = rows.load("shift")

    @rows.keep
    def shifted(at):
        x = at.load("src") + at[shift]
        return where(at.load("mask") != 0, x, 0.0) if rows.type_of("mask") else x

    largest = rows.max(source)  # a pass that does not use the kept term
    total = rows.sum(shifted) * rows.scalar("gain")
    total = total / rows.length if rows.option("mean") else total
    rows.write(dst=lambda at: shifted(at) - at[largest] + at.load("src"), total=total)


@pytest.fixture
def statistics(register):
    supports = {"f32", "bool", "strided", "mask", "mean", "gain", "divides"}
    register(plugin(statistics_body, Statistics, supports=supports, scalars={"gain": (0, 9)}))
    outputs = {"dst": "src", "total": "src"}
    return prim.function(
        Statistics, inputs=("src", "shift", "mask"), outputs=outputs, per_row=["total"]
    )


@pytest.mark.parametrize(
    ("shape", "axis", "masked", "options"),
    [
        ((5, 77), 1, True, {"mean": True}),
        ((0, 77), 1, False, {}),
        slow((5, 77), 1, False, {"divides": True}),
        slow((1, 300007), 1, False, {}),
        slow((30, 45), 0, True, {}),
    ],
)
def test_a_new_op_with_options_and_per_row_tensors(simd, statistics, shape, axis, masked, options):
    x = logits(shape)
    shift = logits(shape[1 - axis], seed=1)
    mask = logits(shape[-1], seed=2) > 0 if masked else None
    shifted = (wide(x) + np.expand_dims(shift, axis)) * (mask if masked else 1)
    for gain in (1, 2.5):
        dst, total = statistics(x, shift, mask, axis=axis, gain=gain, **options)
        assert_close(dst, shifted - x.max(axis, keepdims=True) + x, cancelling=20)
        scale = gain / shape[axis] if "mean" in options else gain
        assert_close(total, shifted.sum(axis) * scale, cancelling=shape[axis] * scale)


@pytest.mark.parametrize(
    ("shape", "axis"), [((5, 70), 1), slow((1, 300007), 1), slow((900, 33), 0)]
)
def test_a_body_with_only_a_per_row_output(simd, only, register, shape, axis):
    def body(rows):
        top = rows.max(source)
        rows.write(dst=top + kernel.log(rows.sum(lambda at: exp(source(at) - at[top]))))

    register(plugin(body, prim.LogSumExp))
    x = logits(shape)
    with only("test"):
        assert_close(prim.logsumexp(x, axis), np.log(np.exp(wide(x)).sum(axis)))


def test_a_tensor_of_other_dims_than_the_body_needs(statistics):
    with pytest.raises(TypeError, match=r"shift per row, which needs dims \(5,\), not \(4,\)"):
        statistics(logits((5, 77)), logits(4))


def test_the_passes_are_derived(example):
    desc = prim.SoftmaxForward(prim.MemoryDesc((7, 101), "f32"))
    pd = desc.pd_class(desc, prim.Attr(), prim.Engine())
    (stage,) = example.RowSoftmax(pd).launch.stages
    passes = stage.options[1].passes
    assert (passes.reductions, passes.kept, passes.keep_in) == ((1, 1), 1, "dst")
    assert state_of(pd).scratch_end < 4096


@pytest.mark.parametrize("data_type", ["f32", "f64"])
def test_a_body_may_use_all_the_maths(register, data_type):
    def body(rows):
        def term(at):
            x = source(at)
            for name in ("sqrt", "exp", "exp_nonpositive", "expm1", "log", "log1p", "tanh"):
                x = getattr(kernel, name)(x)
            return kernel.muladd(kernel.power(x, x), kernel.minimum(x, 1.0), abs(x))

        rows.write(dst=term)

    register(plugin(body))
    desc = prim.SoftmaxForward(prim.MemoryDesc((7, 101), data_type))
    assert prim.Engine().primitive_desc(desc).impl_name == "test:rows"


def forgets_to_spread(rows):
    top = rows.max(source)
    rows.write(dst=lambda at: source(at) - top)


def gives_a_per_row_term(rows):
    top = rows.max(source)
    rows.write(dst=lambda at: top)


def computes_within_the_pass(rows):
    total = rows.sum(source)
    rows.write(dst=lambda at: at[1.0 / total])


def reassigns(rows):
    top = rows.max(source)
    kept = rows.keep(lambda at: source(at) - at[top])
    top = rows.sum(kept)
    rows.write(dst=kept)


def writes_too_soon(rows):
    rows.write(dst=source)
    rows.sum(source)


def loops(rows):
    for _ in loop(0, rows.length):
        rows.sum(source)
    rows.write(dst=source)


def branches_on_a_scalar(rows):
    rows.write(dst=source if rows.scalar("temperature") == 1 else lambda at: 0.0)


def leaks_elements(rows):
    seen = []
    rows.sum(lambda at: seen.append(source(at)) or seen[-1])
    rows.write(dst=lambda at: seen[-1])


def differs_each_time():
    runs = []

    def body(rows):
        runs.append(None)
        for _ in runs:
            rows.sum(source)
        rows.write(dst=source)

    return body


MISTAKES = [
    (forgets_to_spread, r"rows and elements are mixed: .* at\[value\]"),
    (gives_a_per_row_term, "expected a float per element"),
    (computes_within_the_pass, "before the pass"),
    (reassigns, "assigned again"),
    (writes_too_soon, "must be the last pass"),
    (loops, "without loop"),
    (branches_on_a_scalar, "only known at run time"),
    (leaks_elements, "is used after it"),
    (differs_each_time(), "declares reductions"),
    (lambda rows: rows.sum(source), "must end with rows.write"),
    (lambda rows: rows.write(src=source), r"expected the outputs \['dst'\]"),
    (lambda rows: rows.write(dst=rows.sum(source)), "uses dst per row"),
    (lambda rows: rows.write(dst=lambda at: at.load("dst")), "one of the inputs"),
    (lambda rows: rows.write(dst=lambda at: source(at) > 0), "expected a float"),
    (lambda rows: rows.write(dst=lambda at: None), "got None"),
    (lambda rows: rows.write(dst=lambda at: at[source(at)]), "expected a float per row"),
    (lambda rows: rows.write(dst=lambda at: at[rows.sum(source)]), "cannot start a pass"),
    (lambda rows: rows.write(dst=lambda at: sum_lanes(source(at))), "lane by lane"),
    (lambda rows: rows.write(dst=lambda at: Var(source(at)).value), "lane by lane"),
    (lambda rows: rows.write(dst=lambda at: exp(source(at)).lane(0)), "lane by lane"),
    (lambda rows: rows.sum("src"), "expected a term"),
    (lambda rows: rows.option("temperature"), "use rows.scalar"),
    (lambda rows: rows.scalar("axis"), "listed in the class's scalars"),
]


@pytest.mark.parametrize(("body", "cause"), MISTAKES)
def test_a_mistake_in_the_body(register, body, cause):
    register(plugin(body, scalars={"temperature": (0.1, 10)}))
    out = np.zeros((7, 101), np.float32)
    with pytest.raises(TypeError, match=f"{cause}.*test:rows"):
        prim.softmax(logits(out.shape), out=out)
    assert not out.any()


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"__init__": lambda self, pd: None}, "__init__: cannot be overridden"),
        ({"build": lambda self: None}, "build: cannot be overridden"),
        ({"body": lambda self, rows: None}, "expected a static method"),
        ({"scalars": ["temperature"]}, "least, most"),
        ({"scalars": {"temperature": (2, 1)}}, "least, most"),
    ],
)
def test_a_mistake_in_the_class(members, cause):
    with pytest.raises(prim.InvalidArguments, match=cause):
        type("Plugin", (RowImplementation,), members)


def test_what_a_body_cannot_do_is_declined(register):
    def body(rows):
        if rows.option("algorithm") != "softmax":
            raise prim.Unimplemented("no logarithms")
        rows.write(dst=source)

    register(plugin(body, supports={"f32", "algorithm", "post_ops", "row_temperature"}))
    md = prim.MemoryDesc((7, 101), "f32")

    def reason(attr=None, **fields):
        return prim.Engine().explain(prim.SoftmaxForward(md, **fields), attr)[0].reason

    assert reason() is None
    assert reason(algorithm="log_softmax") == "no logarithms"
    assert reason(prim.Attr(post_ops=[prim.Eltwise("relu")])) == "a body takes no post_ops"
    assert "cannot check" in reason(row_temperature=prim.MemoryDesc((7,), "f32"))


@pytest.mark.slow
def test_a_body_is_kept_on_disk_until_its_source_changes(tmp_path):
    script = """
import numpy as np, prim
from prim.kernel import RowImplementation
def value():
    return {}
@prim.register
class Mine(RowImplementation):
    name, op = "mine", prim.SoftmaxForward
    def body(rows):
        rows.write(dst=lambda at: value())
print(prim.softmax(np.ones(50, np.float32))[0], prim.cache_info().kernels_compiled)
"""
    outputs = []
    for value in (1.0, 1.0, 2.0):
        (tmp_path / "mine.py").write_text(script.format(value))
        outputs.append(run(tmp_path / "mine.py").stdout.split())
    assert outputs[1:] == [["1.0", "0"], ["2.0", "1"]]
