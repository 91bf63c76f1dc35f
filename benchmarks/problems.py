"""The built-in ops' problems."""

import functools
import importlib
import operator
from typing import Any

import numpy as np

import prim
import prim.interop.scipy
from benchmarks.peers import jitted_gradient, onnx_node, tensor
from benchmarks.problem import Problem, Run, Shape, empty, exact_log_softmax, filled, normal

_ONNX_OPS = {"softmax": "Softmax", "log_softmax": "LogSoftmax"}


def _scipy(name: str, x: np.ndarray, axis: int) -> Run:
    if x.dtype.itemsize == 2:
        raise NotImplementedError
    return functools.partial(getattr(importlib.import_module("scipy.special"), name), x, axis)


def softmax(
    data_type: str,
    shape: Shape,
    axis: int = -1,
    algorithm: str = "softmax",
    half_masked: bool = False,
    impl: str = "simd",
    through_function: bool = False,
) -> Problem:
    x = normal(shape, data_type)
    out = empty(shape, data_type)
    if half_masked:
        x[..., 1::2] = -np.inf
    expected = exact_log_softmax(x, axis)
    problem = Problem(np.exp(expected) if algorithm == "softmax" else expected, out, x)
    desc = prim.SoftmaxForward(prim.MemoryDesc.of(x), axis=axis, algorithm=algorithm)
    problem.add_prim(desc, impl, src=x, dst=out)
    if through_function:
        problem.add_function(functools.partial(prim.softmax, x, axis, out=out))

    def in_torch(torch: Any) -> Run:
        return functools.partial(getattr(torch, algorithm), tensor(x), axis, out=tensor(out))

    problem.add("PyTorch", in_torch)
    problem.add("oneDNN", lambda onednn: onednn.softmax(x, out, axis, algorithm))
    if impl == "simd":
        problem.add("SciPy", lambda _: _scipy(algorithm, x, axis))
        problem.add("ONNX Runtime", lambda _: onnx_node(_ONNX_OPS[algorithm], out, x, axis=axis))
        problem.add_compilers(
            lambda torch, x: getattr(torch, algorithm)(x, axis),
            lambda jax, x: getattr(jax.nn, algorithm)(_widened(x), axis),
        )
    return problem


def _widened(x: Any) -> Any:
    """XLA would otherwise do a bf16 softmax's arithmetic in bf16."""
    return x.astype("float32") if x.dtype.itemsize == 2 else x


def logsumexp(data_type: str, shape: Shape, axis: int = -1) -> Problem:
    x = normal(shape, data_type)
    expected = (x.astype(np.float64) - exact_log_softmax(x, axis)).max(axis, keepdims=True)
    out = empty(expected.shape, "f64" if data_type == "f64" else "f32")
    problem = Problem(expected, out, x)
    problem.add_prim(prim.LogSumExp(prim.MemoryDesc.of(x), axis=axis), src=x, dst=out)

    def in_torch(torch: Any, x: Any) -> Any:
        return torch.logsumexp(x.float() if x.itemsize == 2 else x, axis, keepdim=True)

    problem.add("PyTorch", lambda torch: functools.partial(in_torch, torch, tensor(x)))
    problem.add_compilers(
        in_torch, lambda jax, x: jax.nn.logsumexp(_widened(x), axis, keepdims=True)
    )
    return problem


def weighted_logsumexp(data_type: str, shape: Shape, axis: int = -1) -> Problem:
    """`prim.interop.scipy` beside SciPy, with a weight for each element."""
    a = normal(shape, data_type)
    b = np.abs(normal(shape, data_type, 1))
    expected = np.log((b * np.exp(a.astype(np.float64))).sum(axis))
    problem = Problem(expected, empty(expected.shape, data_type), a, b)
    problem.add_function(lambda: prim.interop.scipy.logsumexp(a, axis, b))
    problem.add("SciPy", lambda _: functools.partial(_scipy("logsumexp", a, axis), b))
    return problem


def backward(data_type: str, shape: Shape, axis: int = -1) -> Problem:
    y = filled(np.exp(exact_log_softmax(normal(shape, data_type), axis)), data_type)
    gradient = normal(shape, data_type, 1)
    out = empty(shape, data_type)

    def formula(y: Any, gradient: Any) -> Any:
        return y * (gradient - (gradient * y).sum(axis=axis, keepdims=True))

    problem = Problem(formula(y.astype(np.float64), gradient.astype(np.float64)), out, y, gradient)
    desc = prim.SoftmaxBackward(prim.MemoryDesc.of(y), axis=axis)
    problem.add_prim(desc, dst=y, diff_dst=gradient, diff_src=out)

    def in_torch(torch: Any) -> Run:
        arguments = tensor(gradient), tensor(y), axis, tensor(y).dtype
        backward = torch.ops.aten._softmax_backward_data.out
        return functools.partial(backward, *arguments, grad_input=tensor(out))

    problem.add("PyTorch", in_torch)
    problem.add("oneDNN", lambda onednn: onednn.softmax_backward(y, gradient, out, axis))
    problem.add_compilers(
        lambda _, y, gradient: formula(y.float(), gradient.float()),
        lambda _, y, gradient: formula(_widened(y), _widened(gradient)),
    )
    return problem


