"""The functions that a row function may call, written in terms of a program's few operations.

Their arrays are `tracing.Symbol`s. Each is arranged so that its derived gradient is PyTorch's.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from prim.desc import checks
from prim.desc.locks import import_late
from prim.desc.ops.rowwise.refusals import refuse
from prim.desc.ops.rowwise.value_types import at_least_f32, checked_cast_type, float_type


def bind(name: str, function: Any, /, *arguments: Any, **options: Any) -> dict[str, Any]:
    """The arguments of one of the functions here, by name. Any that it does not take is refused."""
    try:
        return inspect.signature(function).bind(*arguments, **options).arguments
    except TypeError as error:
        refuse(f"this call of {name}", str(error))


def type_rule(function: Any, given: dict[str, Any]) -> tuple[Any, list[Any]]:
    """A function whose result has the type of this call's, and the arguments that it takes."""
    names = "a", "b", "x", "y", "a_min", "a_max", "min", "max"
    operands = [given[name] for name in names if given.get(name) is not None]
    return _TYPE_RULES.get(function.__name__, function), operands


_TYPE_RULES: dict[str, Callable[..., Any]] = {
    "where": lambda x, y: np.where(True, x, y),
    "clip": lambda a, *bounds: np.clip(a, bounds[0], bounds[-1]) if bounds else a,
    "full_like": np.copy,
}


def _is_traced(x: Any) -> bool:
    return hasattr(x, "graph")


def _detached(x: Any) -> Any:
    return x.graph.apply("detach", x) if _is_traced(x) else x


def _norm_root(x: Any) -> Any:
    return x.graph.apply("norm_root", x)


def _truth(x: Any) -> Any:
    return x if x.node.is_bool else x != 0


# Element by element.


def _floor(x: Any) -> Any:
    nearest = np.rint(x)
    return nearest - (nearest > x)


def _sign(x: Any) -> Any:
    return np.where(np.isnan(x), math.nan, 1.0 * (x > 0) - (x < 0))


def _logaddexp(x: Any, y: Any) -> Any:
    gap = np.where(x == y, 0.0, abs(x - y))  # equal infinities have no difference
    return np.maximum(x, y) + np.log1p(np.exp(-gap))


def _round(a: Any, decimals: int = 0) -> Any:
    scale = 10.0 ** abs(checks.integer("decimals", decimals))
    return np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low = a_min if min is None else min
    high = a_max if max is None else max
    if not (low is None or high is None or a.graph.are_bool(a, low, high)):
        return a.graph.apply("clip", a, low, high)
    result = a.copy() if low is None else a.graph.ufunc("clip_below", a, low)
    return result if high is None else a.graph.ufunc("clip_above", result, high)


def _where(condition: Any, x: Any, y: Any) -> Any:
    graph = condition.graph
    return graph.apply("where", condition, x, y, is_bool=graph.are_bool(x, y))


def _finfo(dtype: np.dtype) -> Any:
    """Unlike NumPy's, it knows bf16 and fp8."""
    return import_late("ml_dtypes").finfo(dtype)


def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not float_type(x.dtype):
        return x.copy()
    if posinf is None or neginf is None:
        largest = float(_finfo(x.dtype).max)
        posinf = largest if posinf is None else posinf
        neginf = -largest if neginf is None else neginf
    finite = np.where(x == math.inf, posinf, np.where(x == -math.inf, neginf, x))
    return np.where(np.isnan(x), nan, finite)


def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    dtype = checked_cast_type(dtype)
    result = x.graph.typing.cast(x, dtype)
    return x if not copy and x.dtype == dtype else result


def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    fill = a.graph.symbol(fill_value)
    if dtype is not None and np.dtype(dtype) != bool:
        fill = _astype(fill, dtype)
    elif dtype is not None or a.node.is_bool:
        fill = _truth(fill)
    elif fill.node.is_bool:
        fill = a.graph.apply("positive", fill)
    elif a.type.shown is not None and not float_type(a.type.shown) and a.dtype.kind in "iu":
        fill = np.where(fill < 0, np.ceil(fill), np.floor(fill))
    return a.graph.spread(fill) if a.is_row else fill.copy()


# Reductions.


def _count(a: Any) -> Any:
    """The row's length. Unlike len(), it is read at run time."""
    return np.ones_like(+a).sum()


