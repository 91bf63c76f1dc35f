"""Which tiers this process may use."""

import ctypes
import errno
import functools
import os
import sys
from typing import Any

from prim.desc import checks
from prim.desc.locks import import_late, setup_lock
from prim.engine import environment
from prim.engine.tiers import TIERS, Can, Family

_FAMILIES = {"x86_64": Family.X86, "aarch64": Family.ARM, "arm64": Family.ARM}
# Linux's numbers for the system call, its request, and the state that it is for.
_ARCH_PRCTL = 158
_REQUEST_PERMISSION = 0x1023
_TILE_DATA = 18

_NO_CAP = ("default", "all")
# oneDNN's names for its own levels, each with the highest tier at or below it.
_ONEDNN_LEVELS = {
    **dict.fromkeys(("sse41", "avx"), "portable"),
    **dict.fromkeys(("avx2_vnni", "avx2_vnni_2"), "avx2"),
    "avx512_core_vnni": "avx512_core",
    **dict.fromkeys(
        ("avx512_core_fp16", "avx10_1_512", "avx10_2", "avx10_2_512"), "avx512_core_bf16"
    ),
    **dict.fromkeys(
        (
            *("avx512_core_amx_fp16", "avx10_1_512_amx", "avx10_1_512_amx_fp16"),
            *("avx10_2_amx_2", "avx10_2_512_amx_2", "avx10_2_ace"),
        ),
        "avx512_core_amx",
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


def has_fast_bf16_pairs() -> bool:
    """AMD's bf16 dot product beats widening, and Intel's loses to it. Only AMD has SSE4a."""
    return "sse4a" in host()[1]


@functools.cache
def request_tiles() -> str | None:
    """Ask the system to let this process and its forks use AMX. It gives the reason if not."""
    if sys.platform != "linux":  # some Windows guests claim to have it, and crash
        return "prim uses AMX only on Linux"
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    if ctypes.CDLL(None, use_errno=True).syscall(*arguments) == 0:
        return None
    code = ctypes.get_errno()
    cause = "a thread's signal stack is too small" if code == errno.ENOSPC else os.strerror(code)
    return f"Linux refused the tile registers: {cause}"


def _refusals() -> dict[str, str | None]:
    """The tiers that both the CPU and Numba's target have, each with any reason not to use it."""
    features = _target_features()
    return {
        name: request_tiles() if Can.MULTIPLY_BF16_TILES in tier.can else None
        for name, tier in TIERS.items()
        if features.issuperset(tier.features)
    }


def refused_tiers() -> dict[str, str]:
    """Those that the CPU has and the system withholds, each with the reason."""
    return {name: reason for name, reason in _refusals().items() if reason}


def available_tiers() -> tuple[str, ...]:
    """The tiers that this process may use, lowest first."""
    return tuple(name for name, reason in _refusals().items() if not reason)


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
