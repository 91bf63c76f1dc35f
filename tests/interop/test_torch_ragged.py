"""varlen_attn and jagged tensors, called directly and under `accelerate`."""

import itertools
import math
from types import SimpleNamespace

import pytest
from helpers import slow

import prim

torch = pytest.importorskip("torch")
F = torch.nn.functional
from torch.testing import assert_close  # noqa: E402

from prim.interop import torch as P  # noqa: E402
from prim.interop.torch import attention_operators, bridge  # noqa: E402

ATTENTION = "scaled_dot_product_attention"
# An empty sequence, one with more queries than keys, and a lone query.
QUERIES = torch.tensor([0, 3, 3, 8, 9], dtype=torch.int32)
KEYS = torch.tensor([0, 5, 6, 9, 13], dtype=torch.int32)
USED = torch.tensor([4, 0, 3, 2], dtype=torch.int32)
WITH_LSE = SimpleNamespace(lse=True)


@pytest.fixture
def ref(only):
    with only("ref"):
        yield


def random(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def inputs(kv_heads=2, dtype=torch.float64):
    shapes = (9, 4, 8), (13, kv_heads, 8), (13, kv_heads, 8)
    return [random(*shape, seed=seed).to(dtype) for seed, shape in enumerate(shapes)]


def exact(query, key, value, window=(-1, -1), used=None, scale=None, top_left=False):
    """The result and the logsumexp, from a loop over the sequences in float64."""
    group = query.shape[1] // key.shape[1]
    key, value = (each.double().repeat_interleave(group, 1) for each in (key, value))
    left, right = (math.inf if side < 0 else side for side in window)
    results, logsumexps = [], []
    for n, (start, stop) in enumerate(itertools.pairwise(map(int, QUERIES))):
        keys = slice(KEYS[n], KEYS[n + 1] if used is None else KEYS[n] + used[n])
        scores = torch.einsum("ihd,jhd->hij", query[start:stop].double(), key[keys])
        rows, columns = scores.shape[1:]
        places = torch.arange(rows)[:, None] + (0 if top_left else columns - rows)
        ahead = torch.arange(columns) - places
        weights = (scores * (scale or 8**-0.5)).exp() * ((ahead >= -left) & (ahead <= right))
        sums = weights.sum(-1, keepdim=True)
        shares = weights / torch.where(sums > 0, sums, 1)
        results.append(torch.einsum("hij,jhd->ihd", shares, value[keys]))
        logsumexps.append(sums.detach().log().squeeze(-1))
    return torch.cat(results), torch.cat(logsumexps, 1)


def outcome(function, tensors):
    """The function's outputs, and then the gradients of the first."""
    leaves = [each.detach().requires_grad_() for each in tensors]
    result, *others = function(*leaves)
    gradients = torch.autograd.grad(result, leaves, random(*result.shape, seed=9).to(result.dtype))
    return [each.double() for each in (result, *others, *gradients)]


def varlen(query, key, value, attend=P.varlen_attn, starts=(QUERIES, KEYS), **options):
    options = {"enable_gqa": True, "return_aux": WITH_LSE, **options}
    return attend(query, key, value, *starts, 5, 5, **options)


@pytest.mark.parametrize("used", [None, USED])
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (1, 0), (0, 2), (1, -1)])
def test_varlen_attn_and_its_gradients(ref, window, used):
    found = outcome(lambda *x: varlen(*x, window_size=window, seqused_k=used, scale=0.3), inputs())
    assert_close(found, outcome(lambda *x: exact(*x, window, used, 0.3), inputs()))
    assert found[0].is_contiguous()


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-2)])
def test_varlen_attn_on_the_kernels(simd, dtype, tolerance):
    tensors = inputs(dtype=dtype)
    found = outcome(lambda *x: varlen(*x, window_size=(-1, 0), seqused_k=USED), tensors)
    expected = outcome(lambda *x: exact(*x, (-1, 0), USED), tensors)
    assert_close(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"enable_gqa": False}, "grouped heads need enable_gqa"),
        ({"window_size": (1, 2, 3)}, "window_size: expected two integers"),
        ({"return_aux": True}, "return_aux: expected an AuxRequest"),
        ({"starts": (QUERIES.float(), KEYS)}, "cu_seq_q: expected a vector of int32"),
        ({"starts": (QUERIES, [0, 13])}, "cu_seq_k: expected a torch.Tensor"),
        ({"starts": (QUERIES, KEYS * 2)}, "key_starts: expected 0 to the 13 tokens"),
        ({"seqused_k": USED + 2}, "key_lengths: expected 0 to 5"),
    ],
)
def test_bad_arguments_are_named(ref, change, message):
    with pytest.raises(prim.InvalidArguments, match=message):
        varlen(*inputs(), **change)


