"""Problems for `prim.rowwise`: the same formula for prim and for the two compilers."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import prim
from benchmarks.problem import Problem, Shape, empty, normal


def _rms_norm(xp: Any, x: Any, weight: Any) -> Any:
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + 1e-6) * weight


def _layer_norm(xp: Any, x: Any, weight: Any, bias: Any) -> Any:
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    return (
        centred / xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True) + 1e-5) * weight + bias
    )


def _entropy(xp: Any, x: Any) -> Any:
    z = x - xp.amax(x, axis=-1, keepdims=True)
    exponentials = xp.exp(z)
    total = xp.sum(exponentials, axis=-1)
    return xp.log(total) - xp.sum(exponentials * z, axis=-1) / total


def _softmax(xp: Any, x: Any) -> Any:
    exponentials = xp.exp(x - xp.amax(x, axis=-1, keepdims=True))
    return exponentials / xp.sum(exponentials, axis=-1, keepdims=True)


_FORMULAS: dict[str, Callable[..., Any]] = {
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "entropy": _entropy,
    "softmax": _softmax,
}


def rowwise(data_type: str, shape: Shape, formula: str) -> Problem:
    """prim runs through its function, and like the peers writes into an existing array."""
    function = _FORMULAS[formula]
    x = normal(shape, data_type)
    parameters = [normal(shape[-1:], data_type, n) for n in range(2, function.__code__.co_argcount)]
    expected = function(np, *[each.astype(np.float64) for each in (x, *parameters)])
    out = empty(expected.shape, data_type if expected.shape == shape else "f32")
    problem = Problem(expected, out, x, *parameters)
    problem.add_function(functools.partial(fused(formula), x, *parameters, out=out))
    problem.add_compilers(
        lambda torch, *given: function(torch, *[each.float() for each in given]),
        lambda jax, *given: function(jax.numpy, *[each.astype("float32") for each in given]),
    )
    return problem


def fused(formula: str) -> Callable[..., Any]:
    in_numpy = {
        "rms_norm": lambda x, weight: _rms_norm(np, x, weight),
        "layer_norm": lambda x, weight, bias: _layer_norm(np, x, weight, bias),
        "entropy": lambda x: _entropy(np, x),
        "softmax": lambda x: _softmax(np, x),
    }
    return prim.rowwise(in_numpy[formula])
