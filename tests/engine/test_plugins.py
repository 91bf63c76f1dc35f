import attrs
import numpy as np
import oracle
import pytest
from helpers import assert_close, logits, run_code

import prim
from prim import InvalidArguments, MemoryDesc

MD, X, ENGINE = MemoryDesc((4, 6), "f32"), logits((4, 6)), prim.Engine()
DESC = prim.SoftmaxForward(MD)


def plugin(name="acme:softmax", run=lambda ctx: ctx["dst"].write(7), **members):
    defaults = {"name": name, "op": prim.SoftmaxForward, "build": lambda self: run}
    return type("Plugin", (prim.Implementation,), defaults | members)


def test_registration_takes_effect_at_once_and_old_pds_keep_theirs(register):
    before, expected = ENGINE.primitive_desc(DESC), prim.softmax(X)
    cls = register(plugin())
    during = ENGINE.primitive_desc(DESC)
    assert (prim.softmax(X) == 7).all()
    assert during.next_impl().impl_name == before.impl_name
    prim.unregister(cls)
    assert (prim.softmax(X) == expected).all()
    prim.Primitive(during).execute(src=X, dst=expected)
    assert (expected == 7).all()
    register(plugin(run=lambda ctx: ctx["dst"].write(8)))
    assert (prim.softmax(X) == 8).all()


def test_priorities(register):
    for name, priority in (("low", -1), ("middle", 50), ("high", 101)):
        register(plugin(name, priority=priority))
    names = [pd.impl_name.partition(":")[0] for pd in ENGINE.primitive_descs(DESC)]
    assert names == ["high", "simd", "numba", "middle", "ref", "low"]


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"name": "ref:any"}, "already"),
        ({"name": None}, "name"),
        ({"op": int}, "op"),
        ({"priority": "high"}, "priority"),
        ({"supports": "f32"}, "supports"),
        ({"build": prim.Implementation.build}, "build"),
    ],
)
def test_bad_classes(members, cause):
    with pytest.raises(InvalidArguments, match=cause):
        prim.register(plugin(**members))
    with pytest.raises(InvalidArguments, match="not registered"):
        prim.unregister(plugin())


@pytest.mark.parametrize(
    ("word", "desc", "attr"),
    [
        ("bf16", prim.SoftmaxForward(MD, MemoryDesc((4, 6), "bf16", "any")), None),
        ("temperature", prim.SoftmaxForward(MD, temperature=2), None),
        ("algorithm", prim.SoftmaxForward(MD, algorithm="log_softmax"), None),
        ("mask", prim.SoftmaxForward(MD, mask=MD), None),
        ("causal", prim.SoftmaxForward(MD, causal=True), None),
        ("strided", prim.SoftmaxForward(MD.transpose()), None),
        ("strided", prim.SoftmaxForward(MemoryDesc((4, 6), "f32", offset=1)), None),
        ("blocked", prim.SoftmaxForward(MemoryDesc((4, 6), "f32", "aB4b")), None),
        ("post_ops", DESC, prim.Attr(post_ops=[prim.Eltwise("abs")])),
        ("runtime_scales", DESC, prim.Attr(["dst"])),
    ],
)
def test_dispatch_declines_what_is_not_supported(register, word, desc, attr):
    register(plugin("plain"))
    register(plugin("able", supports={"float32", word}))
    assert ENGINE.explain(desc, attr)[0] == ("plain", f"does not support {word}")
    assert ENGINE.primitive_desc(desc, attr).impl_name == "able"


