"""Each tier uses its own instructions and no higher ones."""

import re

import pytest
from helpers import run_code, stages_of

import prim
from prim import MemoryDesc
from prim.engine import isa
from prim.engine.tiers import TIERS, Family

on_x86 = pytest.mark.skipif(isa.host_family() is not Family.X86, reason="it names x86's features")


@on_x86
@pytest.mark.parametrize(
    ("tier", "target"),
    [
        ("portable", {"NUMBA_CPU_NAME": "generic"}),
        ("avx2", {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,-avx512f"}),
    ],
)
def test_numbas_target_caps_the_tier(tier, target):
    if tier not in isa.available_tiers():
        pytest.skip(f"this CPU lacks {tier}")
    assert run_code("print(check())", **target).stdout == f"simd:{tier}\n"


@on_x86
def test_a_target_above_the_host_does_not_raise_the_tier(monkeypatch):
    monkeypatch.setattr(isa, "host", lambda: ("haswell", frozenset(TIERS["avx2"].features)))
    highest = TIERS["avx512_core_bf16"].features
    monkeypatch.setenv("NUMBA_CPU_FEATURES", ",".join("+" + feature for feature in highest))
    assert prim.Engine().isa == "avx2"
    monkeypatch.setenv("NUMBA_ENABLE_AVX", "0")
    assert prim.Engine().isa == "portable"


def test_a_cap_from_the_other_family_gives_the_portable_tier(monkeypatch):
    with monkeypatch.context() as on_arm:
        on_arm.setattr(isa, "host_family", lambda: Family.ARM)
        found = [prim.Engine(max_isa=cap).isa for cap in (None, "all", "neon", "avx2", "portable")]
    assert found == ["neon", "neon", "neon", "portable", "portable"]
    monkeypatch.setattr(isa, "available_tiers", lambda: ("portable", "avx2"))
    assert prim.Engine(max_isa="neon").isa == "portable"


def test_onednns_arm_levels_give_neon(monkeypatch):
    monkeypatch.setattr(isa, "host_family", lambda: Family.ARM)
    for level in ("ADVANCED_SIMD", "SVE_128", "SVE_256", "SVE_512"):
        monkeypatch.setenv("PRIM_MAX_CPU_ISA", level)
        assert prim.Engine().isa == "neon"


@pytest.mark.parametrize(
    ("triple", "machine", "best"),
    [
        ("x86_64-pc-windows-msvc", "ARM64", "avx2"),
        ("arm64-apple-darwin24.0.0", "x86_64", "neon"),
        ("i686-pc-linux-gnu", "x86_64", "portable"),
    ],
)
def test_the_tier_follows_the_process_and_not_the_machine(monkeypatch, triple, machine, best):
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr("llvmlite.binding.get_process_triple", lambda: triple)
    monkeypatch.setattr(isa, "host_family", isa.host_family.__wrapped__)
    monkeypatch.setattr(isa, "host", lambda: ("haswell", frozenset(TIERS["avx2"].features)))
    assert prim.Engine().isa == best


BF16 = MemoryDesc((70, 300), "bf16")
F16 = BF16.dense("f16")
PROBLEMS = {
    "softmax": prim.SoftmaxForward(F16, BF16, mask=MemoryDesc((300,), "bool"), causal=True),
    "short rows": prim.SoftmaxForward(MemoryDesc((70, 5), "bf16"), algorithm="log_softmax"),
    "loss": prim.SoftmaxLossForward(BF16, MemoryDesc((70,), "s64"), diff_src="any"),
    "sum": prim.Sum([BF16.dense("f32"), F16], BF16),
}


@pytest.fixture
def assembly(monkeypatch):
    """It compiles for a tier without running it, so it needs no such CPU."""
    monkeypatch.setattr(isa, "available_tiers", lambda: tuple(TIERS))

    def of(desc, tier):
        stages = stages_of(prim.Engine(max_isa=tier).primitive_desc(desc))
        return "".join(stage.kernel.assembly(tier, *stage.options) for stage in stages)

    return of


@pytest.mark.slow
@on_x86
@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize(
    ("tier", "widest"),
    [("portable", "x"), ("avx2", "y"), ("avx512_core", "z"), ("avx512_core_bf16", "z")],
)
def test_x86_instructions(assembly, problem, tier, widest):
    text = assembly(PROBLEMS[problem], tier)
    assert max(re.findall(r"%([xyz])mm", text)) == widest
    assert bool(re.search("vcvtne2?ps2bf16", text)) == tier.endswith("bf16")
    assert not re.search(r"\bcall", text), "a library call is slow, or fatal if unresolved"


def test_neon_instructions(assembly):
    text = assembly(PROBLEMS["softmax"], "neon")
    for instruction in (r"fmla\b", r"fcvtl2?\b", r"fmax\b", r"msr\s+FPCR"):
        assert re.search(instruction, text), instruction
    assert not re.search(r"fcvt\s+s\d+, h", text), "f16 is converted one lane at a time"
    assert not re.search(r"\bblr?\b", text), "a library call is slow, or fatal if unresolved"
