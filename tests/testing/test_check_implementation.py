"""The test kit catches deliberately broken implementations."""

import attrs
import numpy as np
import pytest
from helpers import slow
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


@pytest.mark.parametrize("rounding", [slow(np.rint), np.trunc])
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


@pytest.mark.parametrize("scratch_type", ["f32", "f64", "bf16", "f16"])
@pytest.mark.parametrize(
    ("leak", "poison"),
    [(lambda stale: stale * 0, "nan"), (lambda stale: np.fmax(stale, 1e30) * 0, "inf")],
)
def test_a_result_that_depends_on_stale_scratch_is_caught(scratch_type, leak, poison):
    class Copy(prim.Implementation):
        name, op, supports = "acme:copy", prim.Reorder, {"f32"}

        def __init__(self, pd):
            super().__init__(pd)
            self.book_scratch("first", prim.MemoryDesc((3,), "u8"))
            self.book_scratch("stale", prim.MemoryDesc((5,), scratch_type))

        def build(self):
            return self.run

        @np.errstate(invalid="ignore")
        def run(self, ctx):
            ctx["dst"].write(ctx["src"].numpy() + leak(float(ctx.scratch("stale").numpy()[-1])))

    with pytest.raises(CheckFailed, match=f"scratch started full of {poison}"):
        check_implementation(Copy)


class GatherPd(prim.PrimitiveDesc):
    checked_inputs = ("indices",)

    def declare(self):
        src, indices = self.op_desc.src, self.op_desc.indices
        return {"src": src, "indices": indices}, {"dst": prim.MemoryDesc(indices.dims, "f32")}

    def check_values(self, arguments):
        if not np.isin(arguments["indices"], range(self.src_md.size)).all():
            raise prim.InvalidArguments("indices: out of range")


@attrs.frozen
class Gather(prim.OpDesc):
    kind, pd_class = "gather", GatherPd
    src: prim.MemoryDesc
    indices: prim.MemoryDesc


def check_gather(inputs, shift=0):
    class Take(prim.Implementation):
        name, op, supports = "acme:gather", Gather, {"f32", "s32"}

        def build(self):
            return lambda ctx: ctx["dst"].write(ctx["src"].numpy()[ctx["indices"].numpy() - shift])

    return check_implementation(
        Take,
        problems=[
            Gather(prim.MemoryDesc((n,), "f32"), prim.MemoryDesc((7,), "s32")) for n in (3, 9)
        ],
        reference=lambda pd, values: {"dst": np.take(values["src"], values["indices"])},
        inputs=inputs,
    )


def test_the_caller_supplies_valid_indices():
    def valid(pd, rng):
        return {"indices": rng.integers(0, pd.src_md.size, 7)}

    assert check_gather(valid).accepted == 2
    with pytest.raises(CheckFailed, match="ordinary values: dst"):
        check_gather(valid, shift=1)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"indices": [0] * 7}, "a function"),
        (lambda pd, rng: [0] * 7, "by name"),
        (lambda pd, rng: {"offsets": [0] * 7}, "src, indices, got 'offsets'"),
        (lambda pd, rng: {"indices": [0]}, r"shape \(7,\), got \(1,\)"),
    ],
)
def test_bad_inputs_are_the_callers_mistake(inputs, cause):
    with pytest.raises(prim.InvalidArguments, match=f"inputs: .*{cause}"):
        check_gather(inputs)
