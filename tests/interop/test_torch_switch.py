"""`accelerate`: PyTorch's own functions give what they did, and prim serves the large calls."""

import contextlib
import math
import threading

import pytest
from helpers import run, slow

torch = pytest.importorskip("torch")
F = torch.nn.functional
from torch import nn  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as attend  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from prim.interop import torch as P  # noqa: E402
from prim.interop.torch.switch import thresholds  # noqa: E402

ATTENTION = "scaled_dot_product_attention"
NAMES = ATTENTION, "softmax", "log_softmax", "logsumexp", "cross_entropy"
LABELS = torch.tensor([1, -100, 3])
KEPT = torch.ones(5, 5).bool().tril()
pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|torch.jit|Converting mask)")


@pytest.fixture
def any_size(monkeypatch, only):
    """Small calls are served too, by the reference, which compiles nothing."""
    for name, value in vars(thresholds).items():
        if isinstance(value, thresholds.Threshold):
            monkeypatch.setattr(thresholds, name, thresholds.Threshold(1, 1))
    monkeypatch.setattr(thresholds, "MULTI_HEAD", 1)
    monkeypatch.setattr(thresholds, "FEW_QUERIES", 1)
    with only("ref"):
        yield


def random(*shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def used(served):
    assert tuple(served.counts) == NAMES
    return {name: count for name, count in served.counts.items() if count}


def outcome(function, *tensors):
    leaves = [each.detach().requires_grad_() for each in tensors]
    result = function(*leaves)
    return result, torch.autograd.grad(result, leaves, random(*result.shape, dtype=result.dtype))


def check(function, *tensors, **tolerance):
    """The result, its strides and its gradients are PyTorch's. It gives what was served."""
    expected = outcome(function, *tensors)
    with P.accelerate() as served:
        found = outcome(function, *tensors)
    assert_close(found, expected, equal_nan=True, **tolerance)
    assert found[0].stride() == expected[0].stride()
    return served


SPELLINGS = {
    "softmax": [
        lambda x: x.softmax(0),
        lambda x: torch.softmax(x.mT, -1),
        lambda x: torch.special.softmax(x, 1),
        lambda x: F.softmax(x, 1, dtype=torch.float64),
        nn.Softmax(1),
    ],
    "log_softmax": [lambda x: x.log_softmax(0), nn.LogSoftmax(1)],
    "logsumexp": [lambda x: x.logsumexp(1), lambda x: torch.logsumexp(x, (0, 1), True)],
    "cross_entropy": [
        lambda x: F.cross_entropy(x, LABELS),
        lambda x: F.cross_entropy(x, LABELS.abs() % 4, ignore_index=3, reduction="sum"),
        lambda x: F.cross_entropy(x, LABELS, x.new_tensor([1, 2, 3, 4]), label_smoothing=0.1),
        lambda x: nn.CrossEntropyLoss(reduction="none")(x, LABELS),
        lambda x: F.cross_entropy(x, x.sigmoid(), reduction="sum"),
    ],
    ATTENTION: [
        lambda x: attend(x, x, x, is_causal=True),
        lambda x: torch.ops.aten.scaled_dot_product_attention(x[None], x[None], x[None], scale=0.3),
    ],
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", NAMES)
def test_every_spelling_is_served(any_size, name, dtype):
    x = random(3, 4, dtype=dtype)
    tolerance = {"rtol": 0.03, "atol": 0.03} if dtype == torch.bfloat16 else {}
    for function in SPELLINGS[name]:
        assert used(check(function, x, **tolerance)) == {name: 1}
        with torch.inference_mode(), P.accelerate() as served:
            found = function(x)
        assert_close(found, function(x), **tolerance)
        assert used(served) == {name: 1}


@pytest.mark.slow
def test_large_calls_run_on_the_simd_kernels(simd):
    def model(x):
        attended = attend(x, x, x).flatten(0, 2)
        loss = F.cross_entropy(attended, torch.arange(len(attended)) % 64)
        return attended.softmax(1) + attended.log_softmax(1) + attended.logsumexp(1, True) + loss

    x = random(2, 8, 130, 64, dtype=torch.float32) / 2
    with P.accelerate() as served:
        found = outcome(model, x)
    assert served.counts == dict.fromkeys(NAMES, 1)
    assert_close(found, outcome(model, x.double()), check_dtype=False, rtol=1e-4, atol=1e-4)


def test_small_calls_are_pytorchs_own_and_the_report_says_so():
    for name, functions in SPELLINGS.items():
        report = f"prim served no calls\nleft to PyTorch:\n  {name}: 1 (too small to gain)"
        for function in functions:
            assert str(check(function, random(3, 4), rtol=0, atol=0)) == report


@pytest.mark.parametrize(
    "query",
    [
        random(2, 4, 5, 8),
        random(2, 5, 4, 8).transpose(1, 2),
        random(5, 2, 4, 8).permute(1, 2, 0, 3),
        random(2, 5, 3, 4, 8)[:, :, 0].transpose(1, 2),
        random(1, 4, 5, 8).expand(2, 4, 5, 8),
        random(2, 4, 8, 5).mT,
    ],
    ids=lambda query: str(query.stride()),
)
def test_attention_has_pytorchs_strides(any_size, query):
    key, bias = random(2, 2, 5, 8), random(5, 5)
    for function in (
        lambda q, k, b: attend(q, k, k, KEPT, enable_gqa=True) + 0 * b[0, 0],
        lambda q, k, b: attend(q, k, k[..., :3], b, enable_gqa=True),
    ):
        assert used(check(function, query, key, bias)) == {ATTENTION: 1}
    with P.accelerate():
        assert attend(query, query, query, dropout_p=0.5).is_contiguous()


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("place", [(1,), (1, 2), (2, 0)])
def test_special_values_are_pytorchs(any_size, special, place):
    x, plain = random(3, 4), random(1, 1, 3, 4, seed=1)
    x[place] = special
    hides_two = torch.tensor([[True, False, False]])
    for function in (
        *(each for name in NAMES for each in SPELLINGS[name]),
        lambda x: F.cross_entropy(x, torch.eye(3, 4).double()),
        lambda x: attend(plain, x[None, None], plain, hides_two),
        lambda x: attend(plain, plain, x[None, None], hides_two),
        lambda x: attend(plain, plain, plain, x[:, :3]),
    ):
        check(function, x)


def test_a_mean_over_nothing_is_nan(any_size):
    served = check(lambda x: F.cross_entropy(x, torch.full((3,), -100)), random(3, 4))
    assert "cross_entropy: 1 (NaN, infinity or an empty result)" in str(served)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.softmax(2),
        lambda x: x.long().softmax(1),
        lambda x: x.softmax(1, torch.int32),
        lambda x: x.softmax(1, torch.float8_e4m3fn),
        lambda x: x.logsumexp((1, 1)),
        lambda x: F.cross_entropy(x, LABELS + 1),
        lambda x: F.cross_entropy(x, LABELS.int()),
        lambda x: F.cross_entropy(x, LABELS[:2]),
        lambda x: F.cross_entropy(x, LABELS[:1]),
        lambda x: F.cross_entropy(x, LABELS, torch.ones(4)),
        lambda x: F.cross_entropy(x, LABELS, x[0, :1]),
        lambda x: F.cross_entropy(x, LABELS, label_smoothing=2.0),
        lambda x: F.cross_entropy(x, x, ignore_index=1),
        lambda x: attend(x.float(), x.bfloat16(), x.bfloat16()),
        lambda x: attend(x, x[:, :2], x),
        lambda x: attend(x, x, x, KEPT),
        lambda x: attend(x, x, x, KEPT[:3, :3], is_causal=True),
        lambda x: attend(x, x, x, KEPT[:3, :3].long()),
        lambda x: attend(x, x, x, dropout_p=1.5),
        lambda x: attend(x.expand(4, 3, 4), x.expand(2, 3, 4), x.expand(2, 3, 4)),
    ],
)
@pytest.mark.parametrize("is_large", [False, True])
def test_errors_are_pytorchs(request, call, is_large):
    if is_large:
        request.getfixturevalue("any_size")
    errors = []
    for context in (contextlib.nullcontext, P.accelerate):
        with context(), pytest.raises((RuntimeError, IndexError, ValueError)) as caught:
            call(random(3, 4))
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_a_program_may_overwrite_what_pytorch_does_not_save(any_size):
    def attention(x):
        query, mask = x * 1, KEPT[:3, :3].clone()
        result = attend(query, query, x, mask)
        query.zero_(), mask.zero_()
        return result.mul_(2)

    def loss(x):
        logits = x * 1
        result = F.cross_entropy(logits, LABELS)
        logits.zero_()
        return result.div_(2)

    assert used(check(attention, random(3, 4))) == {ATTENTION: 1}
    assert used(check(loss, random(3, 4))) == {"cross_entropy": 1}


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_drops_the_same_entries(only, use_reentrant):
    def gradient(call):
        torch.manual_seed(0)
        x = random(2, 70, 4).requires_grad_()
        call(lambda x: attend(x, x, x, dropout_p=0.5), x).sum().backward()
        return x.grad

    with only("ref"), P.accelerate() as served:
        found = gradient(lambda f, x: checkpoint(f, x, use_reentrant=use_reentrant))
        assert_close(found, gradient(lambda f, x: f(x)))
    assert used(served)[ATTENTION] >= 2


