"""The test kit catches deliberately broken implementations."""

import numpy as np
import pytest
from helpers import thorough
from numpy.lib.stride_tricks import as_strided

import prim
from prim.testing import CheckFailed, check_implementation


def softmax_with(fault):
    class Softmax(prim.Implementation):
        name, op = "acme:softmax", prim.SoftmaxForward
        supports = {"f32", "bf16", "temperature", "strided", "blocked"}

        def __init__(self, pd):
            super().__init__(pd)
            if fault == "declines":
                raise prim.Unimplemented("never")

        def build(self):
            return self.run

        @np.errstate(all="ignore")
        def run(self, ctx):
            axis, dst = -1 if fault == "axis" else self.pd.axis, ctx["dst"]
            if fault == "in place":
                dst.write(0)
            x = ctx["src"].numpy().astype(np.float32)
            if fault != "temperature":
                x /= np.float32(self.pd.op_desc.temperature)
            e = np.exp(x if fault == "overflow" else x - x.max(axis, keepdims=True))
            counted = e.take(range(min(e.shape[axis], 20)), axis) if fault == "tail" else e
            dst.write(e / counted.sum(axis, keepdims=True) * (1.0001 if fault == "sloppy" else 1))
            if fault == "overrun":
                as_strided(dst.raw(), (dst.raw().size + 1,))[-1] = 0
            elif fault == "gaps" and dst.raw().size > dst.md.size:
                values = dst.numpy().copy()
                dst.raw()[:] = 1
                dst.write(values)
            elif fault == "input":
                ctx["src"].raw()[-1] = 0
            elif fault == "raises":
                raise ZeroDivisionError

    return Softmax


def test_a_right_implementation_passes():
    assert check_implementation(softmax_with(None), variants=6).accepted > 150


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("axis", "ordinary values"),
        ("in place", r"in place \(dst is src\)"),
        ("temperature", "temperature="),
        ("overflow", "special values"),
        ("sloppy", "expected 1 "),
        ("overrun", "wrote outside dst"),
        ("gaps", "wrote outside dst"),
        ("input", "changed its input src"),
        ("raises", "ZeroDivisionError"),
        ("declines", "accepted no problem.*never"),
    ],
)
def test_a_broken_one_is_caught(fault, message):
    with pytest.raises(CheckFailed, match=message):
        check_implementation(softmax_with(fault))


def test_the_report_is_of_the_smallest_problem():
    with pytest.raises(CheckFailed) as raised:
        check_implementation(softmax_with("tail"), variants=1)
    assert raised.value.desc.src.size in range(21, 30)


def test_supports_without_a_usable_type_checks_nothing():
    cls = type("Odd", (softmax_with(None),), {"supports": {"s64"}})
    with pytest.raises(CheckFailed, match="accepted no problem"):
        check_implementation(cls)


@pytest.mark.parametrize("rounding", [thorough(np.rint), np.trunc])
def test_integer_results_must_be_rounded(rounding):
    class IntegerSum(prim.Implementation):
        name, op, supports = "acme:sum", prim.Sum, {"s8", "scales"}

        def build(self):
            pairs = lambda ctx: zip(self.pd.scales, ctx["src"], strict=True)  # noqa: E731
            return lambda ctx: ctx["dst"].write(rounding(sum(s * x.numpy() for s, x in pairs(ctx))))

    if rounding is np.rint:
        assert check_implementation(IntegerSum).accepted
    else:
        with pytest.raises(CheckFailed, match="ordinary values"):
            check_implementation(IntegerSum)
