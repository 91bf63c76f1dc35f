"""Tensors whose memory does not hold their values: pending negations, and zeros without storage."""

import pytest
from helpers import slow

torch = pytest.importorskip("torch")

from torch.testing import assert_close  # noqa: E402

from prim.interop import torch as P  # noqa: E402

F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("simd")
LABELS = torch.tensor([0, 2, 1, 3])
product = P.rowwise(lambda x, y: x * y)
dot = P.rowwise(lambda x, y: x @ y)


def linear_loss(x, y, reduction):
    return F.cross_entropy(x @ y.T, LABELS, reduction=reduction)


# Each op of two 4 x 4 tensors, and the same in PyTorch.
OPS = {
    "row function": (product, torch.mul),
    "per-row function": (dot, lambda x, y: (x * y).sum(1)),
    "softmax": (lambda x, y: P.softmax(x, 1, mask=y), lambda x, y: (x + y).softmax(1)),
    "logsumexp": (lambda x, _: P.logsumexp(x, 1), lambda x, _: x.logsumexp(1)),
    "entropy": (lambda x, _: P.entropy(x), lambda x, _: -(x.softmax(1) * x.log_softmax(1)).sum(1)),
    "divergence": (
        lambda x, y: P.divergence(x, y, reduction="none"),
        lambda x, y: F.kl_div(x.log_softmax(1), y.detach().softmax(1), reduction="none").sum(1),
    ),
    "cross entropy": (
        lambda x, y: P.cross_entropy(x, y, reduction="none"),
        lambda x, y: F.cross_entropy(x, y, reduction="none"),
    ),
    "linear": (
        lambda x, y: P.linear_cross_entropy(x, y, LABELS),
        lambda x, y: linear_loss(x, y, "mean"),
    ),
    "linear by row": (
        lambda x, y: P.linear_cross_entropy(x, y, LABELS, reduction="none"),
        lambda x, y: linear_loss(x, y, "none"),
    ),
    "attention": (
        lambda x, y: P.scaled_dot_product_attention(x, y, y, x),
        lambda x, y: (x @ y.T / 2 + x).softmax(1) @ y,
    ),
}
NAMES = [name if "function" in name else slow(name) for name in OPS]


def negated(tensor):
    return torch._neg_view(-tensor)


def zeros(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype)


def leaves():
    return [*torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0))]


def result_and_gradients(function, inputs, make_grad, create_graph=False):
    inputs = [each.detach().requires_grad_() for each in inputs]
    result = function(*inputs)
    grad = make_grad(torch.linspace(1, 2, result.numel()).view(result.shape).to(result.dtype))
    options = {"materialize_grads": True, "create_graph": create_graph}
    found = result, *torch.autograd.grad(result, inputs, grad, **options)
    return [torch.tensor(each.clone().tolist()) for each in found]


@pytest.mark.parametrize("lazy", [negated, zeros])
@pytest.mark.parametrize("name", NAMES)
def test_every_input_and_gradient(name, lazy):
    ours, theirs = OPS[name]
    x, y = leaves()
    result_and_gradients(ours, (x, y), torch.clone)  # so that these layouts have plans
    for inputs, make_grad in (
        ((lazy(x), y), torch.clone),
        ((x, lazy(y)), torch.clone),
        ((x, y), lazy),
    ):
        doubles = [torch.tensor(each.clone().tolist(), dtype=torch.float64) for each in inputs]
        expected = result_and_gradients(theirs, doubles, make_grad)
        for create_graph in (False, True):
            assert_close(result_and_gradients(ours, inputs, make_grad, create_graph), expected)


@pytest.mark.parametrize("compiler", [None, slow("aot_eager")])
def test_the_gradients_that_conj_and_sgn_give(compiler):
    x, y = leaves()
    x.requires_grad_()
    function = torch.compile(lambda *x: product(*x), backend=compiler) if compiler else product
    for _ in range(2):
        loss = (torch.complex(y, function(x, y)).conj() * (2 + 3j)).real.sum()
        assert_close(torch.autograd.grad(loss, x)[0], 3 * y)
        assert not torch.autograd.grad(function(x, y).sgn().sum(), x)[0].any()