def encoder(**options):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True, dtype=torch.float64)
    return nn.TransformerEncoder(layer, 2, **options)


PADDING = torch.arange(5) >= torch.tensor([[5], [2], [3]])


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    "masks",
    [
        {},
        {"mask": ~KEPT},
        {"src_key_padding_mask": PADDING},
        {"mask": ~KEPT, "src_key_padding_mask": PADDING},
    ],
    ids=lambda masks: "+".join(masks),
)
def test_the_encoder_in_training_and_on_its_fast_path(any_size, masks, is_nested):
    model, x = encoder(enable_nested_tensor=is_nested), random(3, 5, 8)
    assert used(check(lambda x: model(x, **masks), x)) == {ATTENTION: 2}
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            expected = model.eval()(x, **masks)
            with P.accelerate() as served:
                assert_close(model(x, **masks), expected, check_stride=True)
        assert used(served) == {ATTENTION: 2}


def test_the_fast_path_with_a_sequence_of_only_padding(any_size):
    x, padding = random(3, 5, 8), PADDING | torch.tensor([[False], [True], [False]])
    for is_nested in (False, True):
        model = encoder(enable_nested_tensor=is_nested).eval().requires_grad_(False)
        with P.accelerate():
            found = model(x, src_key_padding_mask=padding)
        assert_close(found, model(x, src_key_padding_mask=padding), equal_nan=True)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "softmax"),
        ({"average_attn_weights": False, "key_padding_mask": PADDING}, "softmax"),
        ({"need_weights": False, "attn_mask": ~KEPT}, ATTENTION),
    ],
)
def test_multi_head_attention(any_size, is_training, options, name):
    module, x = encoder().layers[0].self_attn.train(is_training), random(3, 5, 8)
    with torch.set_grad_enabled(is_training):
        expected = module(x, x, x, **options)
        with P.accelerate() as served:
            assert_close(module(x, x, x, **options), expected, check_stride=True)
    assert used(served) == {name: 1}