def masked_softmax(data_type: str, shape: Shape) -> Problem:
    """Temperature 8, the last eighth of the keys padded out, and a causal mask."""
    x = normal(shape, data_type)
    rows, cols = shape[-2:]
    keys = np.arange(cols) < cols - cols // 8
    # The peers get the quickest plain form: the two masks merged beforehand.
    bias = filled(np.where(keys & np.tri(rows, cols, cols - rows, bool), 0, -np.inf), data_type)
    z = x.astype(np.float64) / 8 + bias.astype(np.float64)
    problem = Problem(np.exp(exact_log_softmax(z, -1)), empty(shape, data_type), x, bias)
    problem.add_function(lambda: prim.softmax(x, temperature=8.0, mask=keys, causal=True))

    def in_torch(torch: Any) -> Run:
        scores, added = map(tensor, (x, bias))
        return lambda: torch.softmax((scores / 8).add_(added), -1)

    problem.add("PyTorch", in_torch)
    problem.add_compilers(
        lambda torch, x, bias: torch.softmax(x / 8 + bias, -1),
        lambda jax, x, bias: jax.nn.softmax(_widened(x) / 8 + bias),
    )
    return problem


def loss(data_type: str, shape: Shape, axis: int = -1) -> Problem:
    """The mean loss and its gradient. The gradient is what is checked."""
    x = normal(shape, data_type)
    out = empty(shape, data_type)
    labels = np.random.default_rng(1).integers(0, shape[axis], tuple(np.delete(shape, axis)))
    expected = np.exp(exact_log_softmax(x, axis))
    index = np.expand_dims(labels, axis)
    np.put_along_axis(expected, index, np.take_along_axis(expected, index, axis) - 1, axis)
    problem = Problem(expected / labels.size, out, x, labels)
    problem.add_function(lambda: prim.cross_entropy_with_grad(x, labels, axis=axis, out=out)[1])

    def with_autograd(torch: Any, entropy: Any) -> Run:
        logits = tensor(x).requires_grad_()
        target = tensor(labels)
        return lambda: torch.autograd.grad(entropy(logits, target), logits)[0]

    def compiled(torch: Any) -> Run:
        torch.compiler.reset()
        return with_autograd(torch, torch.compile(torch.nn.functional.cross_entropy, dynamic=False))

    def in_jax(jax: Any) -> Run:
        def entropy(logits: Any, index: Any) -> Any:
            wide = _widened(logits)
            at_label = jax.numpy.take_along_axis(wide, index, axis).squeeze(axis)
            return (jax.nn.logsumexp(wide, axis) - at_label).mean()

        return jitted_gradient(entropy, out, x, index.astype(np.int32))

    problem.add("PyTorch", lambda torch: with_autograd(torch, torch.nn.functional.cross_entropy))
    problem.add("torch.compile", compiled)
    problem.add("XLA", in_jax)
    return problem


def scaled_sum(data_type: str, shape: Shape, count: int) -> Problem:
    sources = [normal(shape, data_type, seed) for seed in range(count)]
    scales = [(0.5, 2.0, -1.0, 0.25)[i % 4] for i in range(count)]
    out = empty(shape, data_type)

    def formula(arrays: Any) -> Any:
        terms = [scale * array for scale, array in zip(scales, arrays, strict=True)]
        return functools.reduce(operator.add, terms)

    problem = Problem(formula([x.astype(np.float64) for x in sources]), out, *sources)
    desc = prim.Sum([prim.MemoryDesc.of(out)] * count, scales=scales)
    problem.add_prim(desc, src=sources, dst=out)
    problem.add("oneDNN", lambda onednn: onednn.sum(sources, scales, out))
    problem.add_compilers(lambda _, *xs: formula(xs), lambda _, *xs: formula(map(_widened, xs)))
    return problem


def convert(data_types: str, shape: Shape) -> Problem:
    source, target = data_types.split(">")
    x = normal(shape, source)
    out = empty(shape, target)
    problem = Problem(x.astype(out.dtype).astype(np.float64), out, x)
    problem.is_exact = True
    problem.add_prim(prim.Reorder(*map(prim.MemoryDesc.of, (x, out))), src=x, dst=out)
    problem.add("oneDNN", lambda onednn: onednn.reorder(x, out))
    problem.add("PyTorch", lambda _: functools.partial(tensor(out).copy_, tensor(x)))
    problem.add_compilers(lambda _, x: x, lambda _, x: x)
    return problem


def transpose(data_type: str, shape: Shape, to: str) -> Problem:
    """From NCHW to NHWC, or back. `shape` is in the order NCHW."""
    order = (0, 2, 3, 1) if to == "nhwc" else (0, 3, 1, 2)
    x = normal(shape if to == "nhwc" else tuple(shape[dim] for dim in (0, 2, 3, 1)), data_type)
    view = x.transpose(order)
    out = empty(view.shape, data_type)
    problem = Problem(view.astype(np.float64), out, x)
    problem.is_exact = True
    problem.add_prim(prim.Reorder(*map(prim.MemoryDesc.of, (view, out))), src=view, dst=out)
    problem.add("oneDNN", lambda onednn: onednn.reorder(view, out))
    problem.add("PyTorch", lambda _: functools.partial(tensor(out).copy_, tensor(view)))
    problem.add("ONNX Runtime", lambda _: onnx_node("Transpose", out, x, perm=order))
    problem.add_compilers(lambda _, x: x.permute(order), lambda _, x: x.transpose(order))
    return problem


def copies(nbytes: int) -> list[Run]:
    """Ways to move `nbytes` of traffic, half read and half written. The fastest is the limit."""
    x, out = (filled(np.ones(nbytes // 8 + 1, np.float32), "f32") for _ in range(2))
    problem = Problem(x, out)
    problem.add_prim(prim.Reorder(*map(prim.MemoryDesc.of, (x, out))), src=x, dst=out)
    problem.add("PyTorch", lambda _: functools.partial(tensor(out).copy_, tensor(x)))
    return [*problem.contenders.values(), functools.partial(np.copyto, out, x)]
