"""A plugin's op in PyTorch: the segment softmax, and an op with options and two outputs."""

import importlib
import itertools
from typing import Any

import attrs
import pytest
from helpers import slow

import prim

torch = pytest.importorskip("torch")
from prim.interop.torch import function  # noqa: E402

OFFSETS = torch.tensor([0, 3, 3, 4, 9])


def leaf(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, dtype=torch.float64, generator=generator).requires_grad_()


def by_segment(src, offsets):
    return torch.cat([src[a:b].softmax(0) for a, b in itertools.pairwise(offsets.tolist())])


@pytest.fixture
def segment_softmax(segments):
    return importlib.import_module("prim_segments.torch").segment_softmax


def assert_same_with_gradient(ours, theirs, x):
    results = [softmax(x) for softmax in (ours, theirs)]
    torch.testing.assert_close(*results)
    grad = leaf(*results[0].shape, seed=1).detach()
    torch.testing.assert_close(*[torch.autograd.grad(y, x, grad) for y in results])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda softmax: lambda x: softmax(x[0]),
        lambda softmax: lambda x: softmax(x[:, :, 0].T),
        torch.vmap,
        pytest.param(
            lambda softmax: torch.compile(lambda x: softmax(x[0]), backend="aot_eager"),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_segment_softmax(segment_softmax, wrap):
    ours = wrap(lambda x: segment_softmax(x, OFFSETS))
    theirs = wrap(lambda x: torch.cat([each.softmax(0) for each in x.split([3, 0, 1, 5])]))
    assert_same_with_gradient(ours, theirs, leaf(2, 9, 2))


def test_what_needs_a_formula_says_so(segment_softmax):
    x = leaf(9, 2)
    (grad,) = torch.autograd.grad(segment_softmax(x, OFFSETS)[0, 0], x, create_graph=True)
    with pytest.raises(prim.Unimplemented, match=r"segment_softmax_backward: .* `formula`"):
        grad.sum().backward()
    with pytest.raises(prim.InvalidArguments, match="offsets: expected a torch"):
        segment_softmax(x, [0, 9])
    with pytest.raises(prim.InvalidArguments, match="from 0 to 9"):
        segment_softmax(x, OFFSETS + 1)


class _Pd(prim.PrimitiveDesc):
    def declare(self):
        op = self.op_desc
        inputs = {name: getattr(op, name) for name in op.inputs}
        return inputs, dict.fromkeys(op.outputs, self.follow(None, op.a))


@attrs.frozen
class Pair(prim.OpDesc):
    kind, pd_class, inputs, outputs = "pair", _Pd, ("a", "b"), ("product", "square")
    a: Any
    b: Any
    gain: float = 1.0
    negate: bool = False


@attrs.frozen
class PairBackward(prim.OpDesc):
    kind, pd_class = "pair_backward", _Pd
    inputs, outputs = ("a", "b", "diff_product"), ("diff_a", "diff_b")
    a: Any
    b: Any
    diff_product: Any
    gain: float = 1.0
    negate: bool = False


def pair(a, b, gain, negate):
    return a * b * (-gain if negate else gain), a * a


def pair_backward(a, b, diff_product, gain, negate):
    scaled = diff_product * (-gain if negate else gain)
    return scaled * b, scaled * a


@pytest.fixture
def functions(register):
    """The two ops' functions of arrays, and the kinds of the ops that have run."""
    ran = []

    def function_of(desc, maths):
        class InNumPy(prim.Implementation):
            name, op, supports = "test:numpy", desc, {"f64", "gain", "negate"}

            def build(self):
                def run(ctx):
                    ran.append(desc.kind)
                    arrays = [ctx[name].numpy() for name in desc.inputs]
                    found = maths(*arrays, self.pd.op_desc.gain, self.pd.op_desc.negate)
                    for name, each in zip(desc.outputs, found, strict=True):
                        ctx[name].write(each)

                return run

        register(InNumPy)
        return prim.function(desc, inputs=desc.inputs, outputs=dict.fromkeys(desc.outputs, "a"))

    return function_of(Pair, pair), function_of(PairBackward, pair_backward), ran


def test_formulas_give_what_the_backward_op_does_not(functions):
    forward, backward, ran = functions
    op = function(forward, backward=function(backward, formula=pair_backward), formula=pair)
    inputs = leaf(3), leaf(3, seed=1)
    op(*inputs)[0].sum().backward()
    assert ran == ["pair", "pair_backward"]

    def with_options(a, b):
        return op(a, b, gain=3, negate=True)

    torch.testing.assert_close(with_options(*inputs), pair(*inputs, 3, True))
    assert torch.autograd.gradcheck(with_options, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda a, b: with_options(a, b)[0], inputs)


@pytest.mark.parametrize("compiles", [False, slow(True)])
def test_an_output_that_nothing_differentiates(functions, compiles):
    forward, backward, _ = functions
    op = function(forward, backward=function(backward))
    op = torch.compile(op, backend="aot_eager", fullgraph=True) if compiles else op
    a, b = leaf(3), leaf(3, seed=1)
    for gain in (2.0, 5.0):
        product, square = op(a, b, gain=gain)
        assert not square.requires_grad
        torch.testing.assert_close(torch.autograd.grad(product.sum(), a), (b * gain,))


def test_functions_that_do_not_fit(functions):
    forward, backward, _ = functions
    for arguments, cause in (
        ({"function": pair}, "expected a result of prim.function"),
        ({"function": forward, "backward": backward}, "backward: expected a result"),
        ({"function": forward, "backward": function(forward)}, "backward: gives product"),
        ({"function": forward, "formula": "a * b"}, "formula: expected a function"),
    ):
        with pytest.raises(prim.InvalidArguments, match=cause):
            function(**arguments)
    with pytest.raises(prim.InvalidArguments, match="negate: expected True or False"):
        function(forward)(leaf(3), leaf(3), negate="yes")
