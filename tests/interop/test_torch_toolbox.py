"""PyTorch's tools on every function. The oracles are PyTorch's own functions, in float64."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import pytest
from helpers import slow

import prim
from prim.codegen.programs.operations import OPERATIONS

torch = pytest.importorskip("torch")
F = torch.nn.functional
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from prim.interop import torch as P  # noqa: E402
from prim.interop.torch import derived, row_formula  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")

LABELS = torch.tensor([1, -100, 3])
ROWS = torch.tensor([True, False, True])
CLASS_WEIGHTS = torch.tensor([0.5, 1, 2, 1.5])
KEPT = torch.tensor([[1, 1, 0, 1], [0, 0, 0, 0], [1, 0, 1, 1]]).bool()
TEACHER = torch.linspace(-2, 2, 12).reshape(3, 4).sin()


@P.rowwise
def norm(x, weight, *, eps=1e-5):
    centred = x - x.mean()
    return centred / np.sqrt(x.var() + eps) * weight, np.tanh(x).max()


def joined(per_element, per_row):
    return per_element + per_row[..., None]


def exact_attention(query, key, value, bias, sinks):
    """Causal, with a window of one key to the left, a softcap of 2, and three keys of four."""
    scores = 2 * torch.tanh(query @ key.mT / math.sqrt(query.shape[-1]) / 2) + bias
    is_seen = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 0]]).bool()
    weights = scores.exp() * is_seen
    return weights / (weights.sum(-1, keepdim=True) + sinks.exp()[:, None, None]) @ value


def exact_loss(x, **options):
    z = 3 * torch.tanh(x / 3) / 2
    loss = F.cross_entropy(z, LABELS, CLASS_WEIGHTS.to(x.dtype), label_smoothing=0.1, **options)
    return loss + 0.1 * z.logsumexp(1)[::2].square().mean()


def exact_kl(p, q):
    return (p * (p / q).log()).sum(1)


def exact_js(x):
    p, q = TEACHER.double().softmax(1), x.softmax(1)
    m = 0.25 * p + 0.75 * q
    return (0.25 * exact_kl(p, m) + 0.75 * exact_kl(q, m))[::2].mean()


LOSS = {"label_smoothing": 0.1, "softcap": 3.0, "temperature": 2.0, "z_loss": 0.1}
ATTENTION = {"is_causal": True, "window": (1, None), "softcap": 2.0, "enable_gqa": True}


class Case(NamedTuple):
    ours: Any
    exact: Any
    shapes: tuple = ((3, 4),)


CASES = {
    "softmax": Case(
        lambda x, bias: P.softmax(x, 0, temperature=2.0, mask=bias),
        lambda x, bias: (x / 2 + bias).softmax(0),
        ((3, 4), (3, 1)),
    ),
    "softmax with an empty row": Case(
        lambda x: P.softmax(x, -1, mask=KEPT, causal=True, masked_rows="zero"),
        lambda x: F.normalize(x.exp() * KEPT.tril(1), p=1),
    ),
    "log_softmax": Case(lambda x: P.log_softmax(x, -1), lambda x: x.log_softmax(-1)),
    "logsumexp": Case(
        lambda x: P.logsumexp(x, (0, 2)), lambda x: x.logsumexp((0, 2)), ((2, 3, 2),)
    ),
    "entropy": Case(
        lambda x: P.entropy(x, temperature=2.0),
        lambda x: -((x / 2).softmax(1) * (x / 2).log_softmax(1)).sum(1),
    ),
    "kl": Case(
        lambda x: P.divergence(x, TEACHER.to(x.dtype), reduction="none"),
        lambda x: exact_kl(TEACHER.double().softmax(1), x.softmax(1)),
    ),
    "js": Case(
        lambda x: P.divergence(x, TEACHER.to(x.dtype), kind="js", beta=0.25, row_mask=ROWS),
        exact_js,
    ),
    "cross_entropy": Case(
        lambda x: P.cross_entropy(x, LABELS, CLASS_WEIGHTS.to(x.dtype), **LOSS), exact_loss
    ),
    "probabilities": Case(
        lambda x, y: P.cross_entropy(x, y.sigmoid(), label_smoothing=0.2),
        lambda x, y: F.cross_entropy(x, y.sigmoid(), label_smoothing=0.2),
        ((3, 4), (3, 4)),
    ),
    "causal_lm_loss": Case(
        lambda x: P.causal_lm_loss(x, LABELS), lambda x: F.cross_entropy(x[:-1], LABELS[1:])
    ),
    "linear": Case(
        lambda x, w, b: P.linear_cross_entropy(x, w, LABELS, b, class_weight=CLASS_WEIGHTS, **LOSS),
        lambda x, w, b: exact_loss(x @ w.T + b),
        ((3, 2), (4, 2), (4,)),
    ),
    "attention": Case(
        lambda q, k, bias: P.scaled_dot_product_attention(q, k, k, bias),
        lambda q, k, bias: (q @ k.mT / math.sqrt(2) + bias).softmax(-1) @ k,
        ((2, 3, 2), (2, 4, 2), (4,)),
    ),
    "attention with options": Case(
        lambda q, k, v, bias, sinks: P.scaled_dot_product_attention(
            q, k, v, bias, sinks=sinks, key_lengths=torch.tensor([3]), **ATTENTION
        ),
        exact_attention,
        ((1, 2, 3, 2), (1, 1, 4, 2), (1, 1, 4, 2), (3, 4), (2,)),
    ),
    "rowwise": Case(
        lambda x, w: joined(*norm(x, w, eps=0.1)),
        lambda x, w: joined(
            (x - x.mean(1, True)) / (x.var(1, False, True) + 0.1).sqrt() * w, x.tanh().amax(1)
        ),
        ((3, 4), (4,)),
    ),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def inputs(case, *batch, dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randn(*batch, *each, generator=generator).to(dtype) for each in case.shapes)


def scalar(function):
    return lambda *tensors: function(*tensors).sin().sum()


def gradients(function, case):
    return grad(scalar(function), tuple(range(len(case.shapes))))


@pytest.fixture(autouse=True)
def reference(request, only):
    """The wiring is the same for every implementation, and the reference compiles nothing."""
    with only("simd" if "simd" in request.fixturenames else "ref"):
        yield


@pytest.fixture
def no_formula(monkeypatch):
    monkeypatch.delattr(derived, "evaluate")


def check_grad_and_vmap(case, dtype, **tolerance):
    first, *others = inputs(case, 2, dtype=dtype)
    shared = [each[0] for each in others]
    last_dim = (-1, *[None] * len(others))

    def found(function, first, others, shared):
        return (
            gradients(function, case)(first[0], *shared),
            vmap(function)(first, *others),
            vmap(gradients(function, case), last_dim)(first.movedim(0, -1), *shared),
            gradients(vmap(function), case)(first, *others),
        )

    wide = first.double(), [each.double() for each in others], [each.double() for each in shared]
    ours = found(case.ours, first, others, shared)
    assert_close(ours, found(case.exact, *wide), check_dtype=False, **tolerance)


@each_case
def test_grad_and_vmap_never_use_the_formula(no_formula, case):
    check_grad_and_vmap(case, torch.float64)
    tensors = inputs(case)
    assert_close(jacrev(case.ours)(*tensors), jacrev(case.exact)(*tensors))


@pytest.mark.parametrize(
    "name",
    [name if name == "log_softmax" else slow(name) for name in CASES],
)
def test_grad_and_vmap_on_the_simd_kernels(simd, no_formula, name):
    check_grad_and_vmap(CASES[name], torch.float32, rtol=1e-4, atol=1e-5)


@each_case
def test_nested_and_empty_batches(case):
    tensors = inputs(case, 2, 2)
    expected = vmap(vmap(case.exact))(*tensors)
    assert_close(vmap(vmap(case.ours))(*tensors), expected)
    assert vmap(case.ours)(*inputs(case, 0)).shape == (0, *expected.shape[2:])


@pytest.mark.parametrize("name", ["softmax", "logsumexp", "entropy", "attention", "rowwise"])
def test_vmap_makes_one_call_for_each_pass(monkeypatch, name):
    calls = []
    run = P.bridge.run
    monkeypatch.setattr(P.bridge, "run", lambda *a, **k: calls.append(a) or run(*a, **k))
    vmap(gradients(CASES[name].ours, CASES[name]))(*inputs(CASES[name], 5))
    assert len(calls) == 2


@each_case
def test_forward_mode_and_compositions(case):
    tensors, tangents = inputs(case), inputs(case, seed=1)
    for tool in (
        lambda f: jvp(f, tensors, tangents),
        lambda f: hessian(scalar(f))(*tensors),
        lambda f: jacrev(jacrev(scalar(f)))(*tensors),
        lambda f: jacfwd(jacfwd(scalar(f)))(*tensors),
    ):
        assert_close(tool(case.ours), tool(case.exact))


@each_case
def test_vectorised_jacobians_and_hessians(case):
    functional, tensors = torch.autograd.functional, inputs(case)
    for tool in (
        lambda f: functional.jacobian(f, tensors, vectorize=True),
        lambda f: functional.jacobian(f, tensors, vectorize=True, strategy="forward-mode"),
        lambda f: functional.hessian(scalar(f), tensors, vectorize=True),
    ):
        assert_close(tool(case.ours), tool(case.exact))


@each_case
def test_a_gradient_penalty_under_checkpointing(case):
    def penalised(function):
        tensors = [each.requires_grad_() for each in inputs(case)]
        loss = checkpoint(scalar(function), *tensors, use_reentrant=False)
        torch.autograd.grad(loss, tensors, retain_graph=True)
        first = torch.autograd.grad(loss, tensors, create_graph=True)
        return torch.autograd.grad(loss + sum(each.square().sum() for each in first), tensors)

    assert_close(penalised(case.ours), penalised(case.exact))


@pytest.mark.slow
@each_case
def test_gradcheck_and_gradgradcheck(case):
    torch.manual_seed(0)
    tensors = [each.requires_grad_() for each in inputs(case)]
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(case.ours, tensors, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(case.ours, tensors, check_fwd_over_rev=True, **options)


@each_case
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_trace_needs_no_prim(case):
    traced = torch.jit.trace(case.ours, inputs(case))
    assert "prim_dnn" not in str(traced.graph) and "PythonOp" not in str(traced.graph)
    assert_close(traced(*inputs(case, seed=1)), case.exact(*inputs(case, seed=1)))


@each_case
def test_a_formula_has_the_types_of_the_kernels(case):
    tensors = inputs(case, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        by_formula, _ = jvp(case.ours, tensors, tensors)
        assert_close(by_formula, case.ours(*tensors), rtol=0.02, atol=0.02)


class Everything(torch.nn.Module):
    def forward(self, *tensors):
        remaining = iter(tensors)
        return [case.ours(*[next(remaining) for _ in case.shapes]) for case in CASES.values()]


def all_inputs(**options):
    return tuple(each for case in CASES.values() for each in inputs(case, **options))


def run_onnx(path, tensors):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    pairs = zip(session.get_inputs(), tensors, strict=True)
    return list(map(torch.tensor, session.run(None, {a.name: b.numpy() for a, b in pairs})))


@pytest.mark.parametrize(
    "way",
    [
        slow("module"),
        *(slow(way) for way in ("program", "strict program")),
    ],
)
def test_onnx_runtime_runs_every_function(way, tmp_path):
    pytest.importorskip("onnxscript")
    model, example = Everything().eval(), all_inputs(dtype=torch.float32)
    if way != "module":
        model = torch.export.export(model, example, strict=way == "strict program")
    torch.onnx.export(model, example, tmp_path / "model.onnx", dynamo=True)
    found = run_onnx(tmp_path / "model.onnx", all_inputs(dtype=torch.float32, seed=1))
    expected = [case.exact(*inputs(case, seed=1)).float() for case in CASES.values()]
    assert_close(found, expected)


class Block(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.dropout = dropout

    def forward(self, x):
        y, _ = norm(x, 2.0)
        return P.softmax(P.scaled_dot_product_attention(y, x, x, None, self.dropout, True), -1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dynamo", [slow(True), False])
def test_onnx_with_a_dynamic_length(dynamo, tmp_path):
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    export = functools.partial(torch.onnx.export, f=tmp_path / "model.onnx", dynamo=dynamo)
    example, x = torch.randn(2, 2, 5, 4), torch.randn(2, 2, 9, 4)
    if dynamo:
        export(Block().eval(), (example,), dynamic_shapes=[{2: "length"}])
    else:
        export(Block().eval(), (example,), input_names=["x"], dynamic_axes={"x": {2: "length"}})
    wide = x.double()
    exact = F.scaled_dot_product_attention(F.layer_norm(wide, [4]) * 2, wide, wide, is_causal=True)
    assert_close(run_onnx(tmp_path / "model.onnx", [x]), [exact.softmax(-1).float()])
    with pytest.raises(Exception, match="prim's dropout cannot be exported"):
        export(Block(0.5).eval(), (example,))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmax", "attention", "rowwise", "linear"])
def test_compiled_per_sample_gradients(name):
    case = CASES[name]
    torch.compiler.reset()
    compiled = torch.compile(vmap(gradients(case.ours, case)), fullgraph=True, backend="aot_eager")
    assert_close(compiled(*inputs(case, 2)), vmap(gradients(case.exact, case))(*inputs(case, 2)))


@pytest.mark.slow
def test_opcheck_of_the_ops_with_lists():
    x, weight, bias = inputs(CASES["linear"])
    layer = x, weight, bias, LABELS, None, x.new_ones(()), [True, False, True], "mean", -100, 0.0, 2
    torch.library.opcheck(torch.ops.prim_dnn.linear_cross_entropy_backward, layer)
    tensors = [each.requires_grad_() for each in inputs(CASES["rowwise"])]
    graph = make_fx(lambda x, weight: norm(x, weight))(*tensors).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.prim_dnn.rowwise.default)
    torch.library.opcheck(torch.ops.prim_dnn.rowwise, (tensors, x.new_ones(1), node.args[2]))


@pytest.mark.parametrize("name", ["softmax", "linear", "rowwise"])
def test_functionalize_and_a_mode_that_watches_second_derivatives(name):
    case = CASES[name]
    tensors = inputs(case)
    assert_close(torch.func.functionalize(case.ours)(*tensors), case.exact(*tensors))
    with FlopCounterMode(display=False):
        found = torch.autograd.functional.hessian(scalar(case.ours), tensors)
    assert_close(found, torch.autograd.functional.hessian(scalar(case.exact), tensors))


def test_vmap_over_labels_masks_and_lengths(no_formula):
    (x,) = inputs(CASES["kl"])
    heads = x.expand(2, 1, 3, 4)
    for function, samples in (
        (lambda labels: P.cross_entropy(x, labels), torch.stack([LABELS, LABELS.flip(0)])),
        (lambda kept: P.softmax(x, 1, mask=kept, masked_rows="zero"), KEPT),
        (
            lambda n: P.scaled_dot_product_attention(heads, heads, heads, key_lengths=n),
            torch.tensor([1, 3, 2]),
        ),
    ):
        assert_close(vmap(function)(samples), torch.stack([*map(function, samples)]))


def dropped(x):
    torch.manual_seed(0)
    return P.scaled_dot_product_attention(x, x, x, dropout_p=0.4)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_formula_drops_what_the_kernels_drop():
    (x,) = inputs(Case(None, None, ((2, 2, 5, 3),)))
    assert_close(jvp(dropped, (x,), (x,))[0], dropped(x))
    traced = torch.jit.trace(dropped, x, check_trace=False)
    expected = dropped(x)
    torch.manual_seed(0)
    assert_close(traced(x), expected)
    assert torch.autograd.gradgradcheck(dropped, [x.requires_grad_()], fast_mode=True)


def test_dropout_obeys_the_randomness_of_vmap(no_formula):
    x = inputs(Case(None, None, ((2, 5, 3),)))[0].expand(2, 2, 5, 3)
    same = vmap(grad(scalar(dropped)), randomness="same")(x)
    assert_close(same, grad(scalar(dropped))(x[0]).expand_as(x))
    assert not torch.equal(*vmap(dropped, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(dropped)(x)


def test_hidden_values_reach_no_derivative():
    x = torch.tensor([[0, 1, -math.inf, 2], [math.nan] * 4, [1, 0, -math.inf, 0]]).double()
    for function in (
        lambda x: P.cross_entropy(x, LABELS, softcap=3.0),
        lambda x: P.entropy(x[::2]),
        lambda x: P.divergence(x, x.detach() * 2, kind="js", row_mask=ROWS),
        lambda x: P.softmax(x, 1, mask=KEPT, masked_rows="zero"),
        lambda x: P.logsumexp(x[::2], 0).exp(),
    ):
        assert_close(jacfwd(function)(x), jacrev(function)(x))
        assert jacrev(jacrev(function))(x).isfinite().all()


def test_forward_mode_checks_the_arguments():
    (x,) = inputs(CASES["kl"])
    for function, cause in (
        (lambda x: P.cross_entropy(x, LABELS.abs()), "row 1"),
        (lambda x: P.softmax(x, 1, mask=KEPT.long()), "mask"),
    ):
        with pytest.raises(prim.InvalidArguments, match=cause):
            jvp(function, (x,), (x,))


def test_a_second_derivative_notices_a_changed_layer():
    x, weight, _ = inputs(CASES["linear"])
    loss = P.linear_cross_entropy(x.requires_grad_(), weight, LABELS)
    weight.mul_(2)
    with pytest.raises(prim.InvalidArguments, match="changed in place"):
        torch.autograd.grad(loss, x, create_graph=True)


@pytest.mark.parametrize("name", row_formula.ON_ELEMENTS)
def test_each_operation_of_a_row_function(name):
    operation = OPERATIONS[name]
    is_unary = name in ("rint", "detach", "isfinite", "isnan", "invert")
    count = len(operation.gradients) or (1 if is_unary else 2)
    arrays = list(np.random.default_rng(0).integers(1, 9, (count, 20)) / 2.7)
    arrays[: operation.conditions] = [each > 1 for each in arrays[: operation.conditions]]
    found = row_formula.ON_ELEMENTS[name](*map(torch.tensor, arrays))
    assert_close(found, torch.tensor(operation.evaluate(*arrays)))


def test_every_differentiable_operation_has_a_formula():
    differentiable = {name for name, operation in OPERATIONS.items() if operation.gradients}
    assert differentiable <= {*row_formula.ON_ELEMENTS, *row_formula.ON_ROWS, "spread"}