def _var(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    squares = np.square(a - a.mean())
    if isinstance(ddof, int) and ddof == 0:
        return squares.mean(axis, keepdims=keepdims)
    return squares.sum(axis, keepdims=keepdims) / np.maximum(_count(a) - ddof, 0)


def _std(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return _norm_root(_var(a, axis, ddof=ddof, keepdims=keepdims))


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is None or (np.isscalar(ord) and ord == 2):
        return _norm_root(np.square(x).sum(axis, keepdims=keepdims))
    if not np.isscalar(ord) or ord not in (1, math.inf):
        refuse(f"ord={ord!r} in np.linalg.norm", "expected 1, 2 or np.inf")
    return (np.sum if ord == 1 else np.max)(abs(+x), axis, keepdims=keepdims)


def _matmul(a: Any, b: Any) -> Any:
    if not (a.is_row and b.is_row):
        refuse("@ with a single value", "it takes two rows")
    products = a * b
    return products.any() if products.node.is_bool else products.sum()


def _dot(a: Any, b: Any) -> Any:
    b = a.graph.symbol(b)
    return a @ b if a.is_row and b.is_row else a * b


def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _truth(a).sum(axis, keepdims=keepdims)


def _any(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _count_nonzero(a, axis, keepdims=keepdims) > 0


def _all(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _count_nonzero(~_truth(a), axis, keepdims=keepdims) == 0


def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return a.max(axis, keepdims=keepdims) - a.min()


def _nansum(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.where(np.isnan(a), 0.0, a).sum(axis, keepdims=keepdims)


def _nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _nansum(a, axis, keepdims=keepdims) / (~np.isnan(a)).sum()


def _nanmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    row_max = np.where(np.isnan(a), -math.inf, a).max(axis, keepdims=keepdims)
    return row_max + np.where(np.isnan(a).all(), math.nan, -0.0)


def _nanmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return -_nanmax(-a, axis, keepdims=keepdims)


def _nanvar(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    squares = np.square(np.where(np.isnan(a), 0.0, a - _nanmean(a)))
    freedom = (~np.isnan(a)).sum() - ddof
    return squares.sum(axis, keepdims=keepdims) / np.where(freedom > 0, freedom, math.nan)


def _nanstd(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return _norm_root(_nanvar(a, axis, ddof=ddof, keepdims=keepdims))


def _reduction(op: str) -> Callable[..., Any]:
    def reduce(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if axis not in (None, 0, -1):
            refuse(f"axis={axis!r} in {op}", "the function gets one row, which has one axis")
        return a.graph.reduce(op, a, keepdims)

    return reduce


# prim's own functions. A shift changes nothing, so no gradient flows through it.
# The reference runs these on arrays too, for a body that names types.


def _logits(x: Any, temperature: Any, mask: Any) -> Any:
    if not (np.isscalar(temperature) and temperature == 1):
        is_constant = _is_traced(x) and not _is_traced(temperature)
        x = x / (checks.positive("temperature", temperature) if is_constant else temperature)
    if mask is None:
        return x
    keeps = x.graph.are_bool(mask) if _is_traced(x) else np.result_type(mask) == np.bool_
    return np.where(mask, x, -math.inf) if keeps else x + mask


def softmax(
    x: Any, axis: Any, is_log: bool, temperature: Any, mask: Any, dtype: Any, **others: Any
) -> Any:
    """`others` says, of each option that a row function lacks, whether it was given."""
    _refuse_given("prim.log_softmax" if is_log else "prim.softmax", others)

    def compute(*arguments: Any) -> Any:
        z = _logits(*arguments)
        shifted = z - _detached(z.max(axis))
        total = np.exp(shifted).sum()
        return shifted - np.log(total) if is_log else np.exp(shifted) / total

    if dtype is None:
        return x.fused(compute, temperature, mask, result_type=np.dtype)
    x = x.astype(dtype) if dtype == np.float64 else x
    return x.fused(compute, temperature, mask, result_type=at_least_f32).astype(dtype)


def logsumexp(x: Any, axis: Any, keepdims: bool, temperature: Any, mask: Any, **others: Any) -> Any:
    _refuse_given("prim.logsumexp", others)

    def compute(*arguments: Any) -> Any:
        z = _logits(*arguments)
        row_max = _detached(z.max(axis, keepdims=keepdims))
        shift = np.where(np.isfinite(row_max), row_max, 0.0)
        return np.log(np.exp(z - shift).sum()) + shift

    return x.fused(compute, temperature, mask, result_type=at_least_f32)


def _refuse_given(function: str, options: dict[str, Any]) -> None:
    for name, is_given in options.items():
        if is_given:
            refuse(f"{name} in {function}", "here it takes temperature and mask")


UFUNCS: dict[str, Callable[..., Any]] = {
    "fabs": lambda x: abs(+x),
    "sign": _sign,
    "reciprocal": lambda x: 1.0 / x,
    "log10": lambda x: np.log(x) / math.log(10),
    "logaddexp": _logaddexp,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "isinf": lambda x: abs(x) == math.inf,
    "logical_and": lambda x, y: _truth(x) & _truth(y),
    "logical_or": lambda x, y: _truth(x) | _truth(y),
    "logical_xor": lambda x, y: _truth(x) != _truth(y),
    "logical_not": lambda x: ~_truth(x),
    "matmul": _matmul,
}
"""NumPy's and SciPy's, by name. All their arguments are Symbols."""

METHODS: dict[str, Callable[..., Any]] = {
    **{op: _reduction(op) for op in ("max", "min", "sum", "mean")},
    "var": _var,
    "std": _std,
    "any": _any,
    "all": _all,
    "dot": _dot,
    "clip": _clip,
    "round": _round,
    "astype": _astype,
}
FUNCTIONS: dict[str, Callable[..., Any]] = METHODS | {
    "amax": METHODS["max"],
    "amin": METHODS["min"],
    "around": _round,
    "where": _where,
    "norm": _norm,
    "count_nonzero": _count_nonzero,
    "ptp": _ptp,
    "nansum": _nansum,
    "nanmean": _nanmean,
    "nanmax": _nanmax,
    "nanmin": _nanmin,
    "nanvar": _nanvar,
    "nanstd": _nanstd,
    "nan_to_num": _nan_to_num,
    "full_like": _full_like,
    "zeros_like": lambda a, dtype=None: _full_like(a, 0.0, dtype),
    "ones_like": lambda a, dtype=None: _full_like(a, 1.0, dtype),
    "copy": lambda a: a.copy(),
    "size": lambda a: a.size,
    "shape": lambda a: a.shape,
}
"""NumPy's, by name. Their first argument is a Symbol."""
