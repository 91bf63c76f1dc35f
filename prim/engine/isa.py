"""Which tiers this process may use."""

import functools
import os
from typing import Any

from prim.desc import checks
from prim.desc.locks import import_late, setup_lock
from prim.engine import environment
from prim.engine.tiers import TIERS, Family

_FAMILIES = {"x86_64": Family.X86, "aarch64": Family.ARM, "arm64": Family.ARM}

_NO_CAP = ("default", "all")
# oneDNN's names for its own levels, each with the highest tier at or below it.
_ONEDNN_LEVELS = {
    **dict.fromkeys(("sse41", "avx"), "portable"),
    **dict.fromkeys(("avx2_vnni", "avx2_vnni_2"), "avx2"),
    "avx512_core_vnni": "avx512_core",
    **dict.fromkeys(
        (
            *("avx512_core_fp16", "avx512_core_amx", "avx512_core_amx_fp16"),
            *("avx10_1_512", "avx10_1_512_amx", "avx10_1_512_amx_fp16"),
            *("avx10_2", "avx10_2_512", "avx10_2_amx_2", "avx10_2_512_amx_2", "avx10_2_ace"),
        ),
        "avx512_core_bf16",
    ),
    **dict.fromkeys(
        ("advanced_simd", "asimd", "sve", "sve_128", "sve_256", "sve_512", "sme"), "neon"
    ),
}


@functools.cache
def host_family() -> Family | None:
    """The family of this process's code. Under emulation it is not the machine's."""
    with setup_lock:  # a fork in the middle of an LLVM call would hang the child
        triple = import_late("llvmlite.binding").get_process_triple()
    return _FAMILIES.get(triple.partition("-")[0])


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
    if host_family() is None:
        return frozenset()
    if host_family() is Family.ARM:  # every 64-bit Arm CPU has it, even where LLVM cannot tell
        return frozenset({"neon"})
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
    return tuple(name for name, tier in TIERS.items() if features.issuperset(tier.features))


def best_tier(cap: Any = None) -> str:
    """The highest available tier up to `cap`, or else up to PRIM_MAX_CPU_ISA.

    A cap from the other family leaves only the portable tier.
    """
    name = "max_isa"
    if cap is None:
        name = "PRIM_MAX_CPU_ISA"
        cap = environment.text(name) or "default"
    spelling = str(cap).lower()
    if spelling in _NO_CAP:
        return available_tiers()[-1]
    allowed = set(TIERS[checks.choice(name, _ONEDNN_LEVELS.get(spelling, cap), TIERS)].features)
    return [each for each in available_tiers() if allowed.issuperset(TIERS[each].features)][-1]
