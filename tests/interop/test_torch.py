import inspect
import itertools

import pytest
from helpers import slow

import prim

torch = pytest.importorskip("torch")
F = torch.nn.functional
from torch.testing import assert_close  # noqa: E402

from prim.interop import torch as P  # noqa: E402


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape, dtype=torch.float32):
    return (3 * torch.randn(shape)).to(dtype).requires_grad_()


def outcome(function, *tensors, **options):
    """The result and the gradients under a non-constant incoming gradient."""
    versions = [tensor.detach().clone() for tensor in tensors]
    result = function(*tensors, **options)
    incoming = torch.linspace(0.5, 2, result.numel()).reshape(result.shape).to(result.dtype)
    gradients = torch.autograd.grad(result, [t for t in tensors if t.requires_grad], incoming)
    assert all(map(torch.equal, tensors, versions)), "an input was overwritten"
    return result, *gradients


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cross_entropy"])
def test_signatures(name):
    def parameters(module):
        return [
            (p.name, p.default)
            for p in inspect.signature(getattr(module, name)).parameters.values()
            if p.kind is not p.KEYWORD_ONLY
        ]

    assert parameters(P) == parameters(F)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax(simd, name):
    ours, theirs = getattr(P, name), getattr(F, name)
    for x, dim in ((leaf(9, 77), -1), (leaf(3, 5, 40).transpose(0, 1), 0), (leaf(), 0)):
        assert_close(outcome(ours, x, dim=dim), outcome(theirs, x, dim=dim), atol=1e-4, rtol=1e-5)
    x, options = leaf(9, 77, dtype=torch.bfloat16), {"dim": 1, "dtype": torch.float32}
    assert_close(outcome(ours, x, **options), outcome(theirs, x, **options), atol=1e-4, rtol=0.01)
    with pytest.warns(UserWarning, match="implicit"):
        assert_close(ours(x := leaf(2, 3, 4)), theirs(x, 0))
    assert torch.autograd.gradcheck(lambda x: ours(x, 1), leaf(3, 5, dtype=torch.float64))


@pytest.mark.parametrize(
    ("shape", "soft"), list(itertools.product([(9, 77), (2, 7, 45)], [False, True]))
)
def test_cross_entropy(simd, shape, soft):
    x, target = leaf(*shape), torch.randint(shape[1], shape[:1] + shape[2:])
    target.view(-1)[::4] = -100
    target = torch.rand(shape).softmax(1).requires_grad_() if soft else target
    for reduction, smoothing, weight in itertools.product(
        ["mean", "sum", "none"], [0, 0.2], [None, torch.rand(shape[1])]
    ):
        options = {"weight": weight, "reduction": reduction, "label_smoothing": smoothing}
        ours, theirs = (outcome(m.cross_entropy, x, target, **options) for m in (P, F))
        assert_close(ours, theirs, atol=2e-5, rtol=1e-5)


def test_gradcheck_of_the_losses(simd):
    x, weight, bias = (leaf(*shape, dtype=torch.float64) for shape in ((5, 4), (3, 4), (3,)))
    target = torch.tensor([0, 2, -100, 1, 1])
    assert torch.autograd.gradcheck(lambda x: P.cross_entropy(x, target, label_smoothing=0.1), x)
    assert torch.autograd.gradcheck(
        lambda x, w, b: P.linear_cross_entropy(x, w, target, b, chunk_size=2), (x, weight, bias)
    )


