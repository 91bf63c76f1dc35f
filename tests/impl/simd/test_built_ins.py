"""The SIMD implementations, proved with the same kit as a plugin."""

import functools
import re
import sys
import weakref

import numpy as np
import pytest
from helpers import against_guard_page, slow, stages_of
from hypothesis import given, settings
from hypothesis import strategies as st

import prim
from prim.desc.primitive_desc import Problem, state_of
from prim.engine.isa import available_tiers
from prim.testing import check_implementation
from prim.testing.check import Checker
from prim.testing.data import input_values
from prim.testing.problems import generate
from prim.testing.trial import Trial

SIMD = [cls for cls in prim.implementations() if cls.name == "simd"]
each_class = pytest.mark.parametrize("cls", SIMD, ids=lambda cls: cls.op.__name__)


@each_class
def test_the_plainest_problems(cls, engine):
    assert check_implementation(cls, engine=engine, variants=1).accepted >= 30


def test_softmax_on_every_tier(any_engine):
    cls = prim.implementations(prim.SoftmaxForward)[0]
    assert cls.name == "simd"
    assert check_implementation(cls, engine=any_engine, variants=1).accepted >= 30


@each_class
@pytest.mark.slow
def test_against_the_reference(cls, engine):
    report = check_implementation(cls, engine=engine, variants=3, seed=len(engine.isa))
    assert report.accepted >= 60


@each_class
def test_a_plan_is_freed_as_soon_as_its_pd_is(cls):
    problem = generate(cls.op, {"f32", "s64", "src"}, 0, (5, 531), 1)
    pd = prim.Engine().primitive_desc(*problem, impl="simd")
    prim.Primitive(pd)
    plan = weakref.ref(state_of(pd).impl.launch)
    del pd
    assert plan() is None


DOCUMENTED_REFUSALS = "partial block|is blocked but|level of blocks"


@st.composite
def shapes(draw):
    dims = draw(st.lists(st.sampled_from([1, 1, 2, 3]), min_size=1, max_size=12))
    for _ in range(2):
        dims[draw(st.integers(0, len(dims) - 1))] = draw(st.integers(1, 70 if len(dims) < 7 else 9))
    return tuple(dims), draw(st.integers(0, len(dims) - 1))


@pytest.mark.slow
@each_class
@settings(max_examples=8)
@given(shape=shapes(), variant=st.integers(0, 10**6), tier=st.sampled_from(available_tiers()))
def test_random_problems(cls, shape, variant, tier):
    checker = Checker(cls, prim.Engine(max_isa=tier, threads=3))
    checker.check_generated(variant, *shape)
    assert checker.accepted or re.search(DOCUMENTED_REFUSALS, checker.declined[0].reason)


def unaligned(nbytes):
    return np.empty(nbytes + 2, np.uint8), 1


PLACEMENTS = [functools.partial(against_guard_page, at_end=end) for end in (True, False)]


def assert_stays_inside(cls, engine, problem):
    pd = engine.primitive_desc(*problem, impl="simd")
    values = input_values(pd, np.random.default_rng(0))
    expected = Trial(engine.primitive_desc(*problem, impl="ref"), values).outputs()
    for allocate in [*PLACEMENTS, unaligned]:
        assert Trial(pd, values, allocate=allocate).fault(expected) is None, problem


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("data_type", ["f32", slow("bf16")])
@each_class
def test_every_tail_against_guard_pages(cls, engine, data_type):
    supports = {data_type, "s64", "src"}
    along = [((2, n), 1) for n in (*range(1, 58), 513, 527)] + [((33, n), 1) for n in (2, 3, 5)]
    for dims, axis in along + [((3, n), 0) for n in (*range(1, 34), 63, 65)]:
        desc = generate(cls.op, supports, 0, dims, axis).desc
        if cls.op is prim.SoftmaxLossForward:
            desc = cls.op(desc.src, desc.labels, diff_src="any", axis=axis)
        elif cls.op is prim.Reorder:
            desc = cls.op(desc.src, prim.MemoryDesc(dims, "f16", "ab" if axis else "ba"))
        assert_stays_inside(cls, engine, Problem(desc))


def test_bits_do_not_depend_on_the_thread_count(engine):
    shapes = [((1, 200003), 1), ((3, 70001), 1), ((300, 333), 1), ((9000, 10), 1), ((300, 512), 0)]
    for cls in SIMD:
        for dims, axis in shapes:
            desc, results = generate(cls.op, {"f32", "s64", "src"}, 0, dims, axis).desc, set()
            for threads in range(1, 8):
                pd = prim.Engine(max_isa=engine.isa, threads=threads).primitive_desc(
                    desc, impl="simd"
                )
                if threads == 1:
                    values = input_values(pd, np.random.default_rng(0))
                results.add(b"".join(out.tobytes() for out in Trial(pd, values).outputs().values()))
            assert len(results) == 1, desc
    shared = prim.SoftmaxForward(prim.MemoryDesc(shapes[0][0], "f32"))
    assert stages_of(prim.Engine(threads=7).primitive_desc(shared))[0].workers == 7
