"""scaled_dot_product_attention beside PyTorch's own, in float64."""

import functools

import pytest
from helpers import slow

import prim

torch = pytest.importorskip("torch")
from torch.nn.attention.bias import causal_lower_right, causal_upper_left  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from prim.interop import torch as P  # noqa: E402
from prim.interop.torch import scaled_dot_product_attention as attend  # noqa: E402

theirs = torch.nn.functional.scaled_dot_product_attention
pytestmark = pytest.mark.usefixtures("simd")


def leaves(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(each, generator=generator).to(dtype).requires_grad_() for each in shapes]


def result_and_gradients(function, inputs):
    result = function(*inputs)
    weights = torch.linspace(-1, 2, result.numel()).reshape(result.shape).to(result.dtype)
    return result, *torch.autograd.grad(result, inputs, weights)


def assert_alike(ours, reference, inputs, tolerance=1e-5):
    doubles = [each.detach().double().requires_grad_() for each in inputs]
    pairs = zip(
        result_and_gradients(ours, inputs), result_and_gradients(reference, doubles), strict=True
    )
    for got, expected in pairs:
        scale = max(expected.abs().max().item(), 1)
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=tolerance * scale)


USUAL = (2, 4, 70, 32), (2, 4, 90, 32), (2, 4, 90, 16)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (USUAL, {}),
        (USUAL, {"is_causal": True, "scale": 0.3}),
        (USUAL, {"dropout_p": 1.0}),
        (((70, 32), (90, 32), (90, 16)), {}),
        (((2, 4, 70, 32), (2, 2, 90, 32), (2, 2, 90, 16)), {"enable_gqa": True}),
        (((2, 4, 70, 32), (2, 2, 90, 32), (2, 1, 90, 16)), {"enable_gqa": True}),
        (((1, 4, 70, 32), (2, 1, 90, 32), (4, 90, 16)), {}),
        slow(USUAL, {"attn_mask": torch.arange(90) % 3 > torch.arange(70)[:, None] % 4}),
        slow((*USUAL, (4, 70, 90)), {}),
    ],
)
def test_it_means_what_pytorchs_does(shapes, options):
    functions = (functools.partial(each, **options) for each in (attend, theirs))
    assert_alike(*functions, leaves(*shapes))


def test_a_causal_bias():
    bias = causal_lower_right(70, 90)
    mask = torch.ones(70, 90, dtype=torch.bool).tril(20)
    assert_alike(lambda *x: attend(*x, bias), lambda *x: theirs(*x, mask), leaves(*USUAL))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_a_causal_bias_must_fit_the_call():
    inputs = leaves((2, 5, 8), (2, 9, 8), (2, 9, 8))
    for make in (causal_lower_right, causal_upper_left):
        for sizes in ((5, 5), (9, 9), (9, 5)):
            with pytest.raises(prim.InvalidArguments, match="for 5 queries and 9 keys"):
                attend(*inputs, make(*sizes))
    for options in ({"is_causal": True}, {"query_offset": 2}):
        with pytest.raises(prim.InvalidArguments, match="has the query offset 4"):
            attend(*inputs, causal_lower_right(5, 9), **options)
    expected = theirs(*[each.double() for each in inputs], is_causal=True).float()
    torch.testing.assert_close(attend(*inputs, causal_upper_left(5, 9), is_causal=True), expected)


def test_a_causal_bias_is_never_read_as_a_tensor():
    x, bias = torch.ones(2, 5, 9), causal_lower_right(5, 9)
    for call in (lambda: P.softmax(x, -1, mask=bias), lambda: prim.softmax(x, mask=bias)):
        with pytest.raises(prim.InvalidArguments, match="mask: a CausalBias holds no values"):
            call()


def test_results_keep_the_order_of_transposed_views():
    inputs = [each.transpose(1, 2) for each in leaves(*[(2, 70, 4, 32)] * 3)]
    for tensor in result_and_gradients(attend, inputs):
        assert tensor.transpose(1, 2).is_contiguous()


def test_bad_arguments():
    query, key, value = leaves((2, 4, 7, 32), (2, 2, 9, 32), (2, 2, 9, 16))
    with pytest.raises(prim.InvalidArguments, match="enable_gqa"):
        attend(query, key, value)
    with pytest.raises(prim.InvalidArguments, match="dropout"):
        attend(query, query, query, dropout_p=1.5)
    with pytest.raises(prim.InvalidArguments, match=r"key: expected a torch\.Tensor"):
        attend(query, None, value)


def with_everything(query, key, value, mask, sinks):
    options = {"window": (4, 1), "key_lengths": [6, 3], "softcap": 2.0, "enable_gqa": True}
    return attend(query, key, value, mask, 0.3, sinks=sinks, **options)


EVERYTHING = (2, 2, 9, 4), (2, 1, 6, 4), (2, 1, 6, 3), (2, 9, 6), (2,)


@pytest.mark.slow
def test_gradcheck():
    def seeded(*inputs):
        torch.manual_seed(0)
        return with_everything(*inputs)

    assert torch.autograd.gradcheck(seeded, leaves(*EVERYTHING, dtype=torch.float64))


def test_dropout_follows_pytorchs_generator_and_checkpoints():
    inputs = leaves(*USUAL)
    dropping = functools.partial(attend, dropout_p=0.3)
    torch.manual_seed(0)
    first, second = (result_and_gradients(dropping, inputs) for _ in range(2))
    torch.manual_seed(0)
    again = result_and_gradients(
        functools.partial(checkpoint, dropping, use_reentrant=False), inputs
    )
    assert all(map(torch.equal, first, again))
    assert not torch.equal(first[0], second[0])


