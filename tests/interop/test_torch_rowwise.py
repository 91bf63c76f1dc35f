"""Row functions under autograd. The oracle is the same formula in PyTorch, in float64."""

import copy
import pickle
import random
import types

import numpy as np
import pytest
from helpers import slow, stages_of

import prim
from prim import InvalidArguments
from prim.functions.signature import Signature

torch = pytest.importorskip("torch")

from torch.testing import assert_close  # noqa: E402

from prim.interop import torch as P  # noqa: E402


@P.rowwise
def layer_norm(x, weight, bias=None, *, eps=1e-5, centre=True):
    if centre:
        x = x - x.mean()
    y = x / np.sqrt((x * x).mean() + eps) * weight
    return y if bias is None else y + bias


def exact_layer_norm(x, weight, bias=None, *, eps=1e-5, centre=True, dim=-1):
    x = x - x.mean(dim, keepdim=True) * centre
    return x / ((x * x).mean(dim, keepdim=True) + eps).sqrt() * weight + (
        0 if bias is None else bias
    )


def leaves(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(each, generator=generator).to(dtype).requires_grad_() for each in shapes]


def results_and_gradients(function, tensors, **options):
    results = function(*tensors, **options)
    results = results if isinstance(results, tuple) else (results,)
    # Every type holds these exactly.
    grads = [(torch.arange(each.numel()) % 13 - 5).view(each.shape) / 4 for each in results]
    loss = sum((each * grad).sum() for each, grad in zip(results, grads, strict=True))
    return *results, *torch.autograd.grad(loss, tensors, materialize_grads=True)


def check(ours, theirs, tensors, tolerance=1e-5, **options):
    got = results_and_gradients(ours, tensors, **options)
    wide = [each.detach().double().requires_grad_() for each in tensors]
    expected = results_and_gradients(theirs, wide, **options)
    for number, (own, exact) in enumerate(zip(got, expected, strict=True)):
        atol = tolerance * max(exact.abs().max().item(), 1)
        assert_close(own.double(), exact, rtol=0, atol=atol, msg=lambda m, n=number: f"{n}: {m}")
    return got


@pytest.mark.parametrize(
    ("shape", "dim", "weight"),
    [
        ((3, 23, 77), -1, (77,)),
        slow((301, 5), -1, (5,)),
        slow((2, 4100), -1, (4100,)),
        slow((2, 9, 277), 1, (9, 1)),
    ],
)
def test_layer_norm_on_every_walk(backend, shape, dim, weight):
    check(layer_norm, exact_layer_norm, leaves(shape, weight, weight), dim=dim, eps=0.1)


@pytest.mark.parametrize(
    ("weight", "bias"),
    [
        ((3, 1, 50), (7, 50)),
        slow((3, 7, 1), ()),
        slow((3, 7, 50), (7, 1)),
    ],
)
def test_any_broadcast(best, weight, bias):
    check(layer_norm, exact_layer_norm, leaves((3, 7, 50), weight, bias))


@pytest.mark.parametrize(
    ("shape", "weight", "bias"),
    [
        ((1, 50), (50,), (50,)),
        slow((1, 7, 50), (7, 50), (50,)),
        slow((1, 1, 5), (5,), (1, 1, 5)),
        slow((1, 1), (1,), ()),
    ],
)
def test_a_tensor_of_lower_rank_that_repeats_nowhere(best, shape, weight, bias):
    check(layer_norm, exact_layer_norm, leaves(shape, weight, bias))


@pytest.mark.parametrize("shape", [(1003, 77), (3001, 5), slow((2100, 1100))])
def test_the_bits_do_not_depend_on_the_threads(only, shape):
    tensors = leaves(shape, shape[1], shape[1])
    found = []
    for threads in (1, 2, 5):
        with only("simd"), prim.using(prim.Engine(threads=threads)):
            found.append(check(layer_norm, exact_layer_norm, tensors))
    for other in found[1:]:
        assert all(map(torch.equal, found[0], other))


