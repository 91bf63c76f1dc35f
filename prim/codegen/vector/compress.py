"""Packs some of a vector's lanes together."""

import struct
from typing import NamedTuple

from llvmlite import ir

from prim.codegen.vector import arm, x86
from prim.codegen.vector.emitter import F32, I8, I32, I64, builder, can, current, mangled
from prim.codegen.vector.lanes import lane_bits, table_entry
from prim.codegen.vector.value import Value, intrinsic
from prim.engine.tiers import Can


class Compressed(NamedTuple):
    lanes: Value
    """The chosen lanes in order. The lanes after them are undefined."""
    size: Value


def compress(x: Value, is_chosen: Value) -> Compressed:
    chosen = lane_bits(is_chosen).to(I64, signed=False)
    size = intrinsic("ctpop", chosen)
    # Without an instruction for it, LLVM would move the lanes one by one.
    if can(Can.PERMUTE_BYTES) and x.element == F32:
        halves = ir.VectorType(I64, 2)(None)
        for half in range(2):
            picks = table_entry([row[half] for row in _picks(x.lanes, 16)], chosen)
            halves = builder().insert_element(halves, picks.ir, I32(half))
        return Compressed(arm.permute_bytes(x, Value(halves)), size)
    if can(Can.PERMUTE_WORDS) and not can(Can.COMPRESS):
        picks = table_entry([row[0] for row in _picks(x.lanes, 8)], chosen)
        as_bytes = Value(builder().bitcast(picks.ir, ir.VectorType(I8, 8)))
        return Compressed(x86.permute_words(x, as_bytes.to(I32, signed=False)), size)
    name = f"llvm.experimental.vector.compress.{mangled(x.ir.type)}"
    rest = x.ir.type(ir.Undefined)
    return Compressed(Value(current().call(name, x.ir.type, x.ir, is_chosen.ir, rest)), size)


def _picks(lanes: int, units: int) -> list[tuple[int, int]]:
    """For each lane mask, the indices of the chosen lanes' units, as 16 bytes in two s64."""
    table = []
    for chosen in range(2**lanes):
        picked = [unit for unit in range(units) if chosen >> (unit * lanes // units) & 1]
        table.append(struct.unpack("<2q", bytes(picked).ljust(16, b"\0")))
    return table
