"""RMS norm and layer norm, written in NumPy for one row and run as fused primitives."""

import timeit
from typing import Any

import numpy as np

import prim


@prim.rowwise
def rms_norm(x: Any, weight: Any, *, eps: float = 1e-6) -> Any:
    return x / np.sqrt((x * x).mean() + eps) * weight


@prim.rowwise
def layer_norm(x: Any, weight: Any, bias: Any, *, eps: float = 1e-5) -> Any:
    centred = x - x.mean()
    return centred / np.sqrt((centred * centred).mean() + eps) * weight + bias


def numpy_rms_norm(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def numpy_layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * weight + bias


def compare(fused: Any, plain: Any, *tensors: np.ndarray) -> None:
    difference = np.abs(fused(*tensors) - plain(*tensors)).max()
    ours = min(timeit.repeat(lambda: fused(*tensors), number=10))
    theirs = min(timeit.repeat(lambda: plain(*tensors), number=10))
    print(f"{fused.__name__}: {theirs / ours:.1f}x NumPy, difference {difference:.1e}")


def main() -> None:
    rng = np.random.default_rng(0)
    hidden = rng.standard_normal((4, 128, 768), np.float32)
    weight, bias = rng.standard_normal((2, 768), np.float32)
    compare(rms_norm, numpy_rms_norm, hidden, weight)
    compare(layer_norm, numpy_layer_norm, hidden, weight, bias)


if __name__ == "__main__":
    main()
