"""prim.interop.torch beside torch.nn.functional where the call's own cost counts."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.report import microseconds
from benchmarks.timing import take_turns
from prim.interop import torch as prim_torch


def _with_backward(function: Callable[..., Any], x: Any, second: Any) -> Callable[[], Any]:
    leaf = x.clone().requires_grad_()
    incoming = torch.rand_like(function(x, second))
    return lambda: torch.autograd.grad(function(leaf, second), leaf, incoming)


def _compared(runs: dict[str, Callable[[], Any]]) -> str:
    torch.testing.assert_close(runs["prim"](), runs["PyTorch"]())
    seconds = take_turns(runs)
    ours = seconds["prim"]
    theirs = seconds["PyTorch"]
    return f"{microseconds(ours)} us (PyTorch: {microseconds(theirs)} us; {theirs / ours:.2f}x)"


def lines() -> Iterator[tuple[str, str]]:
    for rows, classes in ((32, 10), (100, 1200)):
        x = 3 * torch.randn(rows, classes)
        for name, second in (("softmax", -1), ("cross_entropy", torch.randint(classes, (rows,)))):
            functions = {"prim": getattr(prim_torch, name), "PyTorch": getattr(F, name)}
            for how, make in (("", functools.partial), (" and backward", _with_backward)):
                runs = {}
                for who, function in functions.items():
                    torch.manual_seed(0)
                    runs[who] = make(function, x, second)
                yield f"`{name}`{how}, {rows}x{classes}", _compared(runs)
    query, key, value = (torch.randn(1, 2, length, 16) for length in (1, 4, 4))
    runs = {
        who: functools.partial(module.scaled_dot_product_attention, query, key, value)
        for who, module in (("prim", prim_torch), ("PyTorch", F))
    }
    yield "`scaled_dot_product_attention` of one query, on 4 keys", _compared(runs)
