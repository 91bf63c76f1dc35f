"""The functions and tensor methods that a score or mask function may call, by PyTorch's names.

Each takes the graph, and then PyTorch's arguments, which may be symbols, tensors or numbers.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from prim.desc.ops.rowwise.indexing import IndexGraph, is_integer
from prim.desc.ops.rowwise.refusals import refuse
from prim.engine.torch_data import numpy_dtype

_NAMED_AS_IN_NUMPY = (
    *("absolute", "negative", "positive", "sign", "square", "sqrt", "reciprocal", "floor", "ceil"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "erf", "expit"),
    *("isfinite", "isinf", "isnan", "logical_not"),
)
_UNARY = {name: name for name in _NAMED_AS_IN_NUMPY} | {
    "abs": "absolute",
    "neg": "negative",
    "sigmoid": "expit",
    "round": "rint",
    "bitwise_not": "invert",
}
_BINARY_AS_IN_NUMPY = (
    *("multiply", "floor_divide", "remainder", "maximum", "minimum", "logaddexp", "xlogy"),
    *("less", "less_equal", "greater", "greater_equal", "not_equal"),
    *("logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"),
)
_BINARY = {name: name for name in _BINARY_AS_IN_NUMPY} | {
    "mul": "multiply",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "max": "maximum",
    "min": "minimum",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
    "bitwise_left_shift": "left_shift",
    "bitwise_right_shift": "right_shift",
}
_CASTS = {
    "bool": torch.bool,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}


def _element(graph: IndexGraph, value: Any) -> Any:
    """Even a number gets the methods of a tensor."""
    return graph.add(graph.symbol(value).node, is_array=True)


def _unary(name: str, graph: IndexGraph, input: Any) -> Any:
    return graph.ufunc(name, _element(graph, input))


def _binary(name: str, graph: IndexGraph, input: Any, other: Any) -> Any:
    return graph.ufunc(name, _element(graph, input), graph.symbol(other))


def _with_alpha(name: str, graph: IndexGraph, input: Any, other: Any, *, alpha: Any = None) -> Any:
    return _binary(name, graph, input, other if alpha is None else _element(graph, other) * alpha)


def _trunc(graph: IndexGraph, input: Any) -> Any:
    x = _element(graph, input)
    return _where(graph, x < 0, np.ceil(x), np.floor(x))


def _divide(graph: IndexGraph, input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    x, y = _element(graph, input), _element(graph, other)
    if rounding_mode is None:
        return x / y
    if rounding_mode not in ("floor", "trunc"):
        refuse(f"rounding_mode={rounding_mode!r}", 'expected None, "floor" or "trunc"')
    if not (is_integer(x.node) and is_integer(y.node)):
        return np.floor(x / y) if rounding_mode == "floor" else _trunc(graph, x / y)
    return x // y if rounding_mode == "floor" else x // y + ((x % y != 0) & ((x < 0) != (y < 0)))


def _where(graph: IndexGraph, condition: Any, input: Any, other: Any) -> Any:
    return graph.apply("where", condition, input, other, is_bool=graph.are_bool(input, other))


def _clamp(graph: IndexGraph, input: Any, min: Any = None, max: Any = None) -> Any:
    if min is not None and max is not None:
        return graph.apply("clip", _element(graph, input), min, max)
    if max is not None:
        return _binary("clip_above", graph, input, max)
    return _binary("clip_below", graph, input, min)


def _softplus(graph: IndexGraph, input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    scaled = _element(graph, input) * beta
    return _where(graph, scaled > threshold, input, np.logaddexp(scaled, 0.0) / beta)


def _detach(graph: IndexGraph, input: Any) -> Any:
    return graph.apply("detach", input) if input.dtype.is_floating_point else input.copy()


def _cast(dtype: torch.dtype, graph: IndexGraph, input: Any) -> Any:
    return _element(graph, input).astype(numpy_dtype(dtype))


def _to(graph: IndexGraph, input: Any, *targets: Any, dtype: Any = None, **_placement: Any) -> Any:
    """A target is a type, a tensor that has one, or a device, which changes nothing."""
    for target in (dtype, *targets):
        if isinstance(found := getattr(target, "dtype", target), torch.dtype):
            return _cast(found, graph, input)
    return _element(graph, input)


def _full_like(
    graph: IndexGraph, input: Any, fill_value: Any, *, dtype: Any = None, device: Any = None
) -> Any:
    dtype = dtype or input.dtype
    if not isinstance(fill_value, int | float):
        return _cast(dtype, graph, fill_value)
    return _element(graph, torch.tensor(fill_value, dtype=torch.float64).to(dtype).item())


def _new_full(graph: IndexGraph, input: Any, size: Any, fill_value: Any, **options: Any) -> Any:
    if size not in ((), []):
        refuse(f"a new tensor of size {size}", "the function gets one element, so pass ()")
    return _full_like(graph, input, fill_value, **options)


def _subscript(graph: IndexGraph, table: Any, index: Any) -> Any:
    return graph.subscript(table, index if isinstance(index, tuple) else (index,))


def _embedding(graph: IndexGraph, input: Any, weight: Any, **options: Any) -> Any:
    for name in ("padding_idx", "max_norm", "scale_grad_by_freq", "sparse"):
        if options.get(name) is not None and options[name] is not False:
            refuse(f"an embedding with {name}", "index its weight instead")
    return graph.subscript(weight, (input,))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_unary, op) for name, op in _UNARY.items()},
    **{name: functools.partial(_binary, op) for name, op in _BINARY.items()},
    **{name: functools.partial(_cast, dtype) for name, dtype in _CASTS.items()},
    "add": functools.partial(_with_alpha, "add"),
    **dict.fromkeys(("sub", "subtract"), functools.partial(_with_alpha, "subtract")),
    **dict.fromkeys(("div", "divide", "true_divide", "truediv"), _divide),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    **dict.fromkeys(("to", "type", "type_as"), _to),
    **dict.fromkeys(("clone", "contiguous"), _element),
    "clamp_max": lambda graph, input, max: _clamp(graph, input, max=max),
    "pow": lambda graph, input, exponent: _binary("power", graph, input, exponent),
    "rsqrt": lambda graph, input: 1.0 / np.sqrt(input),
    "relu": lambda graph, input, inplace=False: _where(graph, input <= 0, 0, input),
    "softplus": _softplus,
    "log_sigmoid": lambda graph, input: -np.logaddexp(-input, 0.0),
    "trunc": _trunc,
    "where": _where,
    "masked_fill": lambda graph, input, mask, value: _where(graph, mask, value, input),
    "detach": _detach,
    "full_like": _full_like,
    "zeros_like": functools.partial(_full_like, fill_value=0),
    "ones_like": functools.partial(_full_like, fill_value=1),
    "new_full": _new_full,
    "new_zeros": functools.partial(_new_full, fill_value=0),
    "new_ones": functools.partial(_new_full, fill_value=1),
    "getitem": _subscript,
    "embedding": _embedding,
}
METHODS = FUNCTIONS | {
    "where": lambda graph, input, condition, other: _where(graph, condition, input, other)
}
"""As methods of a tensor, where one has its arguments in another order."""