def test_a_block_table_is_refused():
    with pytest.raises(prim.Unimplemented, match="block_table"):
        varlen(*inputs(), seqused_k=USED, block_table=torch.zeros(4, 1, dtype=torch.int32))


def test_only_a_call_that_needs_the_logsumexp_asks_for_it(ref, monkeypatch):
    asked, call = [], bridge.call

    def recorded(signature, arguments, *others, only_if_planned=False):
        if only_if_planned:
            asked.append(arguments["return_logsumexp"])
        return call(signature, arguments, *others, only_if_planned)

    monkeypatch.setattr(bridge, "call", recorded)
    x = random(2, 3, 4)
    P.scaled_dot_product_attention(x, x, x)
    varlen(*inputs(), return_aux=None)
    varlen(*inputs())
    with torch.no_grad():
        P.scaled_dot_product_attention(x.requires_grad_(), x, x)
    P.scaled_dot_product_attention(x, x, x)
    assert asked == [False, False, True, False, True]


def ours(*tensors):
    return varlen(*tensors, window_size=(2, 0), seqused_k=USED)


def theirs(*tensors):
    return exact(*tensors, (2, 0), USED)


def loss_of(attend):
    return lambda *tensors: attend(*tensors)[0].square().sum()


def per_sample_gradients(attend):
    batch = [torch.stack([each, each.flip(0)]) for each in inputs()]
    return torch.func.vmap(torch.func.grad(loss_of(attend), (0, 1, 2)))(*batch)


def forward_mode(attend):
    outputs, tangents = torch.func.jvp(attend, tuple(inputs()), tuple(x.cos() for x in inputs()))
    return outputs, tangents[0]


def second_derivatives(attend):
    return torch.autograd.functional.hvp(loss_of(attend), tuple(inputs()), tuple(inputs()))


def vectorized_jacobian(attend):
    jacobian = torch.autograd.functional.jacobian
    return jacobian(lambda *x: attend(*x)[0][:, 0, 0], tuple(inputs()), vectorize=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "tool", [per_sample_gradients, slow(forward_mode), second_derivatives, vectorized_jacobian]
)
def test_the_toolbox(ref, tool):
    assert_close(tool(ours), tool(theirs))


class Model(torch.nn.Module):
    def forward(self, query, key, value, *starts):
        return varlen(query, key, value, starts=starts, window_size=(2, 0))


def traced(example, _path):
    return torch.jit.trace(Model(), example)


def compiled(example, _path):
    model = torch.compile(Model(), fullgraph=True, backend="aot_eager", dynamic=True)
    model(*example)
    return model


def exported(example, path):
    torch.export.save(torch.export.export(Model(), example), path / "model.pt2")
    return torch.export.load(path / "model.pt2").module()


def other_example():
    return *inputs(), QUERIES.new_tensor([0, 1, 2, 3, 9]), KEYS.new_tensor([0, 2, 4, 6, 13])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("capture", [traced, slow(compiled), slow(exported)])
def test_a_graph_is_right_for_other_starts(ref, capture, tmp_path):
    model = capture(other_example(), tmp_path)
    found = outcome(lambda *x: model(*x, QUERIES, KEYS), inputs())
    assert_close(found, outcome(lambda *x: exact(*x, (2, 0)), inputs()))