def dispatch_tables():
    ops = "softmax.int", "logsumexp", ATTENTION, "_native_multi_head_attention"
    return [torch._C._dispatch_dump_table(f"aten::{op}") for op in ops]


def test_it_nests_in_any_order_and_leaves_nothing_behind(any_size):
    before, x = dispatch_tables(), random(3, 4)
    outer = P.accelerate()
    x.softmax(0)
    with pytest.raises(KeyError), P.accelerate() as inner:
        x.softmax(0)
        outer.restore(), outer.restore()
        x.softmax(0), x.softmax(0)
        raise KeyError
    x.softmax(0)
    assert (used(outer), used(inner)) == ({"softmax": 2}, {"softmax": 3})
    assert str(inner) == "prim served:\n  softmax: 3"
    assert dispatch_tables() == before


def test_it_serves_every_thread(any_size):
    x, found = random(3, 4), []
    threads = [threading.Thread(target=lambda: found.append(x.softmax(1))) for _ in range(4)]
    with P.accelerate() as served:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert_close(found, [x.softmax(1)] * 4)
    assert used(served) == {"softmax": 4}


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="this PyTorch is too old")
def test_it_may_be_restored_while_other_threads_call():
    code = """
import threading, time, torch, prim.interop.torch as P
def work():
    while not done.is_set():
        assert torch.ones(2).softmax(0).tolist() == [0.5, 0.5]
done = threading.Event()
threads = [threading.Thread(target=work) for _ in range(3)]
[thread.start() for thread in threads]
for _ in range(200):
    with P.accelerate():
        time.sleep(0.001)
done.set()
"""
    assert "Error" not in run("-c", code).stderr


def everything(x):
    attended = F.scaled_dot_product_attention(x, x, x)
    return F.cross_entropy(attended.log_softmax(0), x.softmax(1)) + x.logsumexp(0)


