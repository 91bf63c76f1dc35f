"""prim.interop.torch beside torch.nn.functional: time, memory, and sharing the threads."""

import ctypes
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.timing import take_turns
from prim.interop import torch as prim_torch

ROWS = 2048
FEATURES = 768
CLASSES = 50257


def extra_peak_megabytes(run: Callable[[], Any]) -> float:
    def kilobytes(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would be used unseen
    Path("/proc/self/clear_refs").write_text("5")  # Linux: reset the high-water mark
    before = kilobytes("VmRSS")
    run()
    return (kilobytes("VmHWM") - before) * 1024 / 1e6


def _gradients(loss: Callable[..., Any], *tensors: Any) -> Callable[[], Any]:
    return lambda: torch.autograd.grad(loss(*tensors), [t for t in tensors if t.requires_grad])


def compared(figures: dict[str, float], unit: str, scale: float = 1) -> str:
    ours = figures["prim"]
    others = [
        f"{who}: {theirs * scale:.0f} {unit}, {theirs / ours:.2f}x"
        for who, theirs in figures.items()
        if who != "prim"
    ]
    return f"{ours * scale:.0f} {unit} ({'; '.join(others)})"


def _checked(runs: dict[str, Callable[[], Any]], **tolerances: float) -> dict[str, float]:
    expected = runs["prim"]()
    for run in runs.values():
        torch.testing.assert_close(run(), expected, **tolerances)
    return take_turns(runs)


def lines() -> Iterator[tuple[str, str]]:
    torch.manual_seed(0)
    target = torch.randint(CLASSES, (ROWS,))
    yield from _loss_lines(target)
    yield from _linear_lines(target)
    yield from _attention_lines()
    yield from _thread_lines()


def _loss_lines(target: Any) -> Iterator[tuple[str, str]]:
    for dtype, name in ((torch.float32, "f32"), (torch.bfloat16, "bf16")):
        logits = (3 * torch.randn(ROWS, CLASSES)).to(dtype).requires_grad_()
        losses = {"prim": prim_torch.cross_entropy, "PyTorch": F.cross_entropy}
        runs = {who: _gradients(loss, logits, target) for who, loss in losses.items()}
        case = f"`cross_entropy` and backward, {ROWS}x{CLASSES} {name}"
        yield case, compared(_checked(runs, rtol=0.1, atol=1e-6), "ms", 1e3)


def _linear_lines(target: Any) -> Iterator[tuple[str, str]]:
    x = torch.randn(ROWS, FEATURES, requires_grad=True)
    weight = (torch.randn(CLASSES, FEATURES) / 10).requires_grad_()
    chunked = torch.nn.LinearCrossEntropyOptions()
    losses = {
        "prim": prim_torch.linear_cross_entropy,
        "PyTorch": F.linear_cross_entropy,
        "its chunked mode": functools.partial(F.linear_cross_entropy, options=chunked),
    }
    runs = {who: _gradients(loss, x, weight, target) for who, loss in losses.items()}
    case = f"`linear_cross_entropy` and backward, {FEATURES} features"
    yield f"{case}: time", compared(_checked(runs, rtol=1e-3, atol=1e-6), "ms", 1e3)
    if Path("/proc/self/clear_refs").exists():
        peaks = {who: extra_peak_megabytes(run) for who, run in runs.items()}
        yield f"{case}: extra peak memory", compared(peaks, "MB")

    def by_hand(x: Any, weight: Any, labels: Any) -> Any:
        return losses["prim"](x[labels >= 0], weight, labels[labels >= 0])

    labels = target.masked_fill(torch.arange(ROWS) % 4 > 0, -100)
    ways = {"prim": losses["prim"], "filtered by hand": by_hand}
    runs = {who: _gradients(loss, x, weight, labels) for who, loss in ways.items()}
    yield f"{case}: 75% ignored", compared(_checked(runs, rtol=1e-3, atol=1e-6), "ms", 1e3)


def _attention_lines() -> Iterator[tuple[str, str]]:
    if not Path("/proc/self/clear_refs").exists():
        return
    tensors = [torch.randn(1, 4, 8192, 64, requires_grad=True) for _ in range(3)]

    def step(module: Any) -> Callable[[], Any]:
        attend = functools.partial(
            module.scaled_dot_product_attention, dropout_p=0.1, is_causal=True
        )
        return _gradients(lambda *given: attend(*given).square().sum(), *tensors)

    step(prim_torch)()  # or the compiler's memory would count
    peaks = {"prim": extra_peak_megabytes(step(prim_torch))}
    peaks["PyTorch"] = extra_peak_megabytes(step(F))
    case = "causal attention with dropout, and backward, 1x4x8192x64: extra peak memory"
    yield case, compared(peaks, "MB")


def _thread_lines() -> Iterator[tuple[str, str]]:
    a = torch.randn(256, 256)
    scores = torch.randn(512, 1000)
    theirs = functools.partial(torch.mm, a, a)
    ours = functools.partial(prim_torch.softmax, scores, 1)
    seconds = take_turns({"mm": theirs, "softmax": ours, "both": lambda: (theirs(), ours())})
    apart = seconds["mm"] + seconds["softmax"]
    measured = f"{seconds['both'] * 1e6:.0f} us (each alone, added up: {apart * 1e6:.0f} us)"
    yield "`torch.mm` and prim's softmax in turn", measured
