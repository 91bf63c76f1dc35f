"""Lowers each post-op to a program, which the reference evaluates and the SIMD kernels emit."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from prim.desc.attr import Eltwise, PostOp
from prim.desc.ops.rowwise.program import Program
from prim.desc.ops.rowwise.tracing import Symbol, trace

OPERANDS = ("operand", "condition")
"""What a program calls the post-op's tensors, in their order in `post_op_src`."""

_CHEAP_EXPONENTS = (-0.5, 0.5, *range(-4, 5))


def _operation(op: str) -> Callable[..., Symbol]:
    """One of `OPERATIONS` that NumPy has no name for."""
    return lambda x, *others: x.graph.apply(op, x, *others)


_muladd = _operation("muladd")
_clamp = _operation("clamp")
_softplus = _operation("softplus")
_expm1_nonpositive = _operation("expm1_nonpositive")


def _logistic(x: Any) -> Any:
    return 1.0 / (1.0 + np.exp(-x))


# a is alpha, and b is beta.
_ELTWISE: dict[str, Callable[[Any, Any, Any], Any]] = {
    "relu": lambda x, a, b: np.where(x > 0.0, x, x * a),
    "elu": lambda x, a, b: np.where(x > 0.0, x, _expm1_nonpositive(x) * a),
    "linear": _muladd,
    "clip": _clamp,
    "clip_v2": _clamp,
    "pow": lambda x, a, b: _operation("power")(x, b) * a,
    "logistic": lambda x, a, b: _logistic(x),
    "swish": lambda x, a, b: x * _logistic(x * a),
    "soft_relu": lambda x, a, b: _softplus(x * a) / a,
    "mish": lambda x, a, b: _operation("mish")(x),
    "hardsigmoid": lambda x, a, b: _clamp(_muladd(x, a, b), 0.0, 1.0),
    "hardswish": lambda x, a, b: x * _clamp(_muladd(x, a, b), 0.0, 1.0),
    "gelu_erf": lambda x, a, b: _operation("gelu_erf")(x),
    "gelu_tanh": lambda x, a, b: _operation("gelu_tanh")(x),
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


class PostStep(NamedTuple):
    """The part of a post-op that its code depends on. Alpha and beta are run-time values."""

    algorithm: str
    exponent: float | None = None
    """Beta, in a power that is much cheaper with a constant exponent."""


def step_of(post_op: PostOp) -> PostStep:
    match post_op:
        case Eltwise("pow", beta=exponent) if exponent in _CHEAP_EXPONENTS:
            return PostStep("pow", exponent)
    return PostStep(post_op.algorithm)


@functools.cache
def program_of(step: PostStep) -> Program:
    """Its tensors are `x` and the `OPERANDS`, and its numbers are `alpha` and `beta`."""

    def formula(x: Any, operand: Any, condition: Any, *, alpha: Any, beta: Any) -> Any:
        if step.algorithm == "select":
            return np.where(condition, x, operand)
        if step.algorithm in _BINARY:
            return _operation("positive")(_BINARY[step.algorithm](x, operand))  # a bool is 0 or 1
        if step.exponent is not None:
            return np.power(x, step.exponent) * alpha
        return _ELTWISE[step.algorithm](x, alpha, beta)

    real = np.dtype(np.float64)
    types = {"x": real, "operand": real, "condition": np.dtype(bool)}
    return trace(formula, types, ["alpha", "beta"], flags={}, length=0)
