"""Instruction-set tiers, and which of them this process may use."""

import functools
import os
from typing import Any

from prim.desc import checks
from prim.desc.locks import setup_lock
from prim.engine import environment

_AVX2 = ("avx", "avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
TIER_FEATURES = {
    "portable": (),
    "avx2": _AVX2,
    "avx512_core": _AVX512,
    "avx512_core_bf16": (*_AVX512, "avx512bf16"),
}
TIERS = tuple(TIER_FEATURES)


@functools.cache
def host() -> tuple[str, frozenset[str]]:
    """The CPU's name and features, as LLVM spells them."""
    with setup_lock:
        from llvmlite import binding

        try:
            features = binding.get_host_cpu_features()
        except RuntimeError:  # LLVM cannot read them on every platform
            features = {}
        return binding.get_host_cpu_name(), frozenset(f for f, on in features.items() if on)


def _target_features() -> frozenset[str]:
    """The host's features, less those that Numba's target settings take away."""
    features = host()[1]
    if environment.text("NUMBA_ENABLE_AVX") == "0":
        return frozenset()
    listed = os.environ.get("NUMBA_CPU_FEATURES")
    if listed is None:
        return frozenset() if environment.text("NUMBA_CPU_NAME").lower() == "generic" else features
    flags = [flag.strip() for flag in listed.split(",")]
    enabled = {"f16c": True} | {flag[1:]: flag[0] == "+" for flag in flags if flag}
    return frozenset(feature for feature in features if enabled.get(feature))


def available_tiers() -> tuple[str, ...]:
    """The tiers that both the CPU and Numba's target have, lowest first."""
    features = _target_features()
    return tuple(tier for tier, needs in TIER_FEATURES.items() if features.issuperset(needs))


def best_tier(cap: Any = None) -> str:
    """The highest available tier up to `cap`, or else up to PRIM_MAX_CPU_ISA."""
    if cap is not None:
        cap = checks.choice("max_isa", cap, TIERS)
    elif (setting := environment.text("PRIM_MAX_CPU_ISA")).lower() in ("", "default", "all"):
        cap = TIERS[-1]
    else:
        cap = checks.choice("PRIM_MAX_CPU_ISA", setting, TIERS)
    return [tier for tier in available_tiers() if TIERS.index(tier) <= TIERS.index(cap)][-1]