def test_layouts_and_scratch(register):
    transposed = MemoryDesc((4, 6), "f32", "ba")

    class Choosy(prim.Implementation):
        name, op = "choosy", prim.SoftmaxForward

        def __init__(self, pd):
            super().__init__(pd)
            self.choose_layout("dst", transposed)
            self.book_scratch("flag", MemoryDesc((3,), "u8"))
            self.book_scratch("exp", MemoryDesc((4, 6), "f64"))
            if pd.axis == 0:
                raise prim.Unimplemented("the axis must be innermost")

        def build(self):
            def run(ctx):
                e = ctx.scratch("exp").numpy()
                assert e.ctypes.data % 64 == 0
                np.exp(ctx["src"].numpy(), out=e, dtype=np.float64)
                ctx.scratch("flag").write(255)
                ctx["dst"].write(e / e.sum(1, keepdims=True))

            return run

    register(Choosy)
    pd, dst = ENGINE.primitive_desc(DESC), np.empty((4, 6), np.float32, order="F")
    assert (pd.dst_md, pd.next_impl().dst_md) == (transposed, MD)
    prim.Primitive(pd).execute(src=X, dst=dst)
    assert_close(dst, oracle.softmax(X))
    assert ENGINE.primitive_desc(prim.SoftmaxForward(MD, axis=0)).dst_md == MD
    assert "dst must be" in ENGINE.explain(prim.SoftmaxForward(MD, MD))[0].reason


def fail(*_):
    raise KeyError("oops")


@pytest.mark.parametrize("members", [{"__init__": fail}, {"build": fail}, {"run": fail}])
def test_an_exception_carries_the_plugins_name(register, members):
    register(plugin(**members))
    with pytest.raises(KeyError) as raised:
        prim.softmax(X)
    assert "oops" in str(raised.value) and "acme:softmax" in str(raised.value)


def test_labels_are_checked_for_a_plugin(register):
    register(plugin(op=prim.SoftmaxLossForward, supports={"f32", "s64"}, run=fail))
    with pytest.raises(InvalidArguments, match="row 2"):
        prim.cross_entropy(X, [0, 1, 6, 2])


def test_a_new_op(register):
    class ShiftPd(prim.PrimitiveDesc):
        def declare(self):
            return {"src": self.op_desc.src}, {"dst": self.follow(None, self.op_desc.src)}

    @attrs.frozen
    class Shift(prim.OpDesc):
        kind, pd_class = "shift", ShiftPd
        src: MemoryDesc
        by: float = 1.0

    with pytest.raises(prim.Unimplemented, match="no implementation"):
        ENGINE.primitive_desc(Shift(MD))
    register(plugin(op=Shift, run=lambda ctx: ctx["dst"].write(ctx["src"].numpy() + 1)))
    dst = np.empty_like(X)
    prim.Primitive(ENGINE.primitive_desc(Shift(MD))).execute(src=X, dst=dst)
    assert (dst == X + 1).all()
    with pytest.raises(prim.Unimplemented, match="does not support by"):
        ENGINE.primitive_desc(Shift(MD, by=2))


def test_a_misspelt_word_warns(register):
    with pytest.warns(UserWarning, match="'temprature'; did you mean 'temperature'"):
        register(plugin(supports={"f32", "temprature"}))


def test_options_with_factories_and_equal_values_of_other_types(register):
    class FillPd(prim.PrimitiveDesc):
        def declare(self):
            return {}, {"dst": self.op_desc.dst}

    @attrs.frozen
    class Fill(prim.OpDesc):
        kind, pd_class = "fill", FillPd
        dst: MemoryDesc
        value: object
        axes: tuple = attrs.Factory(tuple)
        rank: int = attrs.Factory(lambda self: self.dst.ndims, takes_self=True)

    def build(self):
        return lambda ctx: ctx["dst"].write(len(repr(self.pd.op_desc.value)))

    register(plugin(op=Fill, build=build))
    assert ENGINE.explain(Fill(MD, 1, (0,), 3))[0].reason == "does not support axes, rank"
    dst = np.empty_like(X)
    for value in (1, 1.0, True):
        prim.Primitive(ENGINE.primitive_desc(Fill(MD, value))).execute(dst=dst)
        assert dst[0, 0] == len(repr(value))


def test_a_broken_entry_point_warns_and_is_skipped(tmp_path):
    info = tmp_path / "broken-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[prim.implementations]\nbad = missing:X\nodd = os:sep\n"
    )
    result = run_code("print(check())", PYTHONPATH=tmp_path)
    assert result.stdout.startswith("simd")
    assert "'bad'" in result.stderr and "'odd'" in result.stderr
