"""What the reference implementations share."""

from collections.abc import Callable

import numpy as np

from prim.desc.data_type import DataType
from prim.engine.context import ExecContext
from prim.engine.implementation import Implementation
from prim.engine.memory import Memory

EVERY_TYPE_AND_LAYOUT = frozenset({*DataType, "strided", "blocked", "scratchpad"})

# Below this distance from the maximum, the exponential is 0 in the arithmetic type.
_UNDERFLOW = {DataType.f32: -110.0, DataType.f64: -np.inf}


class Reference(Implementation):
    name = "ref:any"
    priority = 0

    def compute(self, ctx: ExecContext) -> dict[str, np.ndarray]:
        """The outputs by name. They are stored afterwards, so running in place is safe."""
        raise NotImplementedError

    def build(self) -> Callable[[ExecContext], None]:
        def run(ctx: ExecContext) -> None:
            with np.errstate(all="ignore"):
                for name, values in self.compute(ctx).items():
                    if name in ctx:
                        ctx[name].write(values)

        return run


def read(memory: Memory) -> np.ndarray:
    return memory.numpy().astype(np.float64, order="C")


def row_sum(values: np.ndarray, axis: int) -> np.ndarray:
    """Sum along the axis, keeping it. NumPy adds pairwise only along a contiguous one."""
    return np.expand_dims(np.ascontiguousarray(np.moveaxis(values, axis, -1)).sum(-1), axis)


def row_max(values: np.ndarray, axis: int) -> np.ndarray:
    return values.max(axis, keepdims=True, initial=-np.inf)


def log_total(shifted: np.ndarray, axis: int) -> np.ndarray:
    """log(sum(exp(shifted))) for rows whose maximum is 0, exact even if that one dominates."""
    at_top = shifted == 0
    rest = row_sum(np.where(at_top, 0, np.exp(shifted)), axis)
    return np.log1p(rest + (at_top.sum(axis, keepdims=True) - 1))


def exp(log_values: np.ndarray, arithmetic: DataType) -> np.ndarray:
    return np.where(log_values < _UNDERFLOW[arithmetic], 0, np.exp(log_values))