@pytest.mark.slow
def test_onnx(tmp_path):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    tensors = inputs(dtype=torch.float32)
    example = *tensors, *other_example()[3:]
    torch.onnx.export(Model().eval(), example, tmp_path / "model.onnx", dynamo=True)
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    pairs = zip(session.get_inputs(), (*tensors, QUERIES, KEYS), strict=True)
    found = session.run(None, {place.name: tensor.numpy() for place, tensor in pairs})
    assert_close([*map(torch.tensor, found)], [each.float() for each in exact(*tensors, (2, 0))])


def as_jagged(values, starts):
    return torch.nested.nested_tensor_from_jagged(values, starts.long()).transpose(1, 2)


def on_jagged(attend, **options):
    def function(query, key, value):
        query = as_jagged(query, QUERIES)
        result = attend(query, as_jagged(key, KEYS), as_jagged(value, KEYS), **options)
        assert result.shape == query.shape
        return [result.transpose(1, 2).values()]

    return function


def exact_for_jagged(is_causal):
    return lambda *x: exact(*x, (-1, 0 if is_causal else -1), top_left=True)[:1]


@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged_tensors(ref, is_causal):
    function = on_jagged(P.scaled_dot_product_attention, is_causal=is_causal, enable_gqa=True)
    assert_close(outcome(function, inputs()), outcome(exact_for_jagged(is_causal), inputs()))


def test_the_formula_has_the_kernels_dropout_and_sinks(ref):
    """Batched gradients come from the formula."""
    sinks = random(4).requires_grad_()
    leaves = [each.requires_grad_() for each in inputs()]
    options = {"dropout_p": 0.3, "softcap": 2.0, "sinks": sinks, "window": (1, 1)}
    arguments = attention_operators.arguments_of(
        *[each.transpose(0, 1) for each in leaves],
        starts=attention_operators.Starts(QUERIES, KEYS),
        query_offset=0,
        **options,
    )
    result, _ = attention_operators.attend(arguments)
    grad, leaves = random(*result.shape), [*leaves, sinks]
    by_kernels = torch.autograd.grad(result, leaves, grad, retain_graph=True)
    by_formula = torch.autograd.grad(result, leaves, grad[None], is_grads_batched=True)
    assert_close([each[0] for each in by_formula], list(by_kernels))


def test_jagged_tensors_without_heads(ref):
    tensors = [each[:, :1] for each in inputs()]
    pairs = zip(tensors, (QUERIES, KEYS, KEYS), strict=True)
    jagged = [torch.nested.nested_tensor_from_jagged(x[:, 0], starts) for x, starts in pairs]
    assert_close(P.scaled_dot_product_attention(*jagged).values(), exact(*tensors)[0][:, 0])


@pytest.mark.slow
def test_compiled_jagged_attention(ref):
    model = torch.compile(P.scaled_dot_product_attention, fullgraph=True, backend="aot_eager")

    def function(query, key, value):
        offsets = KEYS.long()
        tensors = as_jagged(query, QUERIES), as_jagged(key, offsets), as_jagged(value, offsets)
        return [model(*tensors, is_causal=True, enable_gqa=True).transpose(1, 2).values()]

    assert_close(outcome(function, inputs()), outcome(exact_for_jagged(True), inputs()))


def test_jagged_tensors_that_do_not_fit_are_named(ref):
    attend = P.scaled_dot_product_attention
    values = inputs()[1]
    x = as_jagged(values, KEYS)
    with pytest.raises(prim.InvalidArguments, match=r"key: .* got a dense tensor"):
        attend(x, values, values)
    with pytest.raises(prim.InvalidArguments, match="attn_mask: jagged tensors take none"):
        attend(x, x, x, torch.ones(1, 1))
    with pytest.raises(prim.InvalidArguments, match="value: expected sequences as long"):
        attend(x, x, as_jagged(values, torch.tensor([0, 1, 2, 3, 13])))
    with pytest.raises(prim.InvalidArguments, match=r"query: expected \[batch, heads, ragged"):
        attend(*[x.transpose(1, 2)] * 3)


