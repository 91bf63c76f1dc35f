"""Every op takes what PyTorch's own take in ordinary training."""

import pytest

import prim

torch = pytest.importorskip("torch")

from torch.testing import assert_close  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from prim.interop import torch as P  # noqa: E402

F = torch.nn.functional
LABELS = torch.tensor([1, 0, 4])
# Each is a function of data, of a second tensor and of a number: prim's, and then PyTorch's.
OPS = {
    "softmax": (
        lambda x, y, t: P.softmax(x, -1, mask=y, temperature=t),
        lambda x, y, t: (x / t + y).softmax(-1),
    ),
    "logsumexp": (lambda x, y, t: P.logsumexp(x, 1), lambda x, y, t: x.logsumexp(1)),
    "entropy": (
        lambda x, y, t: P.entropy(x, temperature=t),
        lambda x, y, t: torch.special.entr((x / t).softmax(1)).sum(1),
    ),
    "divergence": (
        lambda x, y, t: P.divergence(x, y, temperature=t),
        lambda x, y, t: F.kl_div((x / t).log_softmax(1), (y / t).softmax(1), reduction="batchmean"),
    ),
    "cross_entropy": (
        lambda x, y, t: P.cross_entropy(x, y, temperature=t),
        lambda x, y, t: F.cross_entropy(x / t, y),
    ),
    "linear_cross_entropy": (
        lambda x, y, t: P.linear_cross_entropy(
            x, y, LABELS.to(x.device) % 3, reduction="none", temperature=t
        ),
        lambda x, y, t: F.cross_entropy(x @ y.T / t, LABELS % 3, reduction="none"),
    ),
}
every_op = pytest.mark.parametrize("ours, theirs", OPS.values(), ids=OPS)


def data(seed):
    return torch.rand(3, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def outcome(function, y, number=0.5, incoming=torch.ones_like):
    x = data(0).requires_grad_()
    result = function(x, y, number)
    return result, torch.autograd.grad(result, x, incoming(result))


@every_op
def test_a_tensor_from_inference_mode(ours, theirs):
    with torch.inference_mode():
        y = data(1)
    assert_close(outcome(ours, y), outcome(theirs, data(1)))


@every_op
def test_lazy_tensors(ours, theirs):
    def negated(result):
        return torch._neg_view(result.detach() + 1)

    y = torch._neg_view(-data(1))
    assert_close(outcome(ours, y, incoming=negated), outcome(theirs, data(1), incoming=negated))
    _, (gradient,) = outcome(lambda *arguments: torch.sgn(ours(*arguments)), y)
    assert not gradient.any()


@every_op
def test_meta_tensors(ours, theirs):
    x = data(0).to("meta").requires_grad_()
    result = ours(x, x.detach(), 0.5)
    result.sum().backward()
    assert result.is_meta and result.shape == theirs(data(0), data(1), 0.5).shape
    assert x.grad.is_meta


def test_meta_beside_cpu_is_refused():
    with pytest.raises(prim.InvalidArguments, match="mask: expected a tensor on cpu"):
        P.softmax(data(0), -1, mask=data(1).to("meta"))


@pytest.mark.slow
@every_op
def test_changing_numbers_share_a_graph(ours, theirs):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours, backend=counter, fullgraph=True)
    graphs = []
    for number in (0.5, 0.6, 0.7, 1.0, 0.8):
        assert_close(outcome(compiled, data(1), number), outcome(theirs, data(1), number))
        graphs.append(counter.frame_count)
    assert graphs[-1] == graphs[1]  # PyTorch takes a number for a constant until it changes


def exported(function, *arguments, **options):
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, x, y: function(x, y)})()
    return torch.export.export(module, arguments, strict=False, **options).module()


@pytest.mark.slow
def test_an_export_without_a_gradient_gives_one_later():
    weight = data(1).requires_grad_()
    program = exported(lambda x, w: P.linear_cross_entropy(x, w, LABELS % 3), data(0), weight)
    assert_close(
        outcome(lambda x, w, _: program(x, w), weight),
        outcome(lambda x, w, _: F.cross_entropy(x @ w.T, LABELS % 3), weight),
    )


@pytest.mark.slow
def test_an_export_with_a_dynamic_batch():
    batch = {0: torch.export.Dim("batch")}
    logits = torch.randn(6, 3, 5)
    labels = LABELS.repeat(6, 1)
    program = exported(P.causal_lm_loss, logits[:2], labels[:2], dynamic_shapes=(batch, batch))
    expected = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    assert_close(program(logits, labels), expected)


@every_op
def test_a_pytorch_without_a_private_name(monkeypatch, ours, theirs):
    monkeypatch.setattr("prim.interop.torch.eager._C", object())
    assert_close(outcome(ours, data(1)), outcome(theirs, data(1)))


def test_jagged_tensors_and_fx_tracing_are_refused():
    jagged = torch.nested.nested_tensor([data(0), data(1)[:2]], layout=torch.jagged)
    with pytest.raises(NotImplementedError):
        P.softmax(jagged, -1)
    with pytest.raises(prim.InvalidArguments, match="got Proxy"):
        torch.fx.symbolic_trace(lambda x: P.softmax(x, -1))


def test_an_eager_backward_pass_after_a_compiled_forward_one_finds_its_plan(simd, monkeypatch):
    loss = torch.compile(lambda x: P.cross_entropy(x, LABELS, label_smoothing=0.1), backend="eager")
    x = data(0).requires_grad_()
    for _ in range(2):
        torch.autograd.grad(loss(x), x)
    monkeypatch.delattr("prim.functions.calls._CheckedCall")
    expected = torch.autograd.grad(F.cross_entropy(x, LABELS, label_smoothing=0.1), x)
    assert_close(torch.autograd.grad(loss(x), x), expected)


@pytest.mark.slow
def test_numbers_that_were_saved_as_tensors():
    """A forward pass under a mode saves them so, and the backward pass may run outside it."""
    x = data(0).requires_grad_()
    numbers = torch.tensor([0.1, 1.0, 0.0], dtype=torch.float64)  # smoothing, temperature, z_loss
    with FlopCounterMode(display=False):
        loss, _ = torch.ops.prim_dnn.cross_entropy(
            x, LABELS, None, 1, "mean", -100, 1.0, numbers=numbers
        )
    expected = F.cross_entropy(x, LABELS, label_smoothing=0.1)
    assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(expected, x))
