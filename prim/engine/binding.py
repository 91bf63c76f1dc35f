"""Checks execution arguments against a pd. Nothing here writes."""

import itertools
import numbers
from typing import Any

import numpy as np

from prim.desc.data_type import find_data_type
from prim.desc.errors import DataNotBound, InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.primitive_desc import PrimitiveDesc, state_of
from prim.desc.rounding import cast
from prim.engine.arrays import shared_array
from prim.engine.memory import Memory, storage_of

Bound = dict[str, Memory | tuple[Memory, ...]]
Named = list[tuple[str, Memory]]
_OVERLAP_EFFORT = 10**6


def bind_arguments(pd: PrimitiveDesc[Any], given: dict[str, Any]) -> Bound:
    """The pd's arguments as Memory objects, in its order."""
    state = state_of(pd)
    arguments = state.arguments
    given = state.defaults | given
    takes = list(arguments)
    if pd.attr.scratchpad == "user":
        takes.append("scratchpad")
    if unknown := [name for name in given if name not in takes]:
        raise InvalidArguments(
            f"{unknown[0]}: unknown argument; this primitive takes {', '.join(takes)}"
        )
    bound: Bound = {}
    for name, md in arguments.items():
        if (value := given.get(name)) is None:
            raise DataNotBound(f"{name}: missing argument; expected {md!r}")
        is_output = name in state.outputs
        if not isinstance(md, tuple):
            bound[name] = _bind(name, md, value, is_output)
        elif isinstance(value, list | tuple) and len(value) == len(md):
            bound[name] = tuple(
                _bind(f"{name}[{i}]", member, value[i], is_output) for i, member in enumerate(md)
            )
        else:
            got = len(value) if isinstance(value, list | tuple) else type(value).__name__
            raise InvalidArguments(f"{name}: expected a list of {len(md)} tensors, got {got}")
    return bound


def _bind(name: str, md: MemoryDesc, value: Any, is_output: bool) -> Memory:
    is_scalar_input = not md.dims and not is_output
    if isinstance(value, Memory):
        memory = value
    else:
        if is_scalar_input and isinstance(value, numbers.Number | np.generic):
            value = _boxed(name, md, value)
        memory = _bind_array(name, md, shared_array(name, value))
    if memory.md is not md:
        if is_scalar_input and memory.md.size == 1:
            memory = Memory.wrap(storage_of(memory).read().reshape(()))
        check_match(name, md, memory.md)
    if is_output and not memory._first.flags.writeable:
        raise InvalidArguments(f"{name}: expected a writable output, got a read-only one")
    return memory


def _boxed(name: str, md: MemoryDesc, number: Any) -> np.ndarray:
    array = np.asarray(number)
    if array.dtype.kind not in ("fiuV" if md.data_type.is_float else "iu"):
        raise InvalidArguments(f"{name}: expected a number of type {md.data_type}, got {number!r}")
    boxed = cast(array, md.data_type)
    if not md.data_type.is_float and boxed != array:
        raise InvalidArguments(f"{name}: {number} does not fit in {md.data_type}")
    return boxed


def _bind_array(name: str, md: MemoryDesc, array: np.ndarray) -> Memory:
    if md.inner_blocks:
        raise InvalidArguments(f"{name}: expected a Memory in the layout {md.tag}, got an array")
    if find_data_type(array.dtype) is not md.data_type:
        order = "" if array.dtype.isnative else " (not in native byte order)"
        raise InvalidArguments(
            f"{name}: expected data type {md.data_type} ({md.data_type.numpy_name}), "
            f"got {array.dtype}{order}"
        )
    if md.is_row_major and not md.offset and array.shape == md.dims and array.flags.c_contiguous:
        return Memory._over(md, array)
    try:
        return Memory._over(MemoryDesc.of(array), array)
    except InvalidArguments as error:
        raise InvalidArguments(f"{name}: {error}") from None


def check_match(name: str, expected: MemoryDesc, got: MemoryDesc) -> None:
    if expected.same_layout(got):
        return
    for field in ("dims", "data_type", "inner_blocks", "padded_dims", "strides"):
        if getattr(expected, field) != getattr(got, field):
            raise InvalidArguments(
                f"{name}: expected {field.replace('_', ' ')} {getattr(expected, field)}, "
                f"got {getattr(got, field)}"
            )


def bind_scratchpad(pd: PrimitiveDesc[Any], value: Any) -> Memory | None:
    """The user's scratchpad; None if the context is to have its own."""
    if pd.attr.scratchpad != "user":
        return None
    if value is None:
        if pd.scratch_bytes:
            raise DataNotBound(f"scratchpad: missing argument; expected {pd.scratchpad_md!r}")
        return None
    try:
        if isinstance(value, Memory):
            value = storage_of(value).read()
        memory = Memory(MemoryDesc((pd.scratch_bytes,), "u8"), value)
    except InvalidArguments as error:
        raise InvalidArguments(f"scratchpad: {error}") from None
    if not memory._first.flags.writeable:
        raise InvalidArguments("scratchpad: expected writable memory, got read-only memory")
    return memory


def check_overlaps(pd: PrimitiveDesc[Any], inputs: Named, outputs: Named) -> None:
    others = dict(inputs)
    replaceable = others.keys() - state_of(pd).never_in_place
    for name, output in outputs:
        for other_name, other in others.items():
            if not np.may_share_memory(output._first, other._first):
                continue
            if other_name in replaceable and name != "scratchpad" and _is_same(output, other):
                continue
            views = itertools.product(storage_of(output).footprint(), storage_of(other).footprint())
            if any(itertools.starmap(overlap, views)):
                raise InvalidArguments(
                    f"{name}: overlaps {other_name} in memory; an output must be apart from "
                    "the other arguments, or be exactly an input"
                )
        others[name] = output


def _is_same(a: Memory, b: Memory) -> bool:
    return a is b or (a.md.same_layout(b.md) and a._first.ctypes.data == b._first.ctypes.data)


def overlap(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether the arrays share an element; True as well if that is too hard to tell."""
    try:
        return bool(np.shares_memory(a, b, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
