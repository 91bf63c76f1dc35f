"""A few problems of every op: short enough for the emulated platforms, which compile slowly."""

import pytest

import prim
from prim.testing.check import Checker

SIMD = [cls for cls in prim.implementations() if cls.name == "simd"]
SHAPES = [((5, 531), 1), ((2, 19, 21), 1)]


@pytest.mark.everywhere
@pytest.mark.parametrize("cls", SIMD, ids=lambda cls: cls.op.__name__)
def test_along_and_across_rows(cls):
    checker = Checker(cls, prim.Engine(threads=2))
    for variant, (dims, axis) in enumerate(SHAPES):
        checker.check_generated(variant, dims, axis)
    assert checker.accepted == len(SHAPES)