def test_holes_are_refused_with_advice_that_works(ref):
    query, key, _ = inputs(kv_heads=4)
    holed = torch.nested.nested_tensor_from_jagged(key, KEYS.long(), USED.long())

    def attend(keys):
        return P.scaled_dot_product_attention(as_jagged(query, QUERIES), keys, keys)

    with pytest.raises(prim.Unimplemented, match=r"key: .* holes .* contiguous\(\)"):
        attend(holed.transpose(1, 2))
    found = attend(holed.contiguous().transpose(1, 2))
    assert_close(found.transpose(1, 2).values(), exact(query, key, key, used=USED)[0])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_switch_serves_jagged_tensors(ref, is_causal):
    def attend(*tensors, **options):
        result = F.scaled_dot_product_attention(*tensors, **options)
        result.values().detach().mul_(1)  # PyTorch's result may be overwritten
        return result

    with P.accelerate() as served:
        found = outcome(on_jagged(attend, is_causal=is_causal), inputs(kv_heads=4))
    assert served.counts[ATTENTION] == 1
    assert_close(found, outcome(exact_for_jagged(is_causal), inputs(kv_heads=4)))
    with pytest.raises(RuntimeError, match="No viable backend"):
        on_jagged(attend, is_causal=True)(*inputs(kv_heads=4))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_the_switch_leaves_nan_and_a_ragged_batch_of_dense_tokens_to_pytorch(ref):
    x = as_jagged(inputs()[0].index_fill(0, torch.tensor(0), math.nan), QUERIES)
    images = torch.nested.nested_tensor_from_jagged(random(9, 2, 3, 8), QUERIES)
    with P.accelerate() as served:
        F.scaled_dot_product_attention(x, x, x)
        F.scaled_dot_product_attention(images, images, images)
    assert f"{ATTENTION}: 1 (NaN" in str(served)
    assert f"{ATTENTION}: 1 (too small" in str(served)  # PyTorch's own dense call


def test_the_switch_leaves_a_wrong_jagged_call_to_pytorch(ref):
    x = as_jagged(inputs()[0], QUERIES)
    with P.accelerate() as served, pytest.raises(ValueError, match="Masks are not yet supported"):
        F.scaled_dot_product_attention(x, x, x, attn_mask=torch.ones(1, 1))
    assert served.counts[ATTENTION] == 0


@pytest.mark.parametrize("backend", [None, slow("aot_eager")])
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (1, 2)])
def test_the_switch_serves_pytorchs_varlen_attn(ref, window, backend):
    attend = pytest.importorskip("torch.nn.attention.varlen").varlen_attn
    attend = torch.compile(attend, backend=backend, fullgraph=True) if backend else attend
    tensors = inputs(dtype=torch.float32)
    with P.accelerate() as served:
        found = outcome(lambda *x: varlen(*x, attend, window_size=window, scale=0.3), tensors)
    assert served.counts[ATTENTION] == 1
    expected = outcome(lambda *x: exact(*x, window, scale=0.3), tensors)
    assert_close(found, expected, atol=1e-5, rtol=1e-5)
    with pytest.raises(NotImplementedError, match="_flash_attention_forward"):
        varlen(*tensors, attend, window_size=window)


def test_the_switch_serves_a_cache_and_an_output_tensor(ref):
    module = pytest.importorskip("torch.nn.attention.varlen")
    out = torch.empty_like(inputs()[0])
    with P.accelerate() as served:
        varlen(
            *inputs(), lambda *x, **named: module.varlen_attn_out(out, *x, **named), seqused_k=USED
        )
        query, key, value = inputs()
        with pytest.raises(prim.Unimplemented, match="block_table"):
            varlen(query, key[None], value[None], module.varlen_attn, block_table=USED[:, None])
    assert served.counts[ATTENTION] == 1
    assert_close(out, exact(*inputs(), used=USED)[0])