def test_the_backward_pass_is_one_run_with_little_memory(simd, monkeypatch):
    made = []
    describe = Signature.problem

    def recorded(signature, *arguments):
        made.append(describe(signature, *arguments))
        return made[-1]

    prim.clear_caches()  # a call with a plan describes no problem
    monkeypatch.setattr(Signature, "problem", recorded)
    x, weight, bias = leaves((32, 64, 77), 77, 77)
    y = layer_norm(x, weight, bias)
    assert [each.data_ptr() for each in y.grad_fn.saved_tensors] == [
        each.data_ptr() for each in (x, weight, bias)
    ]
    y.backward(y.detach())
    backward = [each for each in made if each.desc.kind == "layer_norm_backward"]
    assert len({type(each.desc) for each in backward}) == 1
    pd = simd.primitive_desc(*backward[0])
    assert pd.impl_name.startswith("simd") and pd.scratch_bytes < x.nbytes / 8
    stage = stages_of(pd)[0]
    passes = stage.kernel.passes(stage.options[1])
    assert (passes.number, passes.kept) == (4, 0)  # the mean, the variance, the sums, the stores


@pytest.mark.slow
def test_strided_tensors_and_gradients(simd):
    x, weight = leaves((50, 70), 100)
    check(
        lambda x, w: layer_norm(x.T, w[::2]),
        lambda x, w: exact_layer_norm(x.T, w[::2]),
        [x, weight],
    )
    check(
        lambda x, w: layer_norm(x, w[:70]).sum(),
        lambda x, w: exact_layer_norm(x, w[:70]).sum(),
        [x, weight],
        1e-4,
    )


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(70, 77), (70, 5)])
def test_only_broadcast_tensors_need_gradients(simd, shape):
    """Here the sums over rows are made in a pass that also reduces."""
    x = leaves(shape)[0].detach()
    fused = P.rowwise(lambda x, weight, shift: np.tanh(x * weight + shift))
    tensors = leaves(shape[1], (shape[0], 1))
    check(lambda w, shift: fused(x, w, shift), lambda w, shift: (x * w + shift).tanh(), tensors)


