"""For each op: the data, the float64 answer, and a way for each library to compute it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import prim
from benchmarks.peers import onednn, special, tensor, torch

Shape = tuple[int, ...]


class Problem:
    """Contenders either fill `out` or return their result."""

    def __init__(self, expected: np.ndarray, out: np.ndarray, *inputs: np.ndarray) -> None:
        self.expected = expected
        self.out = out
        self.nbytes = sum(array.nbytes for array in (out, *inputs))
        self.contenders: dict[str, Callable[[], Any]] = {}
        self.is_exact = False

    def add(self, name: str, library: object, make: Callable[[], Callable[[], Any]]) -> None:
        if library is not None:
            with contextlib.suppress(NotImplementedError):
                self.contenders[name] = make()

    def add_prim(self, desc: Any, **arguments: Any) -> None:
        pd = prim.Engine().primitive_desc(desc, impl="simd")
        self.contenders["prim"] = prim.Primitive(pd).bind(**arguments).execute


def empty(shape: Shape, data_type: str) -> np.ndarray:
    return prim.Memory(prim.MemoryDesc(shape, data_type)).numpy()


def filled(values: np.ndarray, data_type: str) -> np.ndarray:
    array = empty(values.shape, data_type)
    array[...] = values
    return array


def normal(shape: Shape, data_type: str, seed: int = 0) -> np.ndarray:
    return filled(3 * np.random.default_rng(seed).standard_normal(shape, np.float32), data_type)


def exact_log_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    shifted = x.astype(np.float64)
    shifted -= shifted.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax(
    data_type: str, shape: Shape, axis: int = -1, algorithm: str = "softmax", masked: bool = False
) -> Problem:
    x = normal(shape, data_type)
    out = empty(shape, data_type)
    if masked:
        x[..., 1::2] = -np.inf
    expected = exact_log_softmax(x, axis)
    problem = Problem(np.exp(expected) if algorithm == "softmax" else expected, out, x)
    desc = prim.SoftmaxForward(prim.MemoryDesc.of(x), axis=axis, algorithm=algorithm)
    problem.add_prim(desc, src=x, dst=out)
    if data_type != "f64":
        problem.add("oneDNN", onednn, lambda: onednn.softmax(x, out, axis, algorithm))
        problem.add(
            "PyTorch",
            torch,
            lambda: functools.partial(getattr(torch, algorithm), tensor(x), axis, out=tensor(out)),
        )
    else:  # SciPy allocates its result, so prim does too
        problem.contenders["prim"] = functools.partial(getattr(prim, algorithm), x, axis)
    if data_type != "bf16":
        problem.add(
            "SciPy", special, lambda: functools.partial(getattr(special, algorithm), x, axis)
        )
    return problem


log_softmax = functools.partial(softmax, algorithm="log_softmax")


def backward(data_type: str, shape: Shape, axis: int = -1) -> Problem:
    y = filled(np.exp(exact_log_softmax(normal(shape, data_type), axis)), data_type)
    gradient = normal(shape, data_type, 1)
    out = empty(shape, data_type)
    y64 = y.astype(np.float64)
    g64 = gradient.astype(np.float64)
    problem = Problem(y64 * (g64 - (g64 * y64).sum(axis, keepdims=True)), out, y, gradient)
    desc = prim.SoftmaxBackward(prim.MemoryDesc.of(y), axis=axis)
    problem.add_prim(desc, dst=y, diff_dst=gradient, diff_src=out)
    problem.add("oneDNN", onednn, lambda: onednn.softmax_backward(y, gradient, out, axis))

    def with_torch() -> Callable[[], Any]:
        arguments = tensor(gradient), tensor(y), axis, tensor(y).dtype
        return functools.partial(torch._softmax_backward_data, *arguments, grad_input=tensor(out))

    problem.add("PyTorch", torch, with_torch)
    return problem


def attention(data_type: str, shape: Shape) -> Problem:
    """Temperature 8, the last eighth of the keys padded out, and a causal mask."""
    x = normal(shape, data_type)
    (rows, cols) = shape[-2:]
    keys = np.arange(cols) < cols - cols // 8
    causal = np.tri(rows, cols, cols - rows, dtype=bool)
    z = np.where(keys & causal, x.astype(np.float64) / 8, -np.inf)
    problem = Problem(np.exp(exact_log_softmax(z, -1)), empty(shape, data_type), x)
    problem.contenders["prim"] = lambda: prim.softmax(x, temperature=8.0, mask=keys, causal=True)

    def with_torch() -> Callable[[], Any]:
        # The quickest plain form: the two masks merged beforehand, and added in place.
        scores = tensor(x)
        bias = tensor(filled(np.where(keys & causal, 0, -np.inf), data_type))
        return lambda: torch.softmax((scores / 8).add_(bias), -1)

    problem.add("PyTorch", torch, with_torch)
    return problem


def loss(data_type: str, shape: Shape, axis: int = -1) -> Problem:
    x = normal(shape, data_type)
    rows = tuple(np.delete(shape, axis))
    labels = np.random.default_rng(1).integers(0, shape[axis], rows)
    expected = np.exp(exact_log_softmax(x, axis))
    index = np.expand_dims(labels, axis)
    np.put_along_axis(expected, index, np.take_along_axis(expected, index, axis) - 1, axis)
    problem = Problem(expected / labels.size, empty(shape, data_type), x)
    problem.contenders["prim"] = lambda: prim.cross_entropy_with_grad(x, labels, axis=axis)[1]

    def with_torch() -> Callable[[], Any]:
        logits = tensor(x).requires_grad_()
        target = tensor(labels)
        entropy = torch.nn.functional.cross_entropy
        return lambda: torch.autograd.grad(entropy(logits, target), logits)[0]

    problem.add("PyTorch", torch, with_torch)
    return problem


def scaled_sum(data_type: str, size: int, count: int) -> Problem:
    sources = [normal((size,), data_type, seed) for seed in range(count)]
    scales = [(0.5, 2.0, -1.0, 0.25)[i % 4] for i in range(count)]
    out = empty((size,), data_type)
    expected = sum(scale * x.astype(np.float64) for scale, x in zip(scales, sources, strict=True))
    problem = Problem(np.asarray(expected), out, *sources)
    desc = prim.Sum([prim.MemoryDesc.of(out)] * count, scales=scales)
    problem.add_prim(desc, src=sources, dst=out)
    problem.add("oneDNN", onednn, lambda: onednn.sum(sources, scales, out))

    def with_torch() -> Callable[[], Any]:
        total = tensor(out)
        (first, *others) = map(tensor, sources)

        def run() -> None:
            torch.mul(first, scales[0], out=total)
            for scale, source in zip(scales[1:], others, strict=True):
                total.add_(source, alpha=scale)

        return run

    problem.add("PyTorch", torch, with_torch)
    return problem


def convert(data_types: str, size: int) -> Problem:
    source, target = data_types.split(">")
    x = normal((size,), source)
    out = empty((size,), target)
    problem = Problem(x.astype(out.dtype).astype(np.float64), out, x)
    problem.is_exact = True
    problem.add_prim(prim.Reorder(*map(prim.MemoryDesc.of, (x, out))), src=x, dst=out)
    problem.add("oneDNN", onednn, lambda: onednn.reorder(x, out))
    problem.add("PyTorch", torch, lambda: functools.partial(tensor(out).copy_, tensor(x)))
    problem.contenders["NumPy"] = functools.partial(np.copyto, out, x, "unsafe")
    return problem


def copies(nbytes: int) -> list[Callable[[], Any]]:
    """Ways to move `nbytes` of traffic, half read and half written. The fastest is the limit."""
    x, out = (filled(np.ones(nbytes // 8 + 1, np.float32), "f32") for _ in range(2))
    problem = Problem(x, out)
    problem.add_prim(prim.Reorder(*map(prim.MemoryDesc.of, (x, out))), src=x, dst=out)
    problem.add("PyTorch", torch, lambda: functools.partial(tensor(out).copy_, tensor(x)))
    return [*problem.contenders.values(), functools.partial(np.copyto, out, x)]
