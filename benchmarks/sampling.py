"""Top-p sampling, beside Transformers' warpers and a window of the largest logits."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

import prim
from benchmarks.timing import take_turns

_TEMPERATURE = 0.8
_TOP_P = 0.9
_WINDOW = 1024
_SPREADS = {"peaked": 4.0, "flat": 1.0}
_WARPERS = TemperatureLogitsWarper(_TEMPERATURE), TopPLogitsWarper(_TOP_P)


def _warped(scores: torch.Tensor) -> torch.Tensor:
    for warper in _WARPERS:
        scores = warper(None, scores)
    return scores


def _with_warpers(scores: torch.Tensor) -> torch.Tensor:
    return torch.multinomial(_warped(scores).softmax(-1), 1)


def _with_window(scores: torch.Tensor) -> torch.Tensor:
    """Right only while the nucleus fits in the window."""
    top = (scores / _TEMPERATURE).softmax(-1).topk(_WINDOW)
    kept = top.values * (top.values.cumsum(-1) - top.values < _TOP_P)
    return top.indices.gather(-1, torch.multinomial(kept, 1))


def _measure(x: np.ndarray) -> str:
    scores = torch.from_numpy(x)
    filtered = prim.filter_logits(x, temperature=_TEMPERATURE, top_p=_TOP_P)
    kept = np.isfinite(filtered).sum(-1)
    np.testing.assert_allclose(kept, _warped(scores.double()).isfinite().sum(-1), atol=3)
    rng = np.random.default_rng(0)
    seconds = take_turns(
        {
            "prim": lambda: prim.sample(x, temperature=_TEMPERATURE, top_p=_TOP_P, rng=rng),
            "softmax": lambda: prim.softmax(x, out=filtered),
            "warpers": lambda: _with_warpers(scores),
            "window": lambda: _with_window(scores),
        }
    )
    ours = seconds["prim"]
    caveat = ", whose window is too small" if kept.max() > _WINDOW else ""
    return (
        f"{ours * 1e6:.0f} us, {ours / seconds['softmax']:.1f} times a softmax's time "
        f"(Transformers: {seconds['warpers'] / ours:.0f}x; "
        f"`torch.topk`{caveat}: {seconds['window'] / ours:.1f}x)"
    )


def lines() -> Iterator[tuple[str, str]]:
    for kind, rows, length in itertools.product(_SPREADS, (1, 16), (32000, 151936, 256000)):
        x = np.random.default_rng(0).normal(0, _SPREADS[kind], (rows, length))
        yield f"{rows}x{length}, {kind}", _measure(x.astype(np.float32))