def test_bf16_under_autocast(simd):
    (x,) = leaves((40, 70), dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        got = check(layer_norm, exact_layer_norm, [x, *leaves(70)], 1e-2, centre=False)
    assert [each.dtype for each in got] == [torch.bfloat16, torch.bfloat16, torch.float32]


def kinks(x, y):
    return (
        *(abs(x), np.maximum(x, y), np.minimum(x, y), np.clip(x, -1, 1), np.sign(x) + np.floor(y)),
        *(x.max(), x.min(), x.std(), np.linalg.norm(x), np.linalg.norm(x, np.inf)),
        *(np.logaddexp(x, y), abs(x) ** (y + 3), x**0),
    )


def kinks_in_torch(x, y):
    return (
        *(x.abs(), x.maximum(y), x.minimum(y), x.clamp(-1, 1), x.sign() + y.floor()),
        *(x.amax(1), x.amin(1), x.std(1, correction=0), x.norm(dim=1), x.norm(np.inf, dim=1)),
        *(x.logaddexp(y), x.abs() ** (y + 3), x**0),
    )


def test_ties_and_kinks_are_pytorchs(best):
    x = torch.tensor([[0, 1, -1, 2, 2, -2], [0] * 6, [1] * 6], dtype=torch.float64)
    y = torch.tensor([0, 1, 1, -1, 2, -2], dtype=torch.float64).repeat(3, 1)
    check(P.rowwise(kinks), kinks_in_torch, [x.requires_grad_(), y.requires_grad_()], 1e-12)


def edges(x, low, high):
    clipped = np.clip(x, low, high), np.clip(x, low, None), np.clip(x, None, high)
    return *clipped, np.maximum(x, low), np.minimum(x, high), abs(x), special().xlogy(x, low)


def edges_in_torch(x, low, high):
    clipped = x.clamp(low, high), x.clamp(min=low), x.clamp(max=high)
    return *clipped, x.maximum(low), x.minimum(high), x.abs(), x.xlogy(low)


@pytest.mark.parametrize("number", [0, *map(slow, range(1, 7))])
def test_gradients_for_every_order_of_the_arguments(best, number):
    values = torch.tensor([-np.inf, -1, 0, 1, 2, np.inf, np.nan], dtype=torch.float64)
    tensors = [each.clone().requires_grad_() for each in torch.cartesian_prod(*[values] * 3).T]
    found = []
    for function in (P.rowwise(edges), edges_in_torch):
        result = function(*tensors)[number]
        found.append([result, *torch.autograd.grad(result.sum(), tensors, materialize_grads=True)])
    assert_close(*found, equal_nan=True)


def test_a_wider_cast_widens_the_backward_pass(best):
    @P.rowwise
    def variance(x):
        x = x.astype(np.float64)
        return (x * x).mean() - x.mean() ** 2

    x = (leaves((3, 50))[0].detach() + 1e4).requires_grad_()
    check(variance, lambda x: x.var(1, correction=0), [x], 1e-6)


def test_the_gradient_passes_through_a_narrower_cast(best):
    x, weight = leaves((3, 50), 50)
    result = P.rowwise(lambda x, w: x.astype(np.float16) * w)(x, weight)
    assert torch.equal(result, x.half() * weight)
    expected = weight.expand(3, 50), x.half().float().sum(0)
    assert_close(torch.autograd.grad(result.sum(), (x, weight)), expected)


def test_masked_logits_get_no_gradient(only):
    keep = torch.tensor([True, False, True, True, False])
    fused = P.rowwise(lambda x, keep: prim.softmax(x, temperature=2, mask=keep))
    with only("simd"):
        _, gradient = check(
            lambda x: fused(x, keep),
            lambda x: (x / 2).masked_fill(~keep, -np.inf).softmax(1),
            leaves((3, 5)),
        )
    assert not gradient[:, ~keep].any()


def special():
    return pytest.importorskip("scipy.special")


# Each step makes a value of two others: in NumPy for a row, and in PyTorch for a matrix.
STEPS = [
    *[(step, step) for step in (lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b)],
    (lambda a, b: a / (np.square(b) + 1), lambda a, b: a / (b * b + 1)),
    (lambda a, b: (a * a + 1) ** np.tanh(b), lambda a, b: (a * a + 1) ** b.tanh()),
    (lambda a, b: np.exp(-abs(a)) * b**3, lambda a, b: (-a.abs()).exp() * b**3),
    (
        lambda a, b: np.log1p(a * a) - np.log(b * b + 2),
        lambda a, b: (a * a).log1p() - (b * b + 2).log(),
    ),
    (
        lambda a, b: np.expm1(-a * a) + np.exp2(-b * b),
        lambda a, b: (-a * a).expm1() + (-b * b).exp2(),
    ),
    (
        lambda a, b: np.log2(a * a + 1) * np.sqrt(b * b + 1),
        lambda a, b: (a * a + 1).log2() * (b * b + 1).sqrt(),
    ),
    (lambda a, b: special().erf(a) * special().expit(b), lambda a, b: a.erf() * b.sigmoid()),
    (lambda a, b: special().xlogy(a, b * b + 2), lambda a, b: a.xlogy(b * b + 2)),
    (lambda a, b: np.where(a > 0.1, a, -b), lambda a, b: torch.where(a > 0.1, a, -b)),
    (lambda a, b: np.maximum(a, b + 0.1), lambda a, b: a.maximum(b + 0.1)),
]
# These take a whole row.
ROW_STEPS = [
    (np.sum, lambda a: a.sum(1, keepdim=True)),
    (np.mean, lambda a: a.mean(1, keepdim=True)),
    (np.max, lambda a: a.amax(1, keepdim=True)),
    (lambda a: a.var(ddof=1), lambda a: a.var(1, keepdim=True)),
    (prim.logsumexp, lambda a: a.logsumexp(1, keepdim=True)),
    (prim.softmax, lambda a: a.softmax(1)),
    (prim.log_softmax, lambda a: a.log_softmax(1)),
]


def random_expression(seed, side):
    def expression(x, y, weight):
        rng = random.Random(seed)
        values = [y, weight, x]
        for number in range(seed * 5, seed * 5 + 5):  # in turn, so that a few seeds cover them all
            value = STEPS[number % len(STEPS)][side](values[-1], rng.choice(values))
            if number % 2:
                value = ROW_STEPS[number // 2 % len(ROW_STEPS)][side](value + x)
            values.append(value)
        return values[-1] * weight + values[-2] * y, (values[-3] * x).sum(-1)

    return expression


def check_random_expression(seed):
    tensors = leaves((4, 7), (4, 7), 7, dtype=torch.float64)
    check(P.rowwise(random_expression(seed, 0)), random_expression(seed, 1), tensors, 1e-10)


def test_the_derivatives_of_random_expressions(only):
    with only("ref"):
        for seed in (0, 2, 3, 5, 6, 7):
            check_random_expression(seed)


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 6))])
def test_the_kernels_of_random_expressions(simd, seed):
    check_random_expression(seed)


