"""The `numba` implementation. Each type and layout costs Numba a second, so they are few."""

import ast
import importlib
import re

import numpy as np
import oracle
import pytest
from helpers import INF, NAN, ROOT, assert_close, logits, slow, wide
from numpy.testing import assert_array_equal

import prim
import prim.interop.numba
from prim import MemoryDesc
from prim.testing import check_implementation

CLASSES = [cls for cls in prim.implementations() if cls.name == "numba"]
each_class = pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.op.__name__)
MD = MemoryDesc((4, 6), "f32")
SPECIAL = np.float32([[20, 0, -INF], [NAN, 0, 1], [INF, 0, 1], [-INF] * 3, [3e38, -3e38, 0]])


@pytest.fixture
def numba_only(only):
    with only("numba"), prim.using(prim.Engine(threads=1)):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.op.__name__)
def test_against_the_reference(cls):
    narrowed = type(cls.__name__, (cls,), {"supports": cls.supports - {"f32", "f16", "f64"}})
    assert check_implementation(narrowed, engine=prim.Engine(threads=1), variants=8).accepted > 100


def test_it_comes_between_simd_and_the_reference():
    assert len(CLASSES) == 5
    for cls in CLASSES:
        assert [each.priority for each in prim.implementations(cls.op)] == [100, 50, 0]


def test_it_declines_with_a_reason():
    def reason(desc, engine=None):
        return (engine or prim.Engine()).explain(desc, impl="numba")[0].reason

    assert reason(prim.SoftmaxForward(MD)) is None
    assert "causal" in reason(prim.SoftmaxForward(MD, causal=True))
    assert "temperature" in reason(prim.SoftmaxForward(MD, temperature=1e-40))
    assert "probabilities" in reason(prim.SoftmaxLossForward(MD, MD))
    capped = prim.Engine(max_isa="portable")
    if capped.isa != prim.Engine().isa:
        assert "cap" in reason(prim.SoftmaxForward(MD), capped)


@pytest.mark.parametrize("data_type", ["f32", "f16", "f64"])
def test_softmax(numba_only, data_type):
    for length in (1, 7, 33, 1001):
        x = logits((5, length), data_type)
        assert_close(prim.softmax(x, temperature=2), oracle.softmax(wide(x) / 2))


def test_sum(numba_only):
    x, y = logits((2, 140_001))  # more than one chunk
    assert_array_equal(prim.scaled_sum([x, y], [0.5, 3]), x * 0.5 + y * 3)


@pytest.mark.everywhere
def test_special_rows(numba_only):
    assert_array_equal(prim.softmax(SPECIAL[1:]), [[NAN] * 3] * 3 + [[1, 0, 0]])


def test_the_numeric_rules(numba_only):
    x = SPECIAL
    assert_close(prim.log_softmax(x[:1]), oracle.log_softmax(x[:1]))
    assert prim.log_softmax(x, temperature=100)[4, 1] == pytest.approx(-6e36, 1e-6)
    just_lost = np.full((1, 2**20), -16.7, np.float32)
    just_lost[0, 0] = 0
    assert abs(wide(prim.softmax(just_lost)).sum() - 1) < 1e-6
    loss, gradient = prim.cross_entropy_with_grad(x[:2], [0, -100])
    assert loss == pytest.approx(2.0611536e-9, 1e-5, 0)
    assert_close(gradient, np.array([[-2.0611536e-9, 2.0611536e-9, 0], [0, 0, 0]]))


@pytest.mark.parametrize("axis", [1, slow(0)])
def test_a_large_term_does_not_swallow_the_small_ones(numba_only, axis):
    for length in (15, 31, 256, 1000):
        rows = np.full((3, length), -16.7, np.float32)
        rows[:, 0] = 0
        rows[1, 1] = -0.001
        rows[2, 1:] = -17
        x = rows if axis else rows.T.copy()
        assert np.abs(wide(prim.softmax(x, axis)).sum(axis) - 1).max() < 3e-7
        assert_close(prim.log_softmax(x, axis), oracle.log_softmax(x, axis))


@pytest.mark.slow
def test_threads_give_the_same_bits(numba_only):
    x = logits((301, 1000))
    alone = prim.softmax(x)
    with prim.using(prim.Engine(threads=3)):
        assert_array_equal(prim.softmax(x), alone)
    from prim.impl.njit import kernels

    assert (
        kernels.softmax.along._run_in_parallel.signatures
        or prim.engine.pool.start_numba() == "workqueue"
    )


def test_it_takes_only_public_names_from_the_rest_of_prim():
    public = {
        name: getattr(module, name)
        for module in (prim, prim.interop.numba)
        for name in module.__all__
    }
    imports = [
        node
        for path in (ROOT / "prim/impl/njit").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and re.match(r"prim\b(?!\.impl\.njit)", node.module)
    ]
    assert imports
    for node in imports:
        for alias in node.names:
            assert getattr(importlib.import_module(node.module), alias.name) is public[alias.name]
