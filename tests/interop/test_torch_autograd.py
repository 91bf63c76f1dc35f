"""Autograd sees what prim writes, and what watches a call sees its custom op."""

import math

import numpy as np
import pytest

import prim
from prim.functions import calls

torch = pytest.importorskip("torch")
F = torch.nn.functional
from torch.testing import assert_close  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from prim.interop import torch as P  # noqa: E402

TARGET = torch.tensor([0, 2, 1])


def leaf(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)


def bound(src, dst):
    pd = prim.Engine().primitive_desc(prim.SoftmaxForward(prim.MemoryDesc(src.shape, "f32")))
    context = prim.Primitive(pd).bind(src=src, dst=dst)
    context.execute()
    return context.execute


WRITES = {
    "softmax": lambda t: lambda: prim.softmax(t, out=t),
    "a view": lambda t: lambda: prim.softmax(np.ones(4, "f"), out=t[1]),
    "through a copy": lambda t: lambda: prim.convert(t[:2], "f32", out=t[1:]),
    "backward": lambda t: lambda: prim.softmax_backward(t, t, out=t),
    "loss": lambda t: lambda: prim.cross_entropy_with_grad(t, TARGET, out=t),
    "sum": lambda t: lambda: prim.scaled_sum([t, t], out=t),
    "rowwise": lambda t: lambda: prim.rowwise(lambda x: x + 1)(t, out=t),
    "a context": lambda t: bound(t, t),
    "a context on Memory": lambda t: bound(t, prim.Memory.wrap(t)),
    "write": lambda t: lambda: prim.Memory.wrap(t).write(1),
    "write to a buffer": lambda t: lambda: prim.Memory(prim.MemoryDesc((2,), "u8"), t).write(1),
}


@pytest.mark.parametrize("way", WRITES)
def test_every_write_bumps_the_version(best, way):
    x = leaf(3, 4).detach()
    write = WRITES[way](x)
    product = (leaf(3, 4) * x).sum()
    write()
    with pytest.raises(RuntimeError, match="inplace operation"):
        product.backward()


def test_a_repeated_call_into_a_tensor_takes_its_plan(monkeypatch):
    first = torch.ones(3, 4)
    prim.cross_entropy_with_grad(first, TARGET, out=first)
    monkeypatch.delattr(calls, "_CheckedCall")
    x, exact = leaf(3, 4).detach(), leaf(3, 4).double()
    _, gradient = prim.cross_entropy_with_grad(x, TARGET, out=x)
    assert gradient is x
    assert x._version == 1
    (expected,) = torch.autograd.grad(F.cross_entropy(exact, TARGET), exact)
    assert_close(x, expected.float())


def test_reading_leaves_a_tensor_as_it_was(best):
    x = torch.ones(3, 4)
    prim.softmax(x), P.softmax(x, 1), bound(x, torch.empty(3, 4))
    assert x._version == 0
    x.resize_(1000)


@pytest.mark.parametrize("view", [prim.Memory.numpy, prim.Memory.raw, np.asarray])
def test_a_view_keeps_the_tensor_from_being_resized(view):
    tensor = torch.ones(1000, dtype=torch.bfloat16)
    array = view(prim.Memory.wrap(tensor))
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(10**6)
    assert array.all()


def test_a_class_at_minus_infinity_in_the_target_too():
    x = torch.tensor([[0, math.log(3), -math.inf]], requires_grad=True)
    loss = P.cross_entropy(x, P.softmax(x, 1))
    loss.backward()
    assert_close(loss.item(), 0.5623, atol=1e-4, rtol=0)
    assert_close(x.grad, torch.tensor([[0.206, -0.206, 0]]), atol=1e-4, rtol=0)


def test_results_are_contiguous():
    x = leaf(2, 5, 7).transpose(1, 2)
    for ours, theirs in ((P.softmax, F.softmax), (P.log_softmax, F.log_softmax)):
        assert_close(ours(x, -1).view(14, 5), theirs(x, -1).view(14, 5))


def test_tensors_and_dtypes_as_options():
    temperature = torch.tensor(1.0)
    x = np.float32([1, 2, 3])
    prim.softmax(x, temperature=temperature)
    temperature.mul_(0.1)
    got = prim.softmax(x, temperature=temperature, dtype=torch.float64)
    assert_close(got, np.array([2.06e-9, 4.54e-5, 0.99995]), rtol=1e-3, atol=0)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add(str(op))
        return op(*args, **(kwargs or {}))


def test_only_a_watched_call_takes_the_custom_ops(simd):
    def step(x):
        return torch.autograd.grad(P.cross_entropy(P.softmax(x, -1), TARGET), x)

    with torch.profiler.profile() as profile:
        eagerly = [step(leaf(3, length)) for length in (50, 50, 51, 4)]
    assert not any("prim_dnn" in event.name for event in profile.events())
    with Recorder() as recorder:
        assert_close([step(leaf(3, length)) for length in (50, 50, 51, 4)], eagerly, rtol=0, atol=0)
    assert len([name for name in recorder.seen if name.startswith("prim_dnn")]) == 4
    x = leaf(3, 51)
    assert_close(eagerly[2], torch.autograd.grad(F.cross_entropy(F.softmax(x, -1), TARGET), x))


def test_a_repeated_call_still_looks_at_the_tensor():
    x = leaf(3, 4).detach()
    P.softmax(x, 1), P.cross_entropy(x, TARGET)
    shrunk = x.clone()
    shrunk.untyped_storage().resize_(8)
    for call, cause in (
        (lambda: P.softmax(shrunk, 1), "storage"),
        (lambda: P.cross_entropy(x, TARGET + 2), "row 1"),
    ):
        with pytest.raises(prim.InvalidArguments, match=cause):
            call()
    assert_close(P.softmax(torch._neg_view(x), 1), F.softmax(-x, 1))
    for _ in range(2):  # these labels are converted, so their own memory must not be used
        assert_close(P.cross_entropy(x, TARGET.short()), F.cross_entropy(x, TARGET))


def test_export_keeps_the_custom_op():
    class Model(torch.nn.Module):
        def forward(self, x):
            return P.softmax(x, 1)

    exported = torch.export.export(Model(), (torch.ones(3, 4),))
    assert "prim_dnn.softmax" in str(exported.graph)
    assert_close(exported.module()(leaf(3, 4)), F.softmax(leaf(3, 4), 1))
