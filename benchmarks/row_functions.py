"""Row functions beside the compilers, on the same formulas: inference, and training."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import prim
from benchmarks.problem import Problem, Shape, empty, normal
from benchmarks.timing import take_turns

_TRAINING_SHAPES = (128, 768), (2048, 768), (512, 4096), (4096, 4096)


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


def lines() -> Iterator[tuple[str, str]]:
    """The norms' forward and backward passes, with the weights' gradients."""
    for formula in ("rms_norm", "layer_norm"):
        for data_type in ("float32", "bfloat16"):
            for shape in _TRAINING_SHAPES:
                seconds = take_turns(training_steps(formula, data_type, shape))
                ours = seconds.pop("prim")
                others = [f"{who}: {s * 1e6:.0f} us, {s / ours:.2f}x" for who, s in seconds.items()]
                case = f"{formula} and backward, {shape[0]}x{shape[1]} {data_type}"
                yield case, f"{ours * 1e6:.0f} us ({'; '.join(others)})"


def training_steps(formula: str, data_type: str, shape: Shape) -> dict[str, Callable[[], Any]]:
    """Each contender's step, which has been checked against PyTorch in float64."""
    import torch

    from prim.interop import torch as prim_torch

    def built_in(x: Any, *parameters: Any) -> Any:
        eps = 1e-6 if formula == "rms_norm" else 1e-5
        return getattr(torch.nn.functional, formula)(x, x.shape[-1:], *parameters, eps=eps)

    def step(norm: Callable[..., Any], grad: Any, *inputs: Any) -> Any:
        return torch.autograd.grad(norm(*inputs), inputs, grad)

    torch.manual_seed(0)
    torch.compiler.reset()  # or the cases would use up its limit on compiling one function
    shapes = [shape, shape, *[shape[-1:]] * (1 if formula == "rms_norm" else 2)]
    grad, *inputs = [torch.randn(each, dtype=getattr(torch, data_type)) for each in shapes]
    exact = step(built_in, grad.double(), *[each.double().requires_grad_() for each in inputs])
    inputs = [each.requires_grad_() for each in inputs]
    norms = {
        "prim": prim_torch.rowwise(fused(formula)),
        "`torch.compile`": torch.compile(built_in, fullgraph=True, dynamic=False),
        "eager": built_in,
    }
    steps = {who: functools.partial(step, norm, grad, *inputs) for who, norm in norms.items()}
    for who, run in steps.items():
        # Eager PyTorch may round its partial sums to bf16.
        tolerance = 1e-4 if data_type == "float32" else 0.5 if who == "eager" else 2e-2
        for got, expected in zip(run(), exact, strict=True):
            if not (error := (got - expected).abs().max()) <= tolerance * expected.abs().max():
                raise AssertionError(f"{who} is off by {error}")
    return steps