@pytest.mark.parametrize("compiler", [slow("aot_eager"), slow("inductor")])
def test_it_compiles_as_one_graph(simd, compiler):
    torch.compiler.reset()
    compiled = torch.compile(layer_norm, fullgraph=True, backend=compiler)
    for rows in range(3, 15):  # more than the compiler would recompile for
        check(compiled, exact_layer_norm, leaves((rows, 77), 77, 77), eps=rows / 10)
    check(compiled, exact_layer_norm, leaves((3, 77), 77), centre=0)


@pytest.mark.slow
def test_a_compiled_tuple_sees_what_the_function_captures(simd):
    settings = types.SimpleNamespace(gain=2.0)
    fused = P.rowwise(lambda x, y: (x * y * settings.gain, (x * x).sum() / len(x)))
    compiled = torch.compile(lambda x, y: fused(x, y), fullgraph=True, backend="aot_eager")
    for settings.gain, length in ((2.0, 5), (3.0, 5), (3.0, 6)):
        tensors = leaves((3, length), length)
        check(compiled, lambda x, y: (x * y * settings.gain, (x * x).mean(1)), tensors)


@P.rowwise
def shifted_and_scaled(x, shift=None, gain=None):
    y = x if shift is None else x + shift
    return y.sum(), y * y * gain


@pytest.mark.parametrize("compiler", [None, slow("aot_eager"), slow("inductor")])
def test_a_call_with_an_absent_tensor_a_constant_one_and_an_unused_result(simd, compiler):
    def loss(x, gain):
        _, scaled = shifted_and_scaled(x, gain=gain, dtype=torch.float64)
        return scaled.sum()

    x, gain = leaves((3, 21), 21)
    x = x.detach()
    run = torch.compile(loss, fullgraph=True, backend=compiler) if compiler else loss
    total = run(x, gain)
    assert total.dtype == torch.float64
    (of_gain,) = torch.autograd.grad(total, gain, create_graph=not compiler)
    assert_close(of_gain, (x.double() ** 2).sum(0).float())


def test_ordinary_use():
    x, weight, bias = leaves((3, 23, 77), 77, 77)
    expected = layer_norm(x, weight, bias)
    assert torch.equal(P.rowwise(layer_norm.on_arrays)(x, bias=bias, weight=weight), expected)
    assert pickle.loads(pickle.dumps(layer_norm)) is copy.deepcopy(layer_norm) is layer_norm
    assert layer_norm(x.to("meta"), 2.0).shape == x.shape
    (of_weight,) = torch.autograd.grad(layer_norm(x[:0], weight).sum(), weight)
    assert torch.equal(of_weight, torch.zeros(77))


def test_bad_calls():
    x, weight = leaves((3, 5), 5)
    for call, cause in (
        (lambda: layer_norm(x, weight[:4]), "weight.*broadcast"),
        (lambda: layer_norm(x, np.ones(5)), "weight: expected a torch.Tensor"),
        (lambda: layer_norm(x.long(), weight), "x: expected a floating-point"),
        (lambda: layer_norm(x, weight.cfloat()), "weight"),
        (lambda: layer_norm(x, None), "None"),
        (lambda: layer_norm(x, weight, dim=2), "axis"),
        (lambda: layer_norm(x, weight, eps="small"), "eps"),
        (lambda: layer_norm(x, weight, dtype=torch.int8), "dtype"),
        (lambda: layer_norm.on_arrays(x, weight), "prim.interop.torch.rowwise"),
    ):
        with pytest.raises(InvalidArguments, match=cause):
            call()
    with pytest.raises(TypeError, match="epsilon"):
        layer_norm(x, weight, epsilon=1.0)
