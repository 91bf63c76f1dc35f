"""The bridge's masks, recipes, entropy and divergences, against PyTorch's own ops in f64."""

import functools

import pytest
from helpers import slow

import prim

torch = pytest.importorskip("torch")
F = torch.nn.functional
from torch.testing import assert_close  # noqa: E402

from prim.interop import torch as P  # noqa: E402

RECIPE = {"softcap": 4.0, "temperature": 0.7, "z_loss": 0.01}
LABELS = torch.tensor([3, -100, 0, 6, -100, 2])
KEYS = torch.arange(7) != 2
ROWS = LABELS >= 0


def with_recipe(x, target, softcap, temperature, z_loss, weight=None):
    z = softcap * torch.tanh(x / softcap) / temperature
    counted = z if target.is_floating_point() else z[target >= 0]
    return F.cross_entropy(z, target, weight) + z_loss * counted.logsumexp(-1).square().mean()


def attention(x, bias):
    hidden = ~torch.ones(6, 7, dtype=torch.bool).tril(1)
    return (x / 2 + bias).masked_fill(hidden, -torch.inf).softmax(-1)


def kl(p_logits, q_logits):
    return (p_logits.softmax(-1) * (p_logits.log_softmax(-1) - q_logits.log_softmax(-1))).sum(-1)


def js(x, target):
    log_m = (0.3 * target.softmax(-1) + 0.7 * x.softmax(-1)).log()
    return 0.3 * kl(target, log_m) + 0.7 * kl(x, log_m)


# Each case is prim's form and PyTorch's, of two 6x7 tensors.
CASES = {
    "attention": (
        lambda x, y: P.softmax(x, -1, temperature=2, mask=y[0], causal=True),
        lambda x, y: attention(x, y[0]),
    ),
    "masked log_softmax": (
        lambda x, y: P.log_softmax(x, 1, mask=KEYS).exp() * y,
        lambda x, y: x.masked_fill(~KEYS, -torch.inf).softmax(1) * y,
    ),
    "logsumexp": (
        lambda x, y: P.logsumexp(x, 0) + P.logsumexp(y, (0, -1), keepdim=True),
        lambda x, y: x.logsumexp(0) + y.logsumexp((0, -1), keepdim=True),
    ),
    "entropy": (
        lambda x, y: P.entropy(x, temperature=2) + P.entropy(y.T, 0),
        lambda x, y: sum(torch.distributions.Categorical(logits=z).entropy() for z in (x / 2, y)),
    ),
    "kl": (
        lambda x, y: P.divergence(x, y, temperature=2, row_mask=ROWS),
        lambda x, y: kl(y.detach() / 2, x / 2)[ROWS].mean(),
    ),
    "reverse_kl": (
        lambda x, y: P.divergence(x, y, kind="reverse_kl", reduction="none"),
        lambda x, y: kl(x, y.detach()),
    ),
    "js": (
        lambda x, y: P.divergence(x, y, kind="js", beta=0.3, reduction="sum"),
        lambda x, y: js(x, y.detach()).sum(),
    ),
    "loss": (
        lambda x, y: P.cross_entropy(x, LABELS, **RECIPE),
        lambda x, y: with_recipe(x, LABELS, **RECIPE),
    ),
    "soft loss": (
        lambda x, y: P.cross_entropy(x, y.softmax(1), **RECIPE),
        lambda x, y: with_recipe(x, y.softmax(1), **RECIPE),
    ),
    "next token": (
        lambda x, y: P.causal_lm_loss(x[None], LABELS[None], **RECIPE),
        lambda x, y: with_recipe(x[:-1], LABELS[1:], **RECIPE),
    ),
    "linear": (
        lambda x, y: P.linear_cross_entropy(
            x / 9, y, LABELS.clamp(max=5), class_weight=y[:, 0].abs().detach(), **RECIPE
        ),
        lambda x, y: with_recipe(
            x / 9 @ y.T, LABELS.clamp(max=5), weight=y[:, 0].abs().detach(), **RECIPE
        ),
    ),
}
each_case = pytest.mark.parametrize("case", CASES)


