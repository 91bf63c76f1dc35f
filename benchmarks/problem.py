"""A case's data, its float64 answer, and a way for each library to compute it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import prim
from benchmarks import peers

Shape = tuple[int, ...]
Run = Callable[[], Any]

_TOLERANCES = {1: 1e-3, 2: 2e-2, 4: 1e-4, 8: 1e-12}
_PEER_SLACK = 8  # PyTorch rounds intermediate results to bf16, and oneDNN does not divide


class Problem:
    """Contenders either fill `out` or return their result."""

    def __init__(self, expected: np.ndarray, out: np.ndarray, *inputs: np.ndarray) -> None:
        self.expected = expected
        self.out = out
        self.inputs = inputs
        self.nbytes = sum(array.nbytes for array in (out, *inputs))
        self.contenders: dict[str, Run] = {}
        self.timed = self.contenders
        """What is timed, if that differs from what can be checked."""
        self.is_exact = False
        self.flops = 0

    def add(self, name: str, make: Callable[[Any], Run]) -> None:
        """`make` gets the peer's library. It may raise NotImplementedError."""
        if (library := peers.library(name)) is not None:
            with contextlib.suppress(NotImplementedError):
                self.contenders[name] = make(library)

    def add_compilers(self, in_torch: Callable[..., Any], in_jax: Callable[..., Any]) -> None:
        """Each function gets its library, and then the inputs."""
        arrays = self.out, *self.inputs
        self.add("torch.compile", lambda t: peers.compiled(functools.partial(in_torch, t), *arrays))
        self.add("XLA", lambda jax: peers.jitted(functools.partial(in_jax, jax), *arrays))

    def add_prim(self, desc: Any, impl: str = "simd", **arguments: Any) -> None:
        if not peers.guest:
            pd = prim.Engine().primitive_desc(desc, impl=impl)
            self.contenders["prim"] = prim.Primitive(pd).bind(**arguments).execute

    def add_function(self, run: Run) -> None:
        if not peers.guest:
            self.contenders["prim"] = run

    def check(self) -> None:
        """Raise if a contender's result is wrong."""
        for name, run in self.contenders.items():
            self.out[...] = 0 if self.out.dtype.kind in "iu" else np.nan
            result = run()
            if hasattr(result, "detach"):
                result = result.detach().double()
            result = np.asarray(result if hasattr(result, "shape") else self.out)
            error = np.abs(result.astype(np.float64) - self.expected).max()
            tolerance = _TOLERANCES[self.out.itemsize] * (1 if name == "prim" else _PEER_SLACK)
            if not error <= (0 if self.is_exact else tolerance * np.abs(self.expected).max()):
                raise AssertionError(f"{name} is off by {error}")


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
