"""Runs the AVX-512 tiers' kernels on a CPU that has only AVX2.

LLVM splits the 512-bit vectors in two, and the two AVX-512 intrinsics get plain stand-ins. That
covers every line that depends on the vector width, but not the real instructions.
"""

from prim.engine import isa
from prim.impl.jit import target
from prim.impl.vector import x86
from prim.impl.vector.emitter import I16, I32
from prim.impl.vector.lanes import constants
from prim.impl.vector.value import Value, builder, is_nan, where

NATIVE = isa.available_tiers()
EMULATED = [tier for tier in isa.TIERS if tier not in NATIVE] if "avx2" in NATIVE else []


def _lookup(real_lookup, table, index):
    if len(table) != 32:
        return real_lookup(table, index)
    entries, parts = constants(I32, table), []
    for part in (index & 31).split():
        vector = part.ir
        for lane in range(part.lanes):
            vector = builder().insert_element(vector, entries.lane(part.lane(lane)).ir, I32(lane))
        parts.append(vector)
    return Value(*parts)


def _to_bfloat16(x):
    bits = x.bits
    bits = where((bits & 0x7F800000) == 0, bits & 0x80000000, bits)
    rounded = where(is_nan(x), bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1))
    return (rounded >> 16).to(I16)


def emulate(monkeypatch):
    real_lookup, real_features = x86.lookup, target._features
    monkeypatch.setattr(isa, "available_tiers", lambda: isa.TIERS)
    monkeypatch.setattr(
        target, "_features", lambda t: real_features("avx2" if t in EMULATED else t)
    )
    if "avx512_core" in EMULATED:
        monkeypatch.setattr(x86, "lookup", lambda table, index: _lookup(real_lookup, table, index))
    else:
        lower = real_features("avx512_core")
        monkeypatch.setattr(
            target, "_features", lambda t: lower if t in EMULATED else real_features(t)
        )
    monkeypatch.setattr(x86, "to_bfloat16", _to_bfloat16)