def inputs(dtype=torch.float64):
    values = 3 * torch.randn(2, 6, 7, generator=torch.Generator().manual_seed(0))
    return [each.to(dtype).requires_grad_() for each in values]


def outcome(function, tensors):
    result = function(*tensors)
    incoming = torch.linspace(0.5, 2, result.numel()).reshape(result.shape).to(result.dtype)
    return result, *torch.autograd.grad(result, tensors, incoming, allow_unused=True)


@each_case
def test_value_and_gradients(simd, case):
    ours, theirs = CASES[case]
    for _ in range(2):  # the second call finds its plan
        assert_close(outcome(ours, inputs()), outcome(theirs, inputs()), atol=1e-12, rtol=1e-10)
    x, y = inputs()
    assert torch.autograd.gradcheck(lambda x: ours(x, y), x)


@each_case
def test_compile(simd, case):
    ours, theirs = CASES[case]
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_close(outcome(compiled, inputs()), outcome(theirs, inputs()), atol=1e-12, rtol=1e-10)


@each_case
@pytest.mark.slow
def test_autocast(simd, case):
    ours, theirs = CASES[case]
    tensors = inputs(torch.bfloat16)
    with torch.autocast("cpu"):
        found = outcome(ours, tensors)
    expected = outcome(theirs, [each.detach().double().requires_grad_() for each in tensors])
    assert_close(found, expected, atol=0.05, rtol=0.03, check_dtype=False)


