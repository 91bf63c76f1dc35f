import itertools
import tracemalloc

import numpy as np
import oracle
import pytest
from helpers import DTYPES, INF, NAN, assert_close, execute, logits, wide
from numpy.testing import assert_array_equal

import prim
from prim import MemoryDesc

md = MemoryDesc.of
WALKS = [((37, 10), 1), ((9, 77), 1), ((5, 1001), 1), ((2, 7, 45), 1)]


def labels_for(shape, axis, soft=False):
    if soft:
        return oracle.softmax(logits(shape, seed=2), axis).astype(np.float32)
    labels = np.random.default_rng(1).integers(0, shape[axis], np.delete(shape, axis))
    labels.flat[1::4] = -100
    return labels


@pytest.mark.parametrize("data_type", DTYPES)
def test_loss_and_gradient(backend, data_type):
    for shape, axis in WALKS if data_type in ("f32", "bf16") else WALKS[1:2]:
        x, labels = logits(shape, data_type), labels_for(shape, axis)
        exact_loss, exact = oracle.cross_entropy(x, labels, axis)
        loss, gradient = prim.cross_entropy_with_grad(x, labels, axis=axis, loss_weight=0.5)
        assert loss.dtype == (np.float64 if data_type == "f64" else np.float32)
        assert_close(loss, exact_loss)
        assert_close(gradient, exact / 2, cancelling=0.01)
        assert prim.cross_entropy_with_grad(x, labels, axis=axis, loss_weight=0.5, out=x)[0] == loss
        assert_array_equal(x, gradient)


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(("shape", "axis"), [WALKS[1], WALKS[3]])
def test_every_combination_in_every_form(best, shape, axis, soft, weighted):
    x, labels = logits(shape), labels_for(shape, axis, soft)
    weight = np.abs(logits(shape[axis], seed=3)) if weighted else None
    for reduction, smoothing in itertools.product(["mean", "sum", "none"], [0, 0.2]):
        options = {"axis": axis, "reduction": reduction, "label_smoothing": smoothing}
        exact_loss, exact = oracle.cross_entropy(x, labels, weight=weight, **options)
        options["weight"] = md(weight) if weighted else None
        inputs, size = {"labels": labels, "weight": weight}, np.abs(exact).max()

        desc = prim.SoftmaxLossForward(md(x), md(labels), dst="any", diff_src="any", **options)
        fused = execute(best, desc, src=x, **inputs)
        assert_close(fused["loss"].numpy(), exact_loss)
        assert_close(fused["dst"].numpy(), oracle.softmax(x, axis))
        assert_close(fused["diff_src"].numpy(), exact, cancelling=size)

        desc = prim.SoftmaxLossBackward(md(labels), dst=md(x), **options)
        got = execute(best, desc, dst=fused["dst"].numpy(), **inputs)["diff_src"]
        assert_close(got.numpy(), exact, cancelling=size)

        saved = execute(
            best, prim.SoftmaxLossForward(md(x), md(labels), **options), src=x, **inputs
        )
        incoming = logits(np.shape(exact_loss), seed=4)
        desc = prim.SoftmaxLossBackward(md(labels), src=md(x), diff_loss=md(incoming), **options)
        inputs |= {"workspace": saved["workspace"].numpy(), "diff_loss": incoming}
        got = execute(best, desc, src=x, **inputs)["diff_src"]
        factor = np.expand_dims(incoming, axis) if incoming.ndim else incoming
        assert_close(got.numpy(), exact * factor, cancelling=size * 5)


@pytest.mark.parametrize("data_type", ["f32", "bf16"])
@pytest.mark.parametrize("case", [(64, 128, "AB32a64b"), (37, 45, "AB8a16b"), (10, 7, "AB3a5b")])
def test_libxsmm_form_on_the_packed_layout(best, data_type, case):
    *shape, tag = case
    x, packed = logits(shape, data_type) - 200, MemoryDesc(shape, data_type, tag)
    x, labels = x.astype(DTYPES[data_type]), (np.arange(shape[0]) * 5 % shape[1]).astype(np.int32)
    saved = execute(
        best, prim.SoftmaxLossForward(packed, md(labels), dst="any"), src=x, labels=labels
    )
    p = saved["dst"].numpy()
    assert_close(saved["loss"].numpy(), oracle.cross_entropy(x, labels)[0])
    assert_close(p, oracle.softmax(x))
    desc = prim.SoftmaxLossBackward(md(labels), dst=packed, loss_weight=3)
    gradient = execute(best, desc, dst=p, labels=labels)["diff_src"]
    assert gradient.md == packed
    assert_close(gradient.numpy(), (wide(p) - np.eye(shape[1])[labels]) * 3 / shape[0])