@pytest.mark.parametrize("budget", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("way", ["plain", "checkpointed", "exported"])
@pytest.mark.parametrize(
    "compiler",
    [slow("aot_eager_decomp_partition"), slow("inductor")],
)
def test_compiled_dropout_has_one_seed_for_both_passes(compiler, way, budget):
    class Model(torch.nn.Module):
        def forward(self, query, key, value):
            twice = [attend(query.sin(), key, value, dropout_p=0.5) for _ in range(2)]
            return torch.stack(twice), torch.rand_like(query)

    query, key = leaves((1, 2, 16, 16), (1, 2, 16, 16))
    value = torch.eye(16).repeat(1, 2, 1, 1).requires_grad_()  # the result is the probabilities
    model = Model()
    if way == "exported":
        # PyTorch 2.7 cannot compile the hooks that a call of the module would run.
        model = torch.export.export(model, (query, key, value)).module().forward
    if way == "checkpointed":
        model = functools.partial(checkpoint, model, use_reentrant=False)
    torch.compiler.reset()
    torch.manual_seed(0)
    compiled = torch.compile(lambda *x: model(*x)[0], fullgraph=True, backend=compiler)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        found = [result_and_gradients(compiled, (query, key, value)) for _ in range(2)]
    kept = found[1][0] != 0
    assert not torch.equal(*kept) and not torch.equal(found[0][0], found[1][0])
    doubles = [each.detach().double().requires_grad_() for each in (query, key, value)]
    exact = result_and_gradients(
        lambda q, k, v: ((q.sin() @ k.mT / 4).softmax(-1) * kept * 2) @ v, doubles
    )
    torch.testing.assert_close(found[1], tuple(each.float() for each in exact))


@pytest.mark.slow
def test_autocast():
    def cast(*inputs):
        with torch.autocast("cpu"):
            return attend(*inputs, is_causal=True)

    inputs = leaves(*USUAL)
    assert cast(*inputs).dtype == torch.bfloat16
    assert_alike(cast, functools.partial(theirs, is_causal=True), inputs, 2e-2)


@pytest.mark.slow
def test_opcheck():
    query, key, value, mask, sinks = leaves(*EVERYTHING, dtype=torch.float64)
    tensors = query, key, value, mask, torch.tensor([6, 3]), sinks, torch.tensor(5)
    torch.library.opcheck(
        torch.ops.prim_dnn.attention, (*tensors, False, 4, 1, None, None, 2.0, 0.3)
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", slow("inductor")])
def test_one_compiled_graph_serves_all_lengths(backend):
    def layer(function, *inputs):
        views = (each.transpose(1, 2) for each in inputs)
        return function(*views, is_causal=True, scale=0.2).transpose(1, 2).flatten(2)

    torch.compiler.reset()
    compiled = torch.compile(
        functools.partial(layer, attend), backend=backend, fullgraph=True, dynamic=True
    )
    for tokens in (70, 33, 90):
        with torch.compiler.set_stance("default" if tokens == 70 else "fail_on_recompile"):
            assert_alike(
                compiled, functools.partial(layer, theirs), leaves(*[(2, tokens, 4, 32)] * 3)
            )


@pytest.mark.slow
def test_compiled_with_every_option():
    inputs = leaves(*EVERYTHING, dtype=torch.float64)
    results = []
    for function in (
        with_everything,
        torch.compile(with_everything, backend="aot_eager", fullgraph=True),
    ):
        torch.manual_seed(0)
        results.append(result_and_gradients(function, inputs))
    assert all(map(torch.equal, *results))


@pytest.mark.slow
def test_export_and_meta_tensors():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return attend(x, x, x, is_causal=True)

    (x,), (longer,) = leaves((2, 4, 70, 32)), leaves((2, 4, 99, 32))
    program = torch.export.export(
        Layer(), (x,), dynamic_shapes=({2: torch.export.Dim("n", min=2)},)
    )
    assert_alike(program.module(), lambda x: theirs(x, x, x, is_causal=True), [longer])
    assert Layer()(x.to("meta")).shape == x.shape


def test_a_repeated_call_makes_no_numpy_views(monkeypatch):
    def transposed(function):
        return lambda *inputs: function(*(each.transpose(1, 2) for each in inputs), is_causal=True)

    inputs = leaves(*[(2, 9, 3, 16)] * 3)
    for _ in range(2):
        result_and_gradients(transposed(attend), [2 * each for each in inputs])
    monkeypatch.delattr("prim.interop.torch.bridge.from_torch")
    assert_alike(transposed(attend), transposed(theirs), inputs)


def test_a_repeated_call_checks_the_key_lengths():
    query, key, value = (each.detach() for each in leaves(*[(2, 3, 9, 16)] * 3))
    for _ in range(2):
        attend(query, key, value, key_lengths=[9, 4])
    with pytest.raises(prim.InvalidArguments, match="key_lengths"):
        attend(query, key, value, key_lengths=[10, 4])


def test_calls_on_the_same_layouts_keep_their_own_options():
    inputs = leaves(*[(2, 3, 9, 16)] * 3)
    choices = [{}, {"softcap": 0.5}, {"dropout_p": 0.5}, {"is_causal": True}, {"window": (1, 0)}]

    def outcome(options):
        torch.manual_seed(0)
        return result_and_gradients(functools.partial(attend, **options), inputs)

    in_sequence = [outcome(options) for options in choices * 3]
    for options, got in zip(choices * 3, in_sequence, strict=True):
        prim.clear_caches()
        torch.testing.assert_close(got, outcome(options), rtol=0, atol=0)
