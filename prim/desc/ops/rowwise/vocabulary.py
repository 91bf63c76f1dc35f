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


def call(name: str, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call one of the functions here, and name any argument that it does not take."""
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError as error:
        refuse(f"this call of {name}", str(error))
    return function(*arguments, **options)


def _detached(x: Any) -> Any:
    return x.graph.apply("detach", x)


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


def _xlogy(x: Any, y: Any) -> Any:
    vanishes = (x == 0) & ((y <= 0) | (y == math.inf))
    return x * np.where(vanishes, 0.0, np.log(y))


def _round(a: Any, decimals: int = 0) -> Any:
    scale = 10.0 ** abs(checks.integer("decimals", decimals))
    return np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low = a_min if min is None else min
    high = a_max if max is None else max
    result = a.copy() if low is None else a.graph.ufunc("clip_below", a, low)
    return result if high is None else a.graph.ufunc("clip_above", result, high)


def _where(condition: Any, x: Any, y: Any) -> Any:
    graph = condition.graph
    return graph.apply("where", condition, x, y, is_bool=graph.are_bool(x, y))


def _finfo(dtype: np.dtype) -> Any:
    """Unlike NumPy's, it knows bf16 and fp8."""
    return import_late("ml_dtypes").finfo(dtype)


def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.node.is_bool:
        return x.copy()
    if posinf is None or neginf is None:
        largest = float(_finfo(x.dtype).max)
        posinf = largest if posinf is None else posinf
        neginf = -largest if neginf is None else neginf
    finite = np.where(x == math.inf, posinf, np.where(x == -math.inf, neginf, x))
    return np.where(np.isnan(x), nan, finite)


def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    try:
        _finfo(np.dtype(dtype))
        is_float = np.dtype(dtype).kind != "c"
    except (TypeError, ValueError):
        is_float = False
    if not is_float:
        refuse(f"astype({dtype!r})", "expected a float type; to round, use np.rint or np.floor")
    x.graph.reads_types = True
    if x.node.is_bool:
        return x.graph.apply("positive", x)
    return x.copy() if copy else x


def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    fill = a.graph.symbol(fill_value)
    if dtype is not None and np.dtype(dtype) != bool:
        fill = _astype(fill, dtype)
    elif dtype is not None or a.node.is_bool:
        fill = _truth(fill)
    elif fill.node.is_bool:
        fill = a.graph.apply("positive", fill)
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
    top = np.where(np.isnan(a), -math.inf, a).max(axis, keepdims=keepdims)
    return top + np.where(np.isnan(a).all(), math.nan, -0.0)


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


def _logits(x: Any, temperature: Any, mask: Any) -> Any:
    if not (np.isscalar(temperature) and temperature == 1):
        is_traced = hasattr(temperature, "graph")
        x = x / (temperature if is_traced else checks.positive("temperature", temperature))
    if mask is None:
        return x
    return np.where(mask, x, -math.inf) if x.graph.are_bool(mask) else x + mask


def softmax(x: Any, axis: Any, is_log: bool, temperature: Any, mask: Any, **others: Any) -> Any:
    """`others` says, of each option that a row function lacks, whether it was given."""
    _refuse_given("prim.log_softmax" if is_log else "prim.softmax", others)
    z = _logits(x, temperature, mask)
    shifted = z - _detached(z.max(axis))
    total = np.exp(shifted).sum()
    return shifted - np.log(total) if is_log else np.exp(shifted) / total


def logsumexp(x: Any, axis: Any, keepdims: bool, temperature: Any, mask: Any, **others: Any) -> Any:
    _refuse_given("prim.logsumexp", others)
    z = _logits(x, temperature, mask)
    top = _detached(z.max(axis, keepdims=keepdims))
    shift = np.where(np.isfinite(top), top, 0.0)
    return np.log(np.exp(z - shift).sum()) + shift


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
    "xlogy": _xlogy,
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