def test_workspaces_mix_between_implementations():
    x, labels, engine = logits((9, 77)) + 1000, np.arange(9), prim.Engine()
    forward = prim.SoftmaxLossForward(md(x), md(labels))
    backward = prim.SoftmaxLossBackward(md(labels), src=md(x))
    for first, second in itertools.permutations(["simd", "ref"]):
        loss, workspace, gradient = np.empty((), "f"), np.empty((9, 2), "f"), np.empty_like(x)
        shared = {"src": x, "labels": labels, "workspace": workspace}
        prim.Primitive(engine.primitive_desc(forward, impl=first)).execute(**shared, loss=loss)
        prim.Primitive(engine.primitive_desc(backward, impl=second)).execute(
            **shared, diff_src=gradient
        )
        assert_array_equal(workspace[:, 0], x.max(1))
        assert_close(gradient, oracle.cross_entropy(x, labels)[1])


@pytest.mark.parametrize(("shape", "axis"), WALKS)
def test_ignored_rows(backend, shape, axis):
    x, labels = logits(shape), labels_for(shape, axis)
    expected = prim.cross_entropy_with_grad(x, labels, axis=axis)
    for poison in (NAN, -INF, INF):
        np.moveaxis(x, axis, -1)[labels == -100] = poison
        loss, gradient = prim.cross_entropy_with_grad(x, labels, axis=axis)
        assert loss == expected[0]
        assert_array_equal(gradient, expected[1])
        assert not np.moveaxis(gradient, axis, -1)[labels == -100].any()
    loss, gradient = prim.cross_entropy_with_grad(x, np.full_like(labels, -100), axis=axis)
    assert loss == 0 and not gradient.any()


def test_infinite_logits_and_dominant_classes(best):
    x = np.float32([[-INF, 0]])
    assert prim.cross_entropy(x, np.float32([[0, 1]])) == 0 == prim.cross_entropy(x, [1])
    assert prim.cross_entropy(x, [0]) == INF
    assert prim.cross_entropy(x, [0], weight=np.float32([0, 1])) == 0
    loss, gradient = prim.cross_entropy_with_grad(np.float32([20, 0]), 0)
    assert_close(loss, np.float64(2.0611536e-9))
    assert_close(gradient, np.float64([-2.0611536e-9, 2.0611536e-9]))


def test_a_mean_over_no_rows_is_zero():
    assert prim.cross_entropy(np.zeros((0, 5)), []) == 0


def test_many_rows_are_added_in_f64(simd):
    x = np.tile(np.float32([0.1, 0.7]), (2**21, 1))
    loss = prim.cross_entropy(x, np.zeros(2**21, np.uint8))
    assert_close(loss, -oracle.log_softmax(x[0])[0])


@pytest.mark.parametrize("bad", [10, -1, 2**32 + 1, -(2**63)])
def test_a_bad_label_names_its_row_and_nothing_is_written(best, bad):
    x, labels, loss = logits((37, 10)), np.zeros(37, np.int64), np.full((), 7, np.float32)
    pd = best.primitive_desc(prim.SoftmaxLossForward(md(x), md(labels), diff_src="any"))
    context = prim.Primitive(pd).bind(src=x, labels=labels, loss=loss, diff_src=x)
    labels[35] = bad
    for call in (context.execute, lambda: prim.cross_entropy_with_grad(x, labels, out=x)):
        with pytest.raises(prim.InvalidArguments, match=f"labels.*got {bad} in row 35"):
            call()
    assert loss == 7
    assert_array_equal(x, logits((37, 10)))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", ">i8"])
def test_labels_of_any_integer_type(simd, dtype):
    x, labels = logits((9, 77)), np.arange(18)[::2]
    got = prim.cross_entropy(x, np.arange(18).astype(dtype)[::2], ignore_index=4)
    assert_close(got, oracle.cross_entropy(x, labels, ignore_index=4)[0])


@pytest.mark.parametrize("shape", [(256, 8000), (2, 10**6)])
def test_in_place_needs_no_second_copy(simd, shape):
    x, labels = logits(shape, "bf16"), np.arange(shape[0])
    prim.cross_entropy_with_grad(x, labels, out=x)
    tracemalloc.start()
    prim.cross_entropy_with_grad(x, labels, out=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2 if shape[0] == 2 else peak < x.nbytes / 10