@each_case
def test_a_second_derivative(only, case):
    def second_derivative(function):
        x, y = inputs()
        (gradient,) = torch.autograd.grad(function(x, y).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    with only("ref"):
        assert_close(*map(second_derivative, CASES[case]))


@pytest.mark.slow
def test_opcheck():
    ops = torch.ops.prim_dnn
    x, y = inputs(torch.float32)
    plain = x.detach()
    compared = y.detach(), ROWS, "js", 0.3, 1, "none", 2.0
    linear = x, y, None, LABELS.clamp(max=5), None, None, [True, True, False], "mean", -100, 0.0, 2
    for op, *arguments in (
        (ops.softmax, x, 1, False, x.dtype, True, "zero", 2.0, y),
        (ops.softmax_backward, plain, plain, 1, True, x.dtype, True, 2.0, KEYS),
        (ops.cross_entropy, x, LABELS, None, 1, "mean", -100, 0.0, *RECIPE.values()),
        (ops.linear_cross_entropy, *linear, *RECIPE.values()),
        (ops.logsumexp, x.T, [0], False),
        (ops.logsumexp_backward, plain[:1], plain, [0], True),
        (ops.entropy, x.T, 0, 2.0),
        (ops.entropy_backward, plain[0], plain, 0, 2.0),
        (ops.divergence, x, *compared),
        (ops.divergence_backward, plain[:, 0], plain, *compared),
    ):
        assert set(torch.library.opcheck(op.default, tuple(arguments)).values()) == {"SUCCESS"}


def test_a_compiled_function_takes_new_temperatures():
    def model(x, temperature):
        return P.softmax(x, -1, temperature=temperature) * P.entropy(x, 0, temperature=temperature)

    x, _ = inputs()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for temperature in (0.5, 2.0, 3.0):
        assert_close(compiled(x, temperature), model(x, temperature))


def test_masks_of_every_shape_in_turn(simd):
    """A plan is found by the tensors' shapes, with the rows' length rounded up."""
    for length in (1, 70, 72, 1):
        x = torch.randn(3, length)
        for mask in (
            torch.randn(length),
            torch.randn(3, 1),
            torch.randn(()),
            torch.randn(3, length),
        ):
            assert_close(P.softmax(x, -1, mask=mask), (x + mask).softmax(-1))
    with pytest.raises(prim.InvalidArguments, match="mask"):
        P.softmax(torch.randn(3, 72), -1, mask=torch.randn(70))


@pytest.mark.parametrize("case", ["entropy", "kl", "reverse_kl", "logsumexp"])
def test_a_repeated_call_goes_straight_to_its_plan(simd, monkeypatch, case):
    ours, theirs = {
        **CASES,
        "entropy": (
            lambda x, y: P.entropy(x),
            lambda x, y: torch.special.entr(x.softmax(1)).sum(1),
        ),
        "logsumexp": (lambda x, y: P.logsumexp(x, 1), lambda x, y: x.logsumexp(1)),
    }[case]
    outcome(ours, inputs())
    monkeypatch.delattr("prim.functions.calls._CheckedCall")
    swapped = inputs()[::-1]
    assert_close(outcome(ours, swapped), outcome(theirs, swapped), atol=1e-12, rtol=1e-10)


@pytest.mark.parametrize("dims", [1, slow(0), slow((0, 1))])
def test_logsumexp_with_a_mask(simd, dims):
    x, bias = (torch.randn(size).double().requires_grad_() for size in ((5, 40), 40))
    expected = outcome(lambda x, bias: (x + bias).logsumexp(dims), [x, bias])
    assert_close(outcome(lambda x, bias: P.logsumexp(x, dims, mask=bias), [x, bias]), expected)
    by_formula = torch.func.jacfwd(lambda bias: P.logsumexp(x, dims, mask=bias))(bias)
    assert_close(by_formula, torch.func.jacrev(lambda bias: P.logsumexp(x, dims, mask=bias))(bias))
    keeps = torch.rand(5, 40) < 0.8
    keeps[0] = keeps[:, 0] = True
    expected = outcome(lambda x: x.masked_fill(~keeps, -torch.inf).logsumexp(dims), [x])
    assert_close(outcome(lambda x: P.logsumexp(x, dims, mask=keeps), [x]), expected)


def test_logsumexp_of_every_shape_in_turn(simd):
    for length in (1, 70, 72, 70, 1):
        for dims in (2, 0, (0, 1), (1, 2), (0, 2)):
            tensors = [torch.randn(2, 3, length, dtype=torch.float64, requires_grad=True)]
            found = outcome(functools.partial(P.logsumexp, dim=dims), tensors)
            assert_close(found, outcome(functools.partial(torch.logsumexp, dim=dims), tensors))


def test_dropped_entries_and_emptied_rows_get_zero():
    x, _ = inputs()
    mask = KEYS & ROWS[:, None]
    P.log_softmax(x, 1, mask=mask, masked_rows="zero").backward(torch.rand(6, 7).double())
    assert x.grad[mask].all() and not x.grad[~mask].any()
    emptied = torch.full((2, 5), -torch.inf, requires_grad=True)
    P.logsumexp(emptied, 1).backward(torch.ones(2))
    assert not emptied.grad.any()


def test_a_learnt_f64_mask_drops_what_it_does_in_the_forward_pass():
    x = torch.zeros(3, requires_grad=True)
    mask = torch.tensor([0, 0, -1e300], dtype=torch.float64, requires_grad=True)
    P.log_softmax(x, -1, mask=mask).backward(torch.tensor([1.0, 0, 1]))
    assert x.grad.tolist() == mask.grad.tolist() == pytest.approx([0.5, -0.5, 0])


def test_a_learnt_temperature_is_refused_rather_than_frozen():
    x, y = inputs()
    for function in (functools.partial(P.softmax, dim=1), P.entropy):
        with pytest.raises(prim.InvalidArguments, match="temperature"):
            function(x, temperature=y[0, 0].abs())


def test_ignored_rows_never_reach_the_matrix_product(monkeypatch):
    x, weight = inputs()
    spoilt = x.masked_fill(~ROWS[:, None], torch.nan)
    products = []
    mm = torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out: products.append(len(a)) or mm(a, b, out=out))
    labels = LABELS.clamp(max=5)
    found = torch.autograd.grad(P.linear_cross_entropy(spoilt, weight, labels), (x, weight))
    assert_close(found, torch.autograd.grad(F.cross_entropy(x @ weight.T, labels), (x, weight)))
    assert products == [ROWS.sum()]
