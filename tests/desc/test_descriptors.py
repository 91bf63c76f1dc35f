import pickle

import numpy as np
import pytest

import prim
from prim import Attr, Binary, Eltwise, InvalidArguments
from prim import MemoryDesc as M

X, LABELS, ENGINE = M((4, 6), "f32"), M((4,), "s64"), prim.Engine()
pd_of = ENGINE.primitive_desc


@pytest.mark.parametrize(
    "desc",
    [
        prim.SoftmaxForward(X, temperature=2, mask=M((6,), "bool"), causal=True),
        prim.SoftmaxBackward(X, algorithm="log_softmax"),
        prim.SoftmaxLossForward(X, LABELS, dst="any", reduction="none"),
        prim.SoftmaxLossBackward(LABELS, src=X),
        prim.Sum([X, X], scales=np.array([1, 2])),
        prim.Reorder(X, M((4, 6), "bf16", "ba")),
        prim.LogSumExp(X, axis=0),
        Attr(["dst"], [Eltwise("relu"), Binary("add", X)], "user"),
    ],
    ids=lambda desc: type(desc).__name__,
)
def test_frozen_hashable_picklable_and_readable(desc):
    assert {desc: 1}[pickle.loads(pickle.dumps(desc))] == 1
    assert eval(repr(desc), vars(prim)) == desc
    with pytest.raises(AttributeError):
        desc.src = None


def test_spellings_of_one_problem_are_equal():
    plain = prim.SoftmaxForward(X, axis=1, algorithm="log_softmax", temperature=2.0)
    odd = prim.SoftmaxForward(X, axis=np.int8(-1), algorithm="Log_Softmax", temperature=np.int64(2))
    assert plain == odd


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: prim.SoftmaxForward(np.zeros(3)), "src: expected a MemoryDesc"),
        (lambda: prim.SoftmaxForward(M((4, 6), "f32", "any")), "src.*concrete"),
        (lambda: prim.SoftmaxForward(M((4, 6), "s32")), "src.*s32"),
        (lambda: prim.SoftmaxForward(M((), "f32")), "axis"),
        (lambda: prim.SoftmaxForward(X, M((6, 4), "f32")), r"dst.*\(4, 6\).*\(6, 4\)"),
        (lambda: prim.SoftmaxForward(X, M((4, 6), "f32", strides=(0, 1))), "dst.*broadcast"),
        (lambda: prim.SoftmaxForward(X, axis=2), "axis.*-2 to 1, got 2"),
        (lambda: prim.SoftmaxForward(X, axis=1.0), "axis"),
        (lambda: prim.SoftmaxForward(X, axis=True), "axis"),
        (lambda: prim.SoftmaxForward(X, algorithm="max"), "algorithm.*'max'"),
        (lambda: prim.SoftmaxForward(X, prop_kind="backward"), "prop_kind"),
        (lambda: prim.SoftmaxForward(X, temperature=0), "temperature"),
        (lambda: prim.SoftmaxForward(X, temperature=np.inf), "temperature"),
        (lambda: prim.SoftmaxForward(X, temperature="2"), "temperature"),
        (lambda: prim.SoftmaxForward(X, mask=M((6,), "u8")), r"astype\(bool\)"),
        (lambda: prim.SoftmaxForward(X, mask=M((4,), "bool")), "mask.*broadcast"),
        (lambda: prim.SoftmaxForward(X, axis=0, causal=True), "causal.*last axis"),
        (lambda: prim.SoftmaxForward(X, causal="no"), "causal"),
        (lambda: prim.SoftmaxForward(X, masked_rows="one"), "masked_rows"),
        (lambda: prim.SoftmaxBackward(X, M((4, 7), "f32")), "diff_dst"),
        (lambda: prim.SoftmaxLossForward(M((2, 3, 4), "f32"), M((2, 4), "s32")), "axis.*required"),
        (lambda: prim.SoftmaxLossForward(X, M((4,), "f32")), "labels.*probabilities"),
        (lambda: prim.SoftmaxLossForward(X, M((5,), "s32")), "labels.*indices"),
        (lambda: prim.SoftmaxLossForward(X, LABELS, weight=M((4,), "f32")), "weight"),
        (lambda: prim.SoftmaxLossForward(X, LABELS, label_smoothing=1.5), "label_smoothing"),
        (lambda: prim.SoftmaxLossForward(X, LABELS, ignore_index=2**63), "ignore_index"),
        (lambda: prim.SoftmaxLossForward(X, LABELS, reduction="avg"), "reduction"),
        (lambda: prim.SoftmaxLossBackward(LABELS), "exactly one.*neither"),
        (lambda: prim.SoftmaxLossBackward(LABELS, src=X, dst=X), "exactly one.*both"),
        (lambda: prim.SoftmaxLossBackward(LABELS, src=X, diff_loss=M((4,), "f32")), "diff_loss"),
        (lambda: prim.Sum([]), "at least one"),
        (lambda: prim.Sum(X), "sequence"),
        (lambda: prim.Sum([X, M((4, 7), "f32")]), r"src\[1\]"),
        (lambda: prim.Sum([X, X], scales=[1]), "scales"),
        (lambda: prim.Reorder(X, M((4, 6), "f32", "any")), "dst.*concrete"),
        (lambda: prim.LogSumExp(X, X), r"dst.*\(4, 1\)"),
        (lambda: Eltwise("gelu"), "algorithm"),
        (lambda: Eltwise("clip", 1, 0), "alpha <= beta"),
        (lambda: Binary("select", X), "algorithm"),
        (lambda: Attr(runtime_scales=["mask"]), "runtime_scales"),
        (lambda: Attr(post_ops=["relu"]), "post_ops"),
        (lambda: Attr(post_ops=[Eltwise("abs")] * 33), "at most 32"),
        (lambda: pd_of(prim.SoftmaxForward(X), Attr(post_ops=[Binary("add", LABELS)])), "rank"),
        (lambda: pd_of(X), "desc"),
        (lambda: pd_of(prim.SoftmaxForward(X), "user"), "attr"),
    ],
)
def test_refused(make, cause):
    with pytest.raises(InvalidArguments, match=cause):
        make()


