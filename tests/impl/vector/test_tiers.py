"""Each tier uses its own instructions and no higher ones."""

import platform
import re

import emulation
import pytest
from helpers import run_code, stages_of

import prim
from prim import MemoryDesc
from prim.engine import isa

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the tiers are x86's")

CHECK_EVERY_OP = """
    from prim.testing import check_implementation
    print(check())
    for cls in prim.implementations():
        if cls.name == "simd":
            check_implementation(cls, engine=prim.Engine(max_isa="avx512_core_bf16"), variants=1)
"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("tier", "target"),
    [
        ("portable", {"NUMBA_CPU_NAME": "generic"}),
        ("avx2", {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,-avx512f"}),
    ],
)
def test_numbas_target_caps_the_tier(tier, target):
    if tier not in emulation.NATIVE:
        pytest.skip(f"this CPU lacks {tier}")
    assert run_code(CHECK_EVERY_OP, **target).stdout == f"simd:{tier}\n"


def test_a_target_above_the_host_does_not_raise_the_tier(monkeypatch):
    monkeypatch.setattr(isa, "host", lambda: ("haswell", frozenset(isa.TIER_FEATURES["avx2"])))
    monkeypatch.setenv(
        "NUMBA_CPU_FEATURES", ",".join("+" + f for f in isa.TIER_FEATURES[isa.TIERS[-1]])
    )
    assert prim.Engine().isa == "avx2"
    monkeypatch.setenv("NUMBA_ENABLE_AVX", "0")
    assert prim.Engine().isa == "portable"


@pytest.mark.parametrize(
    ("tier", "widest", "converts"),
    [
        ("portable", "x", False),
        ("avx2", "y", False),
        ("avx512_core", "z", False),
        (isa.TIERS[-1], "z", True),
    ],
)
def test_generated_instructions(monkeypatch, tier, widest, converts):
    """This compiles for the real tier without running it, so it needs no such CPU."""
    monkeypatch.setattr(isa, "available_tiers", lambda: isa.TIERS)
    bf16, labels = MemoryDesc((70, 300), "bf16"), MemoryDesc((70,), "s64")
    for desc in (
        prim.SoftmaxForward(bf16.dense("f16"), bf16, mask=MemoryDesc((300,), "bool"), causal=True),
        prim.SoftmaxForward(MemoryDesc((70, 5), "bf16"), algorithm="log_softmax"),
        prim.SoftmaxLossForward(bf16, labels, diff_src="any"),
        prim.Sum([bf16.dense("f32"), bf16.dense("f16")], bf16),
        prim.Reorder(MemoryDesc((70, 300), "f64", "ba"), bf16),
    ):
        stages = stages_of(prim.Engine(max_isa=tier).primitive_desc(desc))
        text = "".join(s.kernel.assembly(tier, *s.options) for s in stages)
        assert max(re.findall(r"%([xyz])mm", text)) == widest
        assert not re.search(r"\bcall", text), "a library call is slow, or fatal if unresolved"
        if not isinstance(desc, prim.Reorder):
            assert bool(re.search("vcvtne2?ps2bf16", text)) == converts
