"""Operations that move data between lanes."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from llvmlite import ir

from prim.codegen.vector.emitter import I32, I64, builder
from prim.codegen.vector.value import Value, quick_maximum

Combine = Callable[[Value, Value], Value]
T = TypeVar("T")


def constants(element: Any, numbers: Sequence[float]) -> Value:
    return Value(ir.VectorType(element, len(numbers))(list(numbers)))


def shuffle(x: Value, y: Value, picks: Iterable[int]) -> Value:
    """The chosen lanes out of x's followed by y's."""
    return Value(builder().shuffle_vector(x.ir, y.ir, constants(I32, list(picks)).ir))


def table_entry(table: Sequence[int], index: Value) -> Value:
    """table[index], from s64 constants in memory."""
    module = builder().module
    name = f"table_{hash(tuple(table)) % 2**64:x}"
    if name not in module.globals:
        entries = ir.GlobalVariable(module, ir.ArrayType(I64, len(table)), name)
        entries.initializer = entries.value_type(list(table))
        entries.global_constant = True
        entries.linkage = "private"
    return Value(builder().load(builder().gep(module.globals[name], [I64(0), index.ir])))


def lookup_in_memory(table: Sequence[int], index: Value) -> Value:
    """table[index % len(table)] in each s64 lane. Single loads beat a gather on most CPUs."""
    parts = []
    for part in index.split():
        vector = part.ir
        for lane in range(part.lanes):
            entry = table_entry(table, part.lane(lane) & (len(table) - 1))
            vector = builder().insert_element(vector, entry.ir, I32(lane))
        parts.append(vector)
    return Value(*parts)


def pairwise(combine: Callable[[T, T], T], items: Sequence[T]) -> T:
    """Fold a power-of-two number of items as a balanced tree."""
    while len(items) > 1:
        items = [combine(x, y) for x, y in zip(items[::2], items[1::2], strict=True)]
    return items[0]


def concatenate(vectors: Sequence[Value]) -> Value:
    return pairwise(lambda x, y: shuffle(x, y, range(2 * x.lanes)), vectors)


def cut(x: Value, lanes: int) -> list[Value]:
    return [shuffle(x, x, range(start, start + lanes)) for start in range(0, x.lanes, lanes)]


def across(combine: Combine, x: Value) -> Value:
    """Fold all lanes, leaving the result in each."""
    x = functools.reduce(combine, x.split())
    for bit in range(x.lanes.bit_length() - 1):
        x = combine(x, shuffle(x, x, (lane ^ (1 << bit) for lane in range(x.lanes))))
    return x


def sum_lanes(x: Value) -> Value:
    """The sum of x's lanes, in every lane."""
    return across(operator.add, x)


def max_lanes(x: Value) -> Value:
    """The largest of x's lanes, in every lane. A NaN may be lost."""
    return across(quick_maximum, x)


def any_lane(condition: Value) -> Value:
    merged = pairwise(operator.or_, condition.split())
    if not merged.lanes:
        return merged
    return lane_bits(merged) != 0


def lane_bits(condition: Value) -> Value:
    """An integer with one bit for each lane, the first lane's lowest."""
    return Value(builder().bitcast(condition.ir, ir.IntType(condition.lanes)))


def fold_each(combine: Combine, vectors: Sequence[Value]) -> Value:
    """Lane i is the fold of the lanes of vectors[i], in the order that `across` uses."""
    lanes = len(vectors)
    for bit in (1 << level for level in range(lanes.bit_length() - 1)):
        stay = [lane + lanes * bool(lane & bit) for lane in range(lanes)]
        swap = [(lane ^ bit) + lanes * bool(lane & bit) for lane in range(lanes)]
        vectors = [
            combine(shuffle(x, y, stay), shuffle(x, y, swap))
            for x, y in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def transpose_quads(vectors: Sequence[Value]) -> list[Value]:
    """Transpose each 4x4 block that four vectors form; it never crosses a 128-bit lane."""
    lanes = vectors[0].lanes

    def mix(x: Value, y: Value, pattern: tuple[int, ...]) -> Value:
        return shuffle(
            x, y, (quad + p % 4 + lanes * (p // 4) for quad in range(0, lanes, 4) for p in pattern)
        )

    a, b, c, d = vectors
    halves = [(mix(a, b, p), mix(c, d, p)) for p in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(x, y, p) for x, y in halves for p in ((0, 1, 4, 5), (2, 3, 6, 7))]


def transpose(vectors: Sequence[Value]) -> list[Value]:
    """Transpose a square matrix, given as one vector for each row."""
    lanes = len(vectors)
    rows = [row for i in range(0, lanes, 4) for row in transpose_quads(vectors[i : i + 4])]
    for bit in (1 << level for level in range(2, lanes.bit_length() - 1)):
        low = [lane + (lanes - bit) * bool(lane & bit) for lane in range(lanes)]
        high = [pick + bit for pick in low]
        rows = [
            shuffle(rows[i & ~bit], rows[i | bit], high if i & bit else low) for i in range(lanes)
        ]
    return rows


def regroup(vectors: Sequence[Value], position: Callable[[int], int]) -> list[Value]:
    """Permute the elements of all the vectors: element i comes from element position(i)."""
    lanes = vectors[0].lanes
    count = len(vectors)
    whole = concatenate([*vectors, *vectors[: (1 << (count - 1).bit_length()) - count]])
    return cut(shuffle(whole, whole, map(position, range(count * lanes))), lanes)
