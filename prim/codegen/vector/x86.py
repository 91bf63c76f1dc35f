"""prim's x86 intrinsics, apart from AMX's. Callers check the tier's capabilities first."""

from collections.abc import Sequence

from llvmlite import ir

from prim.codegen.vector.emitter import F32, I8, I16, I32, I64, VOID, builder, current
from prim.codegen.vector.lanes import concatenate, constants, cut, shuffle
from prim.codegen.vector.value import Value, lanewise, opaque

DEFAULT_FLOAT_MODE = 0x1F80
FLUSH_TO_ZERO = 0x8000
_CURRENT_ROUNDING = I32(4)
_QUIETLY_DOWN = I32(9)


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def lookup(table: Sequence[int], index: Value) -> Value:
    """table[index % len(table)] in each lane, for a table of one vector or of two."""
    lanes = index.lanes
    low = constants(index.element, table[:lanes]).ir
    if len(table) == lanes:
        name = "llvm.x86.avx2.permd"
        return Value(*(current().call(name, low.type, low, part) for part in index.parts))
    high = constants(index.element, table[lanes:]).ir
    name = f"llvm.x86.avx512.vpermi2var.{'d' if index.element == I32 else 'q'}.512"
    return Value(*(current().call(name, low.type, low, part, high) for part in index.parts))


def scale_by_power(x: Value, exponent: Value) -> Value:
    """x * 2^floor(exponent), in 512-bit vectors."""
    name = f"llvm.x86.avx512.mask.scalef.{'ps' if x.element == F32 else 'pd'}.512"
    all_lanes = ir.IntType(x.lanes)(-1)
    return lanewise(
        lambda a, b: current().call(name, a.type, a, b, a, all_lanes, _CURRENT_ROUNDING),
        x,
        exponent,
    )


def fraction(x: Value) -> Value:
    """x - floor(x), in 512-bit vectors of f32. An infinity gives 0."""
    name = "llvm.x86.avx512.mask.reduce.ps.512"
    return lanewise(
        lambda a: current().call(name, a.type, a, _QUIETLY_DOWN, a, I16(-1), _CURRENT_ROUNDING), x
    )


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
    if len(x.parts) % 2:
        name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
        result = ir.VectorType(_BFLOAT, 16)
        return Value(*(current().call(name, result, part) for part in x.parts)).view(I16)
    name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
    result = ir.VectorType(_BFLOAT, 32)
    pairs = zip(x.parts[::2], x.parts[1::2], strict=True)
    packed = [Value(current().call(name, result, second, first)) for first, second in pairs]
    return Value.join(half for both in packed for half in cut(both.view(I16), 16))


def add_pair_products(x: Value, y: Value, total: Value) -> Value:
    """Each s32 lane of x and y holds two bf16 numbers. Both products are added to `total`'s."""
    pairs = ir.VectorType(_BFLOAT, 32)
    parts = []
    for x_part, y_part, sums in zip(y.like(x).parts, y.parts, total.parts, strict=True):
        factors = [builder().bitcast(part, pairs) for part in (y_part, x_part)]
        parts.append(current().call("llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *factors))
    return Value(*parts)


def to_bytes(x: Value, signed: bool) -> Value:
    """Four whole vectors of f32, rounded and saturated. NaN and 2^31 or more count as lowest."""
    lanes = x.lanes
    a, b, c, d = map(_to_integers, x.parts)
    words = _pack("packssdw", I16, a, b), _pack("packssdw", I16, c, d)
    packed = _pack("packsswb" if signed else "packuswb", I8, *words)
    # Each 128 bits now hold four bytes of each vector.
    quads = Value(builder().bitcast(packed, a.type))
    per_vector = lanes // 4
    in_order = shuffle(quads, quads, [i % per_vector * 4 + i // per_vector for i in range(lanes)])
    return Value.join(cut(Value(builder().bitcast(in_order.ir, packed.type)), lanes))


def _to_integers(x: ir.Value) -> ir.Value:
    result = ir.VectorType(I32, x.type.count)
    if x.type.count == 8:
        return current().call("llvm.x86.avx.cvt.ps2dq.256", result, x)
    name = "llvm.x86.avx512.mask.cvtps2dq.512"
    return current().call(name, result, x, result(None), I16(-1), _CURRENT_ROUNDING)


def _pack(instruction: str, element: ir.IntType, first: ir.Value, second: ir.Value) -> ir.Value:
    result = ir.VectorType(element, 2 * first.type.count)
    is_wide = result.count * element.width == 512
    name = f"llvm.x86.avx512.{instruction}.512" if is_wide else f"llvm.x86.avx2.{instruction}"
    return current().call(name, result, first, second)


def swap_float_mode(mode: Value) -> Value:
    """Set MXCSR, and return what it was."""
    slot = current().allocate(I32)
    current().call("llvm.x86.sse.stmxcsr", VOID, slot)
    old = Value(builder().load(slot, typ=I32))
    builder().store(mode.to(I32).ir, slot)
    current().call("llvm.x86.sse.ldmxcsr", VOID, slot)
    return old.to(I64)
