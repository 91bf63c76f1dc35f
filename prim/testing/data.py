"""Plausible inputs for any pd."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from prim.desc.axis_desc import AxisPrimitiveDesc
from prim.desc.data_type import DataType
from prim.desc.loss import LossPrimitiveDesc
from prim.desc.memory_desc import MemoryDesc
from prim.desc.primitive_desc import flatten
from prim.desc.rounding import cast

_SPECIAL: tuple[float, ...] = (-np.inf, -np.inf, np.inf, np.nan, 0.0, 100.0)
_MASKED = -1e30  # for the ops along an axis; another op may well overflow on it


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


def input_values(pd: Any, rng: np.random.Generator, special: bool = False) -> dict[str, np.ndarray]:
    """Values for each input, by flattened name. `special` adds infinities and NaN to the data."""
    values: dict[str, np.ndarray] = {}
    for name, md in flatten(pd.inputs):
        drawn = _draw(pd, name, md, rng, values)
        if special and md.data_type.is_float and name.partition("[")[0] in ("src", "mask"):
            drawn = _with_special_values(pd, drawn, rng)
        repeated = tuple(slice(None if stride else 1) for stride in md.strides)
        values[name] = np.broadcast_to(cast(np.asarray(drawn), md.data_type)[repeated], md.dims)
    return values


def _log_softmax(x: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    top = x.max(axis, keepdims=True, initial=-np.inf)
    log_total = np.log(np.exp(x - top).sum(axis, keepdims=True))
    return x - top - log_total, top, log_total


@np.errstate(all="ignore")
def _draw(
    pd: Any, name: str, md: MemoryDesc, rng: np.random.Generator, earlier: dict[str, np.ndarray]
) -> np.ndarray:
    is_loss = isinstance(pd, LossPrimitiveDesc)
    if is_loss and name == "labels" and pd.has_class_indices:
        ignored = pd.op_desc.ignore_index
        limits = np.iinfo(md.data_type.numpy)
        labels = rng.integers(0, max(min(pd.axis_size, limits.max), 1), md.dims)
        share = (0.2 if pd.axis_size else 1) * (limits.min <= ignored <= limits.max)
        return np.where(rng.random(md.dims) < share, ignored, labels)
    if is_loss and name == "workspace":
        _, *saved = _log_softmax(earlier["src"].astype(np.float64), pd.axis)
        return np.stack([each.squeeze(pd.axis) for each in saved], -1)
    if md.data_type is DataType.bool:
        return rng.random(md.dims) < 0.7
    if name in ("weight", "src_scale", "dst_scale") or name.startswith("post_op_src"):
        return rng.uniform(0.5, 2, md.dims) + (not md.data_type.is_float)
    x = rng.normal(0, 3 if md.data_type.is_float else 40, md.dims)
    if name in ("dst", "labels") and hasattr(pd, "axis"):
        log_p = _log_softmax(x, pd.axis)[0]
        return log_p if getattr(pd, "algorithm", "") == "log_softmax" else np.exp(log_p)
    return x


def _with_special_values(pd: Any, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Spoil some rows, each with one kind of value: in a few places, or everywhere."""
    rows = list(np.shape(x))
    kinds = _SPECIAL
    if isinstance(pd, AxisPrimitiveDesc):
        kinds = (*kinds, _MASKED)
        if pd.ndims - pd.axis <= len(rows):
            rows[pd.axis - pd.ndims] = 1
    density = rng.choice([0, 0, 0.1, 0.5, 1], rows)
    return np.where(rng.random(np.shape(x)) < density, rng.choice(kinds, rows), x)
