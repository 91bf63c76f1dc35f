"""The losses of training recipes, with their gradients: one formula for all the peers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import prim
from benchmarks.peers import jitted_gradient, tensor
from benchmarks.problem import Problem, Run, Shape, empty, exact_log_softmax, normal

_SOFTCAP = 30.0
_Z_LOSS = 1e-4


class _Library(NamedTuple):
    """What the formulas need of PyTorch or of JAX. Each works along the last axis."""

    xp: Any
    log_softmax: Callable[[Any], Any]
    logsumexp: Callable[[Any], Any]
    take: Callable[[Any, Any], Any]


def _capped(library: _Library, x: Any, labels: Any) -> Any:
    z = _SOFTCAP * library.xp.tanh(x / _SOFTCAP)
    logsumexp = library.logsumexp(z)
    return (logsumexp - library.take(z, labels)[:, 0] + _Z_LOSS * logsumexp**2).mean()


def _entropy(library: _Library, x: Any) -> Any:
    log_p = library.log_softmax(x)
    return -(library.xp.exp(log_p) * log_p).sum()


def _kl(library: _Library, x: Any, target: Any) -> Any:
    log_p = library.log_softmax(target)
    return (library.xp.exp(log_p) * (log_p - library.log_softmax(x))).sum() / len(x)


def _js(library: _Library, x: Any, target: Any) -> Any:
    log_p = library.log_softmax(target)
    log_q = library.log_softmax(x)
    p = library.xp.exp(log_p)
    q = library.xp.exp(log_q)
    log_m = library.xp.log((p + q) / 2)
    return (p * (log_p - log_m) + q * (log_q - log_m)).sum() / (2 * len(x))


def _add_peers(problem: Problem, formula: Callable[..., Any]) -> None:
    x, *others = problem.inputs

    def in_torch(torch: Any, compiles: bool) -> Run:
        library = _Library(
            torch,
            log_softmax=lambda x: torch.log_softmax(x.float(), -1),
            logsumexp=lambda x: torch.logsumexp(x, -1),
            take=lambda x, index: x.gather(-1, index),
        )

        def loss(x: Any, *others: Any) -> Any:
            return formula(library, x.float(), *others)

        torch.compiler.reset()
        function = torch.compile(loss, dynamic=False) if compiles else loss
        logits = tensor(x).requires_grad_()
        tensors = [tensor(each) for each in others]
        return lambda: torch.autograd.grad(function(logits, *tensors), logits)[0]

    def in_jax(jax: Any) -> Run:
        library = _Library(
            jax.numpy,
            log_softmax=lambda x: jax.nn.log_softmax(x.astype("float32")),
            logsumexp=lambda x: jax.nn.logsumexp(x, -1),
            take=lambda x, index: jax.numpy.take_along_axis(x, index, -1),
        )
        return jitted_gradient(
            lambda x, *others: formula(library, x.astype("float32"), *others),
            problem.out,
            *problem.inputs,
        )

    problem.add("PyTorch", functools.partial(in_torch, compiles=False))
    problem.add("torch.compile", functools.partial(in_torch, compiles=True))
    problem.add("XLA", in_jax)


def capped_loss(data_type: str, shape: Shape) -> Problem:
    """With a softcap and z-loss. As for the others here, the gradient is what is checked."""
    x = normal(shape, data_type)
    out = empty(shape, data_type)
    labels = np.random.default_rng(1).integers(0, shape[1], shape[0])
    tanh = np.tanh(x.astype(np.float64) / _SOFTCAP)
    log_p = exact_log_softmax(_SOFTCAP * tanh, -1)
    expected = np.exp(log_p) * (1 + 2 * _Z_LOSS * (_SOFTCAP * tanh - log_p))
    expected[np.arange(len(x)), labels] -= 1
    problem = Problem(expected * (1 - tanh**2) / len(x), out, x, labels[:, None])
    options: dict[str, Any] = {"softcap": _SOFTCAP, "z_loss": _Z_LOSS, "out": out}
    problem.add_function(lambda: prim.cross_entropy_with_grad(x, labels, **options)[1])
    _add_peers(problem, _capped)
    return problem


def _through_softmax(log_q: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    q = np.exp(log_q)
    return q * (slopes - (q * slopes).sum(-1, keepdims=True))


def entropy(data_type: str, shape: Shape) -> Problem:
    x = normal(shape, data_type)
    out = empty(shape, data_type)
    log_p = exact_log_softmax(x, -1)
    problem = Problem(_through_softmax(log_p, -log_p), out, x)
    desc = prim.Entropy(prim.MemoryDesc.of(x), diff_src="any")
    problem.add_prim(desc, src=x, dst=empty(shape[:1], "f32"), diff_src=out)
    _add_peers(problem, _entropy)
    return problem


def divergence(data_type: str, shape: Shape, kind: str) -> Problem:
    x = normal(shape, data_type)
    target = normal(shape, data_type, 1)
    out = empty(shape, data_type)
    log_q = exact_log_softmax(x, -1)
    log_p = exact_log_softmax(target, -1)
    if kind == "kl":
        expected = np.exp(log_q) - np.exp(log_p)
    else:
        expected = _through_softmax(log_q, (log_q - np.logaddexp(log_p, log_q)) / 2)
    problem = Problem(expected / len(x), out, x, target)
    problem.add_function(lambda: prim.divergence_with_grad(x, target, kind=kind, out=out)[1])
    _add_peers(problem, _kl if kind == "kl" else _js)
    return problem
