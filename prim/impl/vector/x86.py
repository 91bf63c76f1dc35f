"""Every x86 intrinsic that prim uses. Callers check the tier's features first."""

from collections.abc import Sequence

from llvmlite import ir

from prim.impl.vector.emitter import F32, I8, I16, I32, VOID, builder, current, has
from prim.impl.vector.lanes import concatenate, constants
from prim.impl.vector.value import Value, opaque

DEFAULT_FLOAT_MODE = 0x1F80
FLUSH_TO_ZERO = 0x8000


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


def table_size() -> int:
    """How many 32-bit entries `lookup` reaches in one cheap instruction."""
    return 32 if has("avx512f") else 8 if has("avx2") else 1


def lookup(table: Sequence[int], index: Value) -> Value:
    """table[index % len(table)] in each s32 lane."""
    if len(table) == 32:
        low = constants(I32, table[:16]).ir
        high = constants(I32, table[16:]).ir
        name = "llvm.x86.avx512.vpermi2var.d.512"
        return Value(*(current().call(name, low.type, low, part, high) for part in index.parts))
    entries = constants(I32, table).ir
    name = "llvm.x86.avx2.permd"
    return Value(*(current().call(name, entries.type, entries, part) for part in index.parts))


def permute_words(x: Value, picks: Value) -> Value:
    """The eight 32-bit words of a 256-bit vector, in the order that `picks` gives."""
    words = builder().bitcast(x.ir, picks.ir.type)
    permuted = current().call("llvm.x86.avx2.permd", words.type, words, picks.ir)
    return Value(builder().bitcast(permuted, x.ir.type))


def to_upper_halves(x: Value) -> Value:
    """Eight 16-bit lanes, each as the top of a 32-bit one: a broadcast load and one shuffle."""
    picks = constants(I32, [(2 * lane + 1) << 24 | 2 * lane << 16 | 0x8080 for lane in range(8)])
    as_bytes = ir.VectorType(I8, 32)
    control = builder().bitcast(opaque(picks.view(F32)).ir, as_bytes)  # or LLVM takes three steps
    parts = []
    for part in x.split():
        twice = builder().bitcast(concatenate([part, part]).ir, as_bytes)
        moved = current().call("llvm.x86.avx2.pshuf.b", as_bytes, twice, control)
        parts.append(builder().bitcast(moved, picks.ir.type))
    return Value(*parts)


def to_bfloat16(x: Value) -> Value:
    """The bits of 16 f32 lanes rounded to nearest even. Subnormals become zero."""
    name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
    result = ir.VectorType(_BFloat(), 16)
    return Value(*(current().call(name, result, part) for part in x.parts)).view(I16)


def swap_float_mode(mode: Value) -> Value:
    """Set MXCSR, and return what it was."""
    slot = current().allocate(I32)
    current().call("llvm.x86.sse.stmxcsr", VOID, slot)
    old = Value(builder().load(slot, typ=I32))
    builder().store(mode.to(I32).ir, slot)
    current().call("llvm.x86.sse.ldmxcsr", VOID, slot)
    return old