def with_a_graph_break(x):
    """The compiler skips the inner function, but would take on any Python that it calls."""
    return torch.compiler.disable(lambda x: x.softmax(0) + x.logsumexp(0), recursive=False)(x) * 2


def second_derivative(x):
    return torch.autograd.grad(everything(x).sum(), x, create_graph=True)[0]


def with_autocast(x):
    with torch.autocast("cpu"):
        return everything(x.float())


class Everything(nn.Module):
    def forward(self, x):
        return everything(x)


TOOLS = {
    "script": lambda x: torch.jit.script(everything)(x),
    "trace": lambda x: torch.jit.trace(everything, x.detach())(x),
    "func": lambda x: torch.vmap(torch.func.hessian(everything))(x[None]),
    "second derivative": second_derivative,
    "compile": lambda x: torch.compile(everything, fullgraph=True, backend="aot_eager")(x),
    "dynamic": lambda x: torch.compile(everything, dynamic=True, backend="eager")(x),
    "graph break": lambda x: torch.compile(with_a_graph_break, backend="aot_eager")(x),
    "export": lambda x: torch.export.export(Everything(), (x,)).run_decompositions().module()(x),
    "inductor": lambda x: torch.compile(everything, fullgraph=True)(x),
}


@pytest.mark.parametrize(
    "tool",
    [
        *list(TOOLS)[:4],
        *map(slow, list(TOOLS)[4:-1]),
        slow("inductor"),
    ],
)
def test_pytorchs_tools_are_unharmed(any_size, tool):
    x = random(3, 4)
    with P.accelerate():  # first, so that nothing is compiled without it
        found = outcome(TOOLS[tool], x)
    assert_close(found, outcome(TOOLS[tool], x))


@pytest.mark.slow
@pytest.mark.parametrize("first", ["on", "off"])
def test_compiling_on_one_side_of_the_switch_leaves_the_other_right(first):
    """The compiler's dispatcher remembers kernels, and a stale entry gives wrong gradients."""
    per_sample = torch.vmap(torch.func.grad(lambda x: everything(x).sum()))
    x = random(2, 3, 4)
    expected = per_sample(x)
    for side in (first, "on" if first == "off" else "off"):
        with P.accelerate() if side == "on" else contextlib.nullcontext():
            for compiled in ("dynamic", "compile"):
                torch.compiler.reset()
                outcome(TOOLS[compiled], x[0])
            found = torch.compile(per_sample, fullgraph=True, backend="aot_eager")(x)
        assert_close(found, expected)


def test_autocast(any_size):
    served = check(with_autocast, random(3, 4), rtol=0.05, atol=0.05)
    assert served.counts == dict.fromkeys(NAMES, 1)


def test_other_kinds_of_tensor_and_a_chosen_backend_go_to_pytorch(any_size):
    class Tagged(torch.Tensor):
        pass

    x = random(3, 4)
    nested = torch.nested.nested_tensor([x, x[:2]])
    expected = everything(x)
    with P.accelerate() as served:
        assert everything(x.to("meta")).is_meta
        assert type(everything(x.as_subclass(Tagged))) is Tagged
        assert_close(nested.softmax(-1)[1], x[:2].exp() / x[:2].exp().sum(1, True))
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            attend(x, x, x)
    assert not used(served) and "the program chose a backend" in str(served)
    assert_close(everything(x), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [slow(torch.float64), slow(torch.bfloat16)])
def test_pytorchs_own_samples(any_size, dtype):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    tolerance = {"rtol": 0.05, "atol": 0.1} if dtype == torch.bfloat16 else {}
    counts = dict.fromkeys(NAMES, 0)
    for info in op_db:
        if (name := info.name.removeprefix("nn.functional.")) not in NAMES:
            continue
        torch.manual_seed(0)
        for sample in info.sample_inputs("cpu", dtype):
            options = sample.kwargs | ({"dropout_p": 0.0} if name == ATTENTION else {})

            def call(x, info=info, sample=sample, options=options):
                return info.op(x, *sample.args, **options)

            if dtype == torch.bfloat16 and name == ATTENTION:
                for tensor in (sample.input, *sample.args[:2]):
                    tensor.div_(4)  # or the rounding in both libraries' gradients passes 0.1
            counts[name] += check(call, sample.input, **tolerance).counts[name]
    assert min(counts.values()) >= 5, counts