@pytest.mark.slow
def test_opcheck():
    ops, x, target = torch.ops.prim_dnn, leaf(9, 77), torch.arange(9)
    options = None, 1, "mean", -100, 0.0
    _, workspace = ops.cross_entropy(x, target, *options)
    linear = leaf(9, 5), leaf(77, 5), leaf(77), target, None, None
    for op, *arguments in (
        (ops.softmax, x.T, 0, True, torch.float32),
        (ops.softmax_backward, x.detach(), x.detach(), 1, False, torch.float32),
        (ops.cross_entropy, x, target, *options),
        (ops.cross_entropy_backward, torch.ones(()), workspace, x.detach(), target, *options),
        (ops.linear_cross_entropy, *linear, [True] * 3, "mean", -100, 0.0, 4),
        (ops.linear_cross_entropy, *linear, [False] * 3, "none", -100, 0.0, 4),
    ):
        assert set(torch.library.opcheck(op.default, tuple(arguments)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", slow("inductor")])
def test_compile(backend):
    def model(x, weight, target):
        scores = P.log_softmax(P.softmax(x, 1) @ weight.T, -1)
        losses = P.cross_entropy(scores, target), P.causal_lm_loss(scores[None], target[None])
        return sum(losses) + P.linear_cross_entropy(x, weight, target)

    tensors = leaf(9, 5), leaf(77, 5), torch.arange(9)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert_close(outcome(compiled, *tensors), outcome(model, *tensors))


def test_autocast():
    def model(module, x, weight, target):
        with torch.autocast("cpu"):
            if module is None:
                return P.linear_cross_entropy(x, weight, target)
            assert module.softmax(F.linear(x, weight), 1).dtype == torch.bfloat16
            return module.cross_entropy(F.linear(x, weight), target)

    tensors = torch.randn(9, 5, requires_grad=True), leaf(77, 5), torch.arange(9)
    expected = outcome(lambda *t: model(F, *t), *tensors)
    for module in (P, None):
        assert_close(
            outcome(lambda *t, m=module: model(m, *t), *tensors), expected, atol=0.01, rtol=0.02
        )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("chunk_size", [None, 1, 7])
def test_linear_cross_entropy(simd, reduction, chunk_size):
    x, weight, bias, target = leaf(2, 10, 4), leaf(77, 4), leaf(77), torch.randint(77, (2, 10))
    target[1, 3:8] = -100
    options, classes = {"reduction": reduction, "label_smoothing": 0.1}, torch.rand(77)

    def unfused(x, weight, target, bias):
        return F.cross_entropy(
            F.linear(x, weight, bias).transpose(1, 2), target, classes, **options
        )

    fused = outcome(
        P.linear_cross_entropy,
        x,
        weight,
        target,
        bias,
        class_weight=classes,
        chunk_size=chunk_size,
        **options,
    )
    assert_close(fused, outcome(unfused, x, weight, target, bias), atol=1e-4, rtol=1e-4)


def largest_allocation(run):
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    return max(event.self_cpu_memory_usage for event in profile.events())


def test_the_logits_are_neither_made_whole_nor_copied():
    x, weight, target = leaf(512, 8), leaf(1000, 8), torch.arange(512)
    fused = largest_allocation(
        lambda: P.linear_cross_entropy(x, weight, target, chunk_size=32).backward()
    )
    assert 32 * 1000 * 4 <= fused < 512 * 1000 * 4 / 8
    logits = leaf(2, 256, 1000, dtype=torch.bfloat16)
    assert (
        largest_allocation(lambda: P.causal_lm_loss(logits, target.view(2, 256)))
        < logits.nbytes / 8
    )


def test_bad_arguments():
    x, target = leaf(9, 77), torch.arange(9)
    for call, cause in (
        (lambda: P.softmax(target, 0), "floating"),
        (lambda: P.softmax(x, 2), "axis"),
        (lambda: P.softmax(x, 1, dtype="float32"), "dtype"),
        (lambda: P.cross_entropy(x, target, reduction=None), "reduction"),
        (lambda: prim.softmax([1.0], temperature=leaf()), "temperature"),
        (lambda: P.cross_entropy(x, target * 10), "row 8"),
        (lambda: P.cross_entropy(x, target, leaf(77)), "weight.*gradient"),
        (lambda: P.linear_cross_entropy(x, leaf(8, 77), target, chunk_size=2), "row 8"),
        (lambda: P.linear_cross_entropy(x, leaf(9, 5), target), "weight"),
    ):
        with pytest.raises(prim.InvalidArguments, match=cause):
            call()


@pytest.mark.slow
def test_distilgpt2_matches_pytorch(simd):
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    ids = torch.randint(50257, (2, 12))
    labels = ids.where(ids % 5 != 0, -100)

    def step(**options):
        loss = model(ids, labels=labels, **options).loss
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    cases = {}, {"num_items_in_batch": torch.tensor(50)}
    expected = [step(**options) for options in cases]
    model.loss_function, before = P.causal_lm_loss, sum(prim.cache_info()[:2])
    for options, theirs in zip(cases, expected, strict=True):
        for ours, reference in zip(step(**options), theirs, strict=True):
            assert (ours - reference).norm() <= 1e-4 * reference.norm()
    assert sum(prim.cache_info()[:2]) == before + 4


def test_f16_gradients_keep_the_loss_scale():
    x, weight = torch.randn(512, 8).half(), (torch.randn(16000, 8) / 20).half()
    target, results = torch.randint(16000, (512,)), []
    for loss, dtype in (
        (P.linear_cross_entropy, torch.float16),
        (lambda x, w, t: F.cross_entropy(x @ w.T, t), torch.float64),
    ):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in (x, weight)]
        results.append(torch.autograd.grad(loss(*leaves, target) * 65536, leaves))
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).norm() < 2e-3 * exact.norm()


def test_an_ignored_row_gets_zero_whatever_comes_in():
    x = leaf(2, 3)
    P.linear_cross_entropy(
        x, leaf(4, 3), torch.tensor([0, -100]), reduction="none"
    ).sqrt().sum().backward()
    assert x.grad[1].tolist() == [0, 0, 0]


@pytest.mark.filterwarnings("ignore:size_average")
def test_rarer_forms_of_the_arguments():
    x, target = leaf(9, 77), torch.arange(9)
    for options in ({"reduce": 0}, {"size_average": False}, {"reduce": True}):
        assert_close(P.cross_entropy(x, target, **options), F.cross_entropy(x, target, **options))
    assert_close(P.cross_entropy(x[0], target[1:2]), F.cross_entropy(x[0], target[1]))
    assert_close(P.causal_lm_loss(x, target.byte()), F.cross_entropy(x[:-1], target[1:]))
    assert P.causal_lm_loss(x, torch.full((9,), -100), num_items_in_batch=0) == 0
