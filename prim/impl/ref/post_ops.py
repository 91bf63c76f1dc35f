"""Post-ops in NumPy."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from prim.desc.attr import Binary, Eltwise, PostOp, Select

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _logistic(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return x * _logistic(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


_ELTWISE: dict[str, Callable[[np.ndarray, float, float], np.ndarray]] = {
    "relu": lambda x, a, b: np.where(x > 0, x, a * x),
    "elu": lambda x, a, b: np.where(x > 0, x, a * np.expm1(x)),
    "linear": lambda x, a, b: a * x + b,
    "clip": np.clip,
    "clip_v2": np.clip,
    "pow": lambda x, a, b: a * np.power(x, b),
    "logistic": lambda x, a, b: _logistic(x),
    "swish": lambda x, a, b: x * _logistic(a * x),
    "soft_relu": lambda x, a, b: np.logaddexp(0, a * x) / a,
    "mish": lambda x, a, b: x * np.tanh(np.logaddexp(0, x)),
    "hardsigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "hardswish": lambda x, a, b: x * np.clip(a * x + b, 0, 1),
    "gelu_erf": lambda x, a, b: x / 2 * _erfc(-x / math.sqrt(2)),
    "gelu_tanh": lambda x, a, b: _gelu_tanh(x),
    "round": lambda x, a, b: np.rint(x),
    "abs": lambda x, a, b: np.abs(x),
    "square": lambda x, a, b: x * x,
    "sqrt": lambda x, a, b: np.sqrt(x),
    "exp": lambda x, a, b: np.exp(x),
    "log": lambda x, a, b: np.log(x),
    "tanh": lambda x, a, b: np.tanh(x),
}
_BINARY: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "eq": np.equal,
    "ne": np.not_equal,
}


def apply(post_op: PostOp, x: np.ndarray, operands: Iterator[np.ndarray]) -> np.ndarray:
    """Apply one post-op, which takes what it needs from `operands`."""
    if isinstance(post_op, Select):
        other = next(operands)
        return np.where(next(operands) != 0, x, other)
    if isinstance(post_op, Binary):
        return _BINARY[post_op.algorithm](x, next(operands)).astype(np.float64)
    assert isinstance(post_op, Eltwise)
    return _ELTWISE[post_op.algorithm](x, post_op.alpha, post_op.beta)
