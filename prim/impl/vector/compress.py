"""Packs some of a vector's lanes together."""

from typing import NamedTuple

from llvmlite import ir

from prim.impl.vector import x86
from prim.impl.vector.emitter import I8, I32, I64, builder, current, has, mangled
from prim.impl.vector.lanes import table_entry
from prim.impl.vector.value import Value, intrinsic


class Compressed(NamedTuple):
    lanes: Value
    """The chosen lanes in order, and then anything."""
    size: Value


def compress(x: Value, is_chosen: Value) -> Compressed:
    chosen = Value(builder().bitcast(is_chosen.ir, ir.IntType(x.lanes))).to(I64, signed=False)
    size = intrinsic("ctpop", chosen)
    if has("avx2") and not has("avx512f"):  # LLVM would move the lanes one by one
        picks = table_entry(_picks(x.lanes), chosen)
        as_bytes = Value(builder().bitcast(picks.ir, ir.VectorType(I8, 8)))
        return Compressed(x86.permute_words(x, as_bytes.to(I32, signed=False)), size)
    name = f"llvm.experimental.vector.compress.{mangled(x.ir.type)}"
    rest = x.ir.type(ir.Undefined)
    return Compressed(Value(current().call(name, x.ir.type, x.ir, is_chosen.ir, rest)), size)


def _picks(lanes: int) -> list[int]:
    """For each set of lanes, a byte for each of the 32-bit words that they consist of."""
    words = 8 // lanes
    sets = [
        [word for word in range(8) if chosen >> (word // words) & 1] for chosen in range(2**lanes)
    ]
    return [int.from_bytes(bytes(picked), "little") for picked in sets]