def test_softmax_queries():
    src = M((2, 3, 4, 5, 6), "bf16", "ndhwc")
    desc = prim.SoftmaxForward(src, M(src.dims, "f32", "any"), axis=2)
    pd, dst = pd_of(desc), M(src.dims, "f32", "ndhwc")
    expected = {
        **{"op_desc": desc, "attr": Attr(), "engine": ENGINE, "impl_name": f"simd:{ENGINE.isa}"},
        **{"kind": "softmax", "n_inputs": 1, "n_outputs": 1, "has_zero_dim_memory": False},
        **{"inputs": {"src": src}, "outputs": {"dst": dst}, "src_md": src, "dst_md": dst},
        **dict.fromkeys(["scratchpad_md", "workspace_md", "diff_src_md", "diff_dst_md"]),
        **{"axis": 2, "ndims": 5, "outer_size": 6, "axis_size": 4, "inner_size": 30},
        **{"outer_stride": 1, "is_fwd": True, "prop_kind": "forward_training"},
        **{"MB": 2, "C": 3, "D": 4, "H": 5, "W": 6, "algorithm": "softmax"},
    }
    assert {name: pd.query(name) for name in expected} == expected
    assert isinstance(pd, desc.pd_class)
    assert (pd.arg_md("dst"), pd.arg_md("mask")) == (dst, None)
    assert pd.info == (
        f"cpu,softmax,{pd.impl_name},forward_training,"
        "src:bf16::blocked:acdeb: dst:f32:a:blocked:acdeb:,,axis:2,2x3x4x5x6"
    )
    with pytest.raises(InvalidArguments, match=r"axis_size.*got 'scales'"):
        pd.query("scales")
    small = pd_of(prim.SoftmaxBackward(M((7, 0), "f32"), axis=0))
    assert (small.MB, small.C, small.D, small.H, small.W, small.outer_stride) == (7, 0, 1, 1, 1, 1)
    assert (small.is_fwd, small.has_zero_dim_memory, small.src_md) == (False, True, None)


def test_any_follows_the_inputs():
    blocked, transposed = M((4, 6), "bf16", "aB4b"), M((4, 6), "f16", "ba")
    assert pd_of(prim.SoftmaxForward(X.submemory((4, 5), (0, 1)))).dst_md == M((4, 5), "f32")
    assert pd_of(prim.SoftmaxBackward(X, transposed)).diff_src_md == transposed
    pd = pd_of(prim.Sum([X, blocked, X]))
    assert (pd.dst_md, pd.src_md) == (M((4, 6), "f32", "aB4b"), (X, blocked, X))
    assert (pd.n_inputs, pd.scales) == (3, (1, 1, 1))
    assert pd_of(prim.LogSumExp(transposed)).dst_md.same_layout(M((4, 1), "f32"))


@pytest.mark.parametrize(
    ("options", "outputs"),
    [
        ({}, ["loss", "workspace"]),
        ({"prop_kind": "forward_inference"}, ["loss"]),
        ({"dst": "any"}, ["loss", "dst"]),
        ({"dst": "any", "diff_src": "any"}, ["loss", "dst", "diff_src"]),
    ],
)
def test_loss_outputs(options, outputs):
    pd = pd_of(prim.SoftmaxLossForward(M((4, 6), "bf16"), LABELS, **options))
    assert list(pd.outputs) == outputs
    assert pd.arg_md("loss") == M((), "f32")


def test_hints_are_checked():
    forward, loss = pd_of(prim.SoftmaxForward(X)), pd_of(prim.SoftmaxLossForward(X, LABELS))
    assert pd_of(prim.SoftmaxBackward(X), hint=forward).diff_src_md == X
    assert (
        pd_of(prim.SoftmaxLossBackward(LABELS, src=X), hint=loss).workspace_md == loss.workspace_md
    )
    for desc, hint, cause in (
        (prim.SoftmaxBackward(X, axis=0), forward, "axis"),
        (prim.SoftmaxBackward(X, temperature=2), forward, "temperature"),
        (prim.SoftmaxBackward(M((4, 7), "f32")), forward, "dims"),
        (prim.SoftmaxBackward(X), loss, "SoftmaxForward"),
        (prim.SoftmaxLossBackward(LABELS, src=X, reduction="sum"), loss, "reduction"),
        (prim.SoftmaxForward(X), forward, "backward"),
    ):
        with pytest.raises(InvalidArguments, match=f"hint.*{cause}"):
            pd_of(desc, hint=hint)
