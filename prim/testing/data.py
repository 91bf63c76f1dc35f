"""Plausible inputs for any pd."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from prim.desc.axis_desc import AxisPrimitiveDesc
from prim.desc.data_type import DataType
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.pd_state import flatten
from prim.desc.rounding import cast
from prim.engine.context import ExecContext
from prim.engine.engine import Engine
from prim.engine.memory import Memory
from prim.engine.primitive import Primitive
from prim.testing.problems import problems_of


def map_arguments(
    function: Callable[[str, Any], Any], arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Apply `function(name, tensor)` to each tensor, keeping the sequences as tuples."""
    return {
        name: tuple(function(*member) for member in flatten({name: value}))
        if isinstance(value, tuple)
        else function(name, value)
        for name, value in arguments.items()
    }


def bind_values(pd: Any, values: Mapping[str, np.ndarray]) -> ExecContext:
    """A context on new memory, whose inputs hold these values."""
    memories = map_arguments(lambda _, md: Memory(md), {**pd.inputs, **pd.outputs})
    for name, memory in flatten({name: memories[name] for name in pd.inputs}):
        memory.write(values[name])
    return Primitive(pd).bind(**memories)


@np.errstate(all="ignore")
def input_values(
    pd: Any, rng: np.random.Generator, special: bool = False, given: Mapping[str, Any] = {}
) -> dict[str, np.ndarray]:
    """Values for each input, by flattened name. Those that are not `given` are drawn.

    `special` adds infinities and NaN to the drawn data.
    """
    problems = problems_of(type(pd.op_desc))
    values: dict[str, np.ndarray] = {}
    read_outputs = {name: pd.outputs[name] for name in problems.read_outputs(pd)}
    for name, md in flatten({**pd.inputs, **read_outputs}):
        drawn = given[name] if name in given else problems.input_values(pd, name, rng, values)
        if drawn is None:
            drawn = _like_logits(md, rng)
        kinds = problems.special_values(pd, name.partition("[")[0])
        if special and kinds and md.data_type.is_float and name not in given:
            drawn = _with_special_values(pd, drawn, kinds, rng)
        once = tuple(slice(None if stride else 1) for stride in md.strides)  # of a broadcast tensor
        values[name] = np.broadcast_to(cast(np.asarray(drawn), md.data_type)[once], md.dims)
    if forward := problems.forward_pass(pd.op_desc):
        context = bind_values(Engine().primitive_desc(forward, impl="ref"), values)
        context.execute()
        values |= {name: context[name].numpy() for name in context.pd.outputs if name not in given}
    return values


def _like_logits(md: MemoryDesc, rng: np.random.Generator) -> np.ndarray:
    if md.data_type is DataType.bool:
        return rng.random(md.dims) < 0.7
    return rng.normal(0, 3 if md.data_type.is_float else 40, md.dims)


def _with_special_values(
    pd: Any, x: np.ndarray, kinds: tuple[float, ...], rng: np.random.Generator
) -> np.ndarray:
    """Spoil some rows, each with one kind of value: in a few places, or everywhere."""
    rows = list(np.shape(x))
    if isinstance(pd, AxisPrimitiveDesc) and pd.ndims - pd.axis <= len(rows):
        rows[pd.axis - pd.ndims] = 1
    density = rng.choice([0, 0, 0.1, 0.5, 1], rows)
    return np.where(rng.random(np.shape(x)) < density, rng.choice(kinds, rows), x)
