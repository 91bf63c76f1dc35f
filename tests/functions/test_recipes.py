"""Softcap, temperature and z-loss; masks in the backward pass and in logsumexp."""

import itertools

import numpy as np
import oracle
import pytest
import scipy.special
from helpers import INF, NAN, assert_close, execute, logits, slow, wide
from numpy.testing import assert_array_equal

import prim

RECIPE = {"softcap": 5.0, "temperature": 0.7, "z_loss": 0.01}


def labelled(shape, axis, data_type="f32"):
    labels = np.random.default_rng(1).integers(0, shape[axis], np.delete(shape, axis))
    labels.flat[1::3] = -100
    return logits(shape, data_type), labels


def assert_loss(x, labels, **options):
    expected, gradient = oracle.cross_entropy(x, labels, **options)
    assert_close(prim.cross_entropy(x, labels, **options), expected, cancelling=1)
    loss, found = prim.cross_entropy_with_grad(x, labels, out=x, **options)
    assert_close(loss, expected, cancelling=1)
    assert_close(found, gradient, cancelling=2 * np.abs(gradient).max())


@pytest.mark.parametrize("data_type", ["f32", slow("bf16")])
@pytest.mark.parametrize(("shape", "axis"), [((7, 333), 1), ((2, 19, 37), 1), ((2, 300001), 1)])
def test_the_whole_recipe_in_place(backend, shape, axis, data_type):
    assert_loss(*labelled(shape, axis, data_type), axis=axis, **RECIPE)


@pytest.mark.parametrize("reduction", ["mean", slow("none")])
@pytest.mark.parametrize("option", RECIPE)
def test_each_option_with_weights_and_smoothing(best, option, reduction):
    weight = np.linspace(0.2, 3, 77, dtype=np.float32)
    options = {option: RECIPE[option], "weight": weight, "reduction": reduction}
    assert_loss(*labelled((9, 77), 1), label_smoothing=0.1, **options)


def test_probabilities_as_labels(best):
    targets = oracle.softmax(logits((9, 77), seed=1)).astype(np.float32)
    assert_loss(logits((9, 77)), targets, **RECIPE)


def test_the_softcap_keeps_minus_infinity_and_bounds_plus_infinity(best):
    x, labels = labelled((9, 77), 1)
    labels = np.minimum(labels, 50)
    x[:, 60:], x[:, 55] = -INF, INF
    assert_loss(x, labels, **RECIPE)
    assert not x[:, 60:].any()


def test_z_loss_stays_when_the_class_weights_are_zero(best):
    x, labels = labelled((9, 77), 1)
    expected = 0.1 * (scipy.special.logsumexp(wide(x), -1)[labels >= 0] ** 2).mean()
    assert_close(prim.cross_entropy(x, labels, weight=np.zeros(77), z_loss=0.1), expected)


def test_the_two_passes_share_a_workspace(best):
    x, labels = labelled((9, 77), 1)
    src, labels_md = map(prim.MemoryDesc.of, (x, labels))
    saved = execute(best, prim.SoftmaxLossForward(src, labels_md, **RECIPE), src=x, labels=labels)
    backward = prim.SoftmaxLossBackward(labels_md, src=src, **RECIPE)
    found = execute(best, backward, src=x, labels=labels, workspace=saved["workspace"].numpy())
    expected = oracle.cross_entropy(x, labels, **RECIPE)[1]
    assert_close(found["diff_src"].numpy(), expected, cancelling=1)
    with pytest.raises(prim.InvalidArguments, match="need the logits"):
        prim.SoftmaxLossBackward(labels_md, dst=src, softcap=3)


@pytest.mark.parametrize(
    "bad", [{"softcap": 0}, {"softcap": INF}, {"temperature": -1}, {"z_loss": -1}, {"z_loss": NAN}]
)
def test_bad_recipes(bad):
    with pytest.raises(prim.InvalidArguments, match=next(iter(bad))):
        prim.cross_entropy(*labelled((3, 5), 1), **bad)


@pytest.mark.parametrize("algorithm", ["softmax", "log_softmax"])
@pytest.mark.parametrize("cols", [9, 150])
def test_dropped_entries_get_no_gradient(backend, algorithm, cols):
    x, incoming = logits((2, 12, cols)), logits((2, 12, cols), seed=1)
    keys = np.arange(cols) % 4 != 2
    kept = np.broadcast_to(keys & np.tri(12, cols, cols - 12, bool), x.shape)
    for mask in (keys, np.where(keys, 0.5, -INF).astype(np.float32)):
        options = {"mask": mask, "causal": True, "temperature": 2.0}
        y = getattr(prim, algorithm)(x, **options)
        clean = np.where(kept, y, 0 if algorithm == "softmax" else -INF)
        expected = oracle.softmax_backward(clean, incoming * kept, -1, algorithm) / 2
        spoilt = np.where(kept, incoming, np.float32(NAN))
        found = prim.softmax_backward(y, spoilt, algorithm=algorithm, **options)
        assert_close(found, expected, cancelling=30)
        assert not found[~kept].any()


def test_logsumexp_with_temperature_mask_and_out(best):
    x = logits((4, 6, 77))
    keys = x[0, 0] > -2
    for mask, axis in itertools.product([keys, logits((6, 77), seed=1)], [-1, (0, 2)]):
        z = wide(x) / 0.5 + (np.where(mask, 0, -INF) if mask is keys else mask)
        expected = scipy.special.logsumexp(z, axis, keepdims=True)
        options = {"temperature": 0.5, "mask": mask}
        assert_close(prim.logsumexp(x, axis, **options), expected.squeeze(axis))
        out = np.empty(expected.shape, np.float32)
        assert prim.logsumexp(x, axis, keepdims=True, out=out, **options) is out
        assert_close(out, expected)
    assert_array_equal(prim.logsumexp(x, mask=keys & False), np.full((4, 6), -INF))
    expected = scipy.special.logsumexp(wide(x), -1)
    assert_close(prim.logsumexp(x, out=x[..., 0]), expected)
    with pytest.raises(prim.InvalidArguments, match=r"out: expected shape \(4, 6\)"):
        prim.logsumexp(x, out=x)
