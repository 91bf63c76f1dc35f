"""The example plugins: a softmax beside the built-in one, and a new op beside the usual recipes."""

import contextlib
import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import prim
from benchmarks.problem import empty, normal
from benchmarks.timing import take_turns

_EXAMPLES = Path(__file__).parent.parent / "examples"
_SOFTMAX_CASES = ((256, 1000), 1), ((4096, 10), 1), ((8, 32000), 1), ((64, 4096), 0)
_GRAPHS = (2_700, 5, 8), (100_000, 10, 1), (100_000, 10, 4), (10_000, 100, 8)
"""The nodes, the mean number of edges into one, and the heads."""


def _example(folder: str, module: str) -> Any:
    sys.path.append(str(_EXAMPLES / folder))
    return importlib.import_module(module)


def lines() -> Iterator[tuple[str, str]]:
    yield from softmax_lines()
    for nodes, degree, heads in _GRAPHS:
        case = f"{nodes} nodes with {degree} edges on average, heads: {heads}"
        forward, both = segment_runs(nodes, degree, heads)
        yield f"segment softmax, {case}", _beside_the_others(take_turns(forward))
        yield "the same and backward, through PyTorch", _beside_the_others(take_turns(both))


def _beside_the_others(seconds: dict[str, float]) -> str:
    ours = seconds.pop("prim")
    others = [f"{who}: {s * 1e6:.0f} us, {s / ours:.2f}x" for who, s in seconds.items()]
    return f"{ours * 1e6:.0f} us ({'; '.join(others)})"


def _beside_the_built_in(plugin: float, built_in: float) -> str:
    return f"{plugin * 1e6:.1f} us ({plugin / built_in:.2f} times the built-in one's time)"


def softmax_lines() -> Iterator[tuple[str, str]]:
    plugin = _example("plugin", "prim_example").RowSoftmax
    for data_type, (shape, axis) in itertools.product(("f32", "bf16"), _SOFTMAX_CASES):
        x = normal(shape, data_type)
        out = empty(shape, data_type)  # the same for both, since its address changes the time
        with _registered(plugin):
            runs = {who: _bound(who, x, out, axis) for who in (plugin.name, "simd")}
        case = f"a plugin's softmax, {shape[0]}x{shape[1]} {data_type}, axis {axis}"
        yield case, _beside_the_built_in(*take_turns(runs).values())

    batches = [normal((rows, 32), "f32") for rows in range(100, 400)]

    def calls() -> None:
        for batch in batches:
            prim.softmax(batch)

    def seconds() -> float:
        return take_turns({"calls": calls})["calls"] / len(batches)

    own, built_in = [], []
    for _ in range(3):  # dispatch has one order at a time, so these turns are long
        built_in.append(seconds())
        with _registered(plugin):
            own.append(seconds())
    case = "`prim.softmax` on that plugin, 100-400 rows of 32, another shape in each call"
    yield case, _beside_the_built_in(min(own), min(built_in))


@contextlib.contextmanager
def _registered(plugin: Any) -> Iterator[None]:
    prim.register(plugin)
    try:
        yield
    finally:
        prim.unregister(plugin)


def _bound(impl: str, x: np.ndarray, out: np.ndarray, axis: int) -> Callable[[], None]:
    out.fill(0)
    desc = prim.SoftmaxForward(prim.MemoryDesc.of(x), axis=axis)
    context = prim.Primitive(prim.Engine().primitive_desc(desc, impl=impl)).bind(src=x, dst=out)
    context.execute()
    exponentials = np.exp(x.astype(np.float64))
    expected = exponentials / exponentials.sum(axis, keepdims=True)
    np.testing.assert_allclose(out.astype(float), expected, 1e-5 if x.itemsize == 4 else 1e-2)
    return context.execute


def _with_reduceat(x: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    exponentials = np.exp(x - np.repeat(np.maximum.reduceat(x, starts), counts, axis=0))
    return exponentials / np.repeat(np.add.reduceat(exponentials, starts), counts, axis=0)


def _with_scatter(x: Any, targets: Any, nodes: int) -> Any:
    """`targets` has each edge's node."""
    index = targets[:, None].expand_as(x)
    zeros = x.new_zeros(nodes, x.shape[1])
    largest = zeros.scatter_reduce(0, index, x.detach(), "amax", include_self=False)
    exponentials = (x - largest.index_select(0, targets)).exp()
    return exponentials / zeros.scatter_add(0, index, exponentials).index_select(0, targets)


def segment_runs(nodes: int, degree: int, heads: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The contenders for the forward pass, and for both. All have been checked against float64."""
    import torch

    on_arrays = _example("segment_softmax", "prim_segments").segment_softmax
    on_tensors = _example("segment_softmax", "prim_segments.torch").segment_softmax
    counts = np.random.default_rng(0).geometric(1 / degree, nodes)
    offsets = np.concatenate([[0], counts.cumsum()])
    x, grad = (normal((offsets[-1], heads), "f32", seed) for seed in (1, 2))
    targets = torch.from_numpy(np.repeat(np.arange(nodes), counts))
    scatter = functools.partial(_with_scatter, targets=targets, nodes=nodes)
    forward = {
        "prim": functools.partial(on_arrays, x, offsets),
        "NumPy's `reduceat`": functools.partial(_with_reduceat, x, offsets[:-1], counts),
        "PyTorch's scatter": functools.partial(scatter, torch.from_numpy(x)),
    }
    expected = _with_reduceat(x.astype(np.float64), offsets[:-1], counts)
    for run in forward.values():
        np.testing.assert_allclose(run(), expected, 1e-4)

    def step(softmax: Callable[[Any], Any], scores: Any) -> Any:
        return torch.autograd.grad(softmax(scores), scores, torch.from_numpy(grad))[0]

    scores = torch.from_numpy(x).requires_grad_()
    ours = functools.partial(on_tensors, offsets=torch.from_numpy(offsets))
    both = {
        "prim": functools.partial(step, ours, scores),
        "PyTorch's scatter": functools.partial(step, scatter, scores),
    }
    exact = step(scatter, scores.detach().double().requires_grad_())
    for run in both.values():
        np.testing.assert_allclose(run(), exact, atol=1e-4)
    return forward, both
