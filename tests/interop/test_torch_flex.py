"""flex_attention, against PyTorch's eager one and against its bodies run on grids in float64."""

import io
import math

import pytest
from helpers import slow

import prim

torch = pytest.importorskip("torch")
from torch.nn import functional as F  # noqa: E402
from torch.nn.attention import flex_attention as flex  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from prim.interop.torch import flex_attention  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
BATCH, HEADS, TOKENS = 2, 4, 150


def normal(*shape, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_()


def qkv(tokens=TOKENS, kv_heads=HEADS, kv_batch=BATCH, dtype=torch.float32):
    shapes = (BATCH, HEADS), (kv_batch, kv_heads), (kv_batch, kv_heads)
    return [normal(*each, tokens, 8, seed=n, dtype=dtype) for n, each in enumerate(shapes)]


SLOPES = normal(HEADS, seed=5)
TABLE = normal(HEADS, 41, seed=6)
CAP = torch.nn.Parameter(torch.tensor(2.0))
EMBEDDING = torch.nn.Embedding.from_pretrained(normal(9, HEADS, seed=7), freeze=False)
DOCUMENT = torch.arange(TOKENS) // torch.tensor([[70], [23]])
PREFIX = torch.tensor([10, 90])
LEARNT = SLOPES, TABLE, CAP, EMBEDDING.weight


def learnt(table):
    return lambda s, b, h, i, j: s + table[h, (j - i).clamp(-20, 20) + 20]


def causal(b, h, i, j):
    return j <= i


def documents(b, h, i, j):
    return DOCUMENT[b, i] == DOCUMENT[b, j]


def neighbourhood(b, h, i, j):
    return (torch.abs(i // 15 - j // 15) <= 2) & ((i % 15 - j % 15).abs() <= 3)


VARIANTS = {
    "table in documents": (learnt(TABLE), documents),
    "alibi": (lambda s, b, h, i, j: s + torch.exp2(-(h + 1) * 8.0 / HEADS) * (j - i), causal),
    "learnt slopes": (lambda s, b, h, i, j: s - SLOPES.sigmoid()[h] * torch.abs(i - j) / 9, None),
    "softcap": (lambda s, b, h, i, j: CAP * torch.tanh(s / CAP), None),
    "prefix": (None, flex.or_masks(causal, lambda b, h, i, j: j < PREFIX[b])),
    "sliding": (None, flex.and_masks(causal, lambda b, h, i, j: i - j < 40, flex.noop_mask)),
    "neighbourhood": (None, neighbourhood),
    "neither": (None, None),
}


def oracle(query, key, value, score_mod=None, mask_mod=None, scale=None):
    key, value = (x.double().repeat_interleave(HEADS // x.shape[1], 1) for x in (key, value))
    scores = query.double() @ key.mT * (scale or query.shape[-1] ** -0.5)
    grid = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    if score_mod:
        scores = score_mod(scores, *grid).double()
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(*grid), -math.inf)
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def blocks(mask_mod, batch=BATCH, heads=None, tokens=TOKENS):
    return mask_mod and flex.create_block_mask(mask_mod, batch, heads, tokens, tokens, "cpu", 32)


def gradients(outputs, inputs):
    total = sum((each * normal(*each.shape, seed=9).detach()).sum() for each in outputs)
    return torch.autograd.grad(total, inputs, allow_unused=True, materialize_grads=True)


def assert_near(found, expected, tolerance=2e-5):
    for got, right in zip(found, expected, strict=True):
        allowed = tolerance * max(right.abs().max().item(), 1)
        assert_close(got, right, rtol=0, atol=allowed, check_dtype=False)


def assert_right(score_mod, mask_mod, block_mask, tensors=None, used=slice(1), **options):
    """`used` picks, of the result and the logsumexp, those that the loss reads."""
    tensors = tensors or qkv()
    found = flex_attention(*tensors, score_mod, block_mask, return_lse=True, **options)
    expected = oracle(*tensors, score_mod, mask_mod, options.get("scale"))
    assert_near(found, expected)
    inputs = *tensors, *LEARNT
    assert_near(gradients(found[used], inputs), gradients(expected[used], inputs))


@pytest.fixture
def reference(only):
    """For what does not depend on the kernels, which take seconds to compile."""
    with only("ref"):
        yield


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("kind", ["ref", slow("simd")])
def test_the_usual_variants(only, kind, name):
    score_mod, mask_mod = VARIANTS[name]
    with only(kind):
        assert_right(score_mod, mask_mod, blocks(mask_mod))


def test_the_forward_pass_on_the_kernels(simd, monkeypatch):
    tensors = qkv()
    with torch.no_grad():
        found = flex_attention(*tensors, learnt(TABLE), blocks(documents), return_lse=True)
    assert_near(found, oracle(*tensors, learnt(TABLE), documents))
    # A call like an earlier one goes straight to the kernels, with no arrays and no copy.
    monkeypatch.delattr("prim.interop.torch.bridge.from_torch")
    again = flex_attention(*tensors, learnt(TABLE.clone()), blocks(documents))
    assert torch.equal(again, found[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_against_eager_flex_attention(simd, name):
    """On a CPU it has no backward pass and no logsumexp."""
    score_mod, mask_mod = VARIANTS[name]
    arguments = *[x.detach() for x in qkv(kv_heads=2)], score_mod, blocks(mask_mod), 0.4, True
    torch.compiler.reset()  # eager mode compiles too, and has a limit on variants
    with torch.no_grad():
        found = flex_attention(*arguments, kernel_options={"BLOCK_M": 16})
        assert_near([found], [flex.flex_attention(*arguments)])


@pytest.mark.skipif(not hasattr(flex, "AuxRequest"), reason="this PyTorch has no return_aux")
def test_return_aux(reference):
    query, key, _ = tensors = qkv(20)
    arguments = *tensors, lambda s, b, h, i, j: s + h, blocks(causal, tokens=20), 1.0
    _, aux = flex_attention(*arguments, return_aux=flex.AuxRequest(lse=True, max_scores=True))
    scores = query @ key.mT + torch.arange(HEADS).view(-1, 1, 1)
    scores = scores + torch.full((20, 20), -math.inf).triu(1)
    assert_near(aux, [scores.logsumexp(-1), scores.amax(-1)])
    assert flex_attention(*arguments, return_aux=flex.AuxRequest())[1] == (None, None)


@pytest.mark.parametrize("used", [slice(2), slice(1, 2)])
@pytest.mark.parametrize("kind", ["ref", slow("simd")])
def test_the_gradient_of_the_logsumexp_with_shared_keys(only, kind, used):
    tensors = qkv(kv_heads=2, kv_batch=1)
    with only(kind):
        options = {"scale": 0.5, "enable_gqa": True}
        assert_right(learnt(TABLE), documents, blocks(documents), tensors, used, **options)


BODIES = {
    "tensor first": lambda s, b, h, i, j: (CAP - s) / (CAP + h) + CAP**s / 99 + CAP / (i + 1),
    "integers": lambda s, b, h, i, j: s + (PREFIX[0] // (i + 1) + PREFIX[1] % (j + 1) ^ h) / 50,
    "comparisons": lambda s, b, h, i, j: (
        s * (PREFIX[0] > i) + ((CAP < 9) & j.ge(i)) + i.eq(j).float()
    ),
    "where": lambda s, b, h, i, j: (
        torch.where(i > j, s, 0.5) + s.where(j > 3, CAP) + CAP.where(i > 2, s)
    ),
    "masked_fill": lambda s, b, h, i, j: s.masked_fill(j > i, -float("inf")),
    "made inside": lambda s, b, h, i, j: torch.where(
        j <= i, s, torch.tensor(-9.0, device=s.device)
    ),
    "clamps": lambda s, b, h, i, j: s.clamp(min=-1) + torch.clamp(s, max=CAP) + s.clamp_max(0.3),
    "extremes": lambda s, b, h, i, j: torch.max(s, CAP - 2) + torch.minimum(i, j) / 9 * s.relu(),
    "casts": lambda s, b, h, i, j: (
        s * (i - j).to(s.dtype).div(9).long() + (j % 3).bool().type_as(s)
    ),
    "rounding": lambda s, b, h, i, j: (
        s
        + torch.div(i - j, 7, rounding_mode="trunc")
        * torch.div(i - j, 9, rounding_mode="floor")
        / 4
        + ((i - j) / 4).trunc()
    ),
    "functions": lambda s, b, h, i, j: (
        F.softplus(s, 2)
        + F.logsigmoid(s) * torch.special.erf(s)
        + torch.rsqrt(1 + s.pow(2))
        + torch.log1p((i - j).abs())
        + torch.sub(s, j, alpha=0.1)
    ),
    "fills": lambda s, b, h, i, j: (
        s * s.new_full((), 0.5).exp()
        + torch.ones_like(i) * (j % 2)
        + torch.zeros_like(s)
        + torch.min(j, torch.full_like(j, 4))
    ),
    "detach": lambda s, b, h, i, j: s * s.detach().tanh() * SLOPES[h].detach(),
    "rows": lambda s, b, h, i, j: s + TABLE[h][j - i] * TABLE[1][i] + TABLE[2, j],
    "a module": lambda s, b, h, i, j: s + EMBEDDING((i - j) % 9)[h],
}


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("kind", ["ref", slow("simd")])
def test_what_a_body_may_use(only, kind, name):
    """Forward mode runs the formula, so that is checked too."""
    body = BODIES[name]
    on_grids = {
        "rows": lambda s, b, h, i, j: s + TABLE[h, j - i] * TABLE[1, i] + TABLE[2, j],
        "a module": lambda s, b, h, i, j: s + EMBEDDING.weight[(i - j) % 9, h],
    }.get(name, body)
    query, key, value = tensors = qkv(20)
    inputs = *tensors, *LEARNT
    expected = oracle(*tensors, on_grids)[0]
    expected = [expected, *gradients([expected], inputs)]
    with only(kind):
        on_kernels = flex_attention(*tensors, body)
        by_formula, _ = torch.func.jvp(
            lambda q: flex_attention(q, key, value, body), (query,), (key,)
        )
        for found in (on_kernels, by_formula):
            assert_near([found, *gradients([found], inputs)], expected)


@pytest.mark.parametrize("batch", [None, BATCH, BATCH + 1])
def test_a_mask_built_for_other_batches_and_heads(reference, batch):
    def by_head(b, h, i, j):
        return (i - j).abs() <= 40 * h + 30 * b

    assert_right(None, by_head, blocks(by_head, batch))
    assert_right(None, causal, blocks(causal, batch))


@pytest.mark.parametrize("kind", ["ref", slow("simd")])
def test_a_mask_from_lists_of_blocks(only, kind):
    """Each row of blocks lists its own. The first block is listed as full for all but the first."""
    ones, own = torch.ones(5, dtype=torch.int32), torch.arange(5, dtype=torch.int32)
    indices = own[:, None].repeat(1, 5)
    options = {"BLOCK_SIZE": 32, "seq_lengths": (TOKENS, TOKENS)}
    alone = flex.BlockMask.from_kv_blocks(ones, indices, **options)
    full = own.clamp(max=1), torch.zeros_like(indices)
    mixed = flex.BlockMask.from_kv_blocks(ones, indices, *full, mask_mod=causal, **options)
    with only(kind):
        assert_right(None, lambda b, h, i, j: i // 32 == j // 32, alone)
        assert_right(None, lambda b, h, i, j: (j <= i) & ((i // 32 == j // 32) | (j < 32)), mixed)


def test_a_sliced_mask(reference):
    query, key, value = qkv()
    offset = torch.tensor(64)
    part = blocks(causal)[:, :, 2:3]
    part.seq_lengths = 32, TOKENS
    if part.mask_mod is not flex.noop_mask:  # as older releases leave it
        with pytest.raises(prim.InvalidArguments, match="sliced BlockMask"):
            flex_attention(query[:, :, 64:96], key, value, block_mask=part)
    part.mask_mod = lambda b, h, i, j: j <= i + offset
    found = flex_attention(query[:, :, 64:96], key, value, block_mask=part)
    assert_near([found], [oracle(query, key, value, None, causal)[0][:, :, 64:96]])


def test_hidden_keys_may_give_nan_and_bad_indices(reference):
    def body(s, b, h, i, j):
        return s * torch.log(i - j + 2.0) * TABLE[h, (j - i).clamp(min=0) * 99]

    tensors = qkv(20)
    found = flex_attention(*tensors, body, blocks(causal, tokens=20))
    (first,) = torch.autograd.grad(found.square().sum(), tensors[0], create_graph=True)
    for second in gradients([first], [*tensors, TABLE]):
        assert second.isfinite().all() and second.any()
    with pytest.raises(prim.InvalidArguments, match=r"out of range .* \(4, 41\)"):
        flex_attention(*tensors, body)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_mod": lambda s, b, h, i, j: s if i > j else 0}, "score_mod: .*torch.where"),
        ({"score_mod": lambda s, b, h, i, j: torch.sin(s)}, "PyTorch's sin is not"),
        ({"score_mod": lambda s, b, h, i, j: s.add_(1)}, "PyTorch's add_ is not"),
        ({"score_mod": lambda s, b, h, i, j: s.round(decimals=1)}, "this call of round"),
        ({"score_mod": lambda s, b, h, i, j: s + SLOPES}, "expected 1 indices"),
        ({"score_mod": lambda s, b, h, i, j: s + TABLE[h]}, "a row of an array"),
        ({"score_mod": lambda s, b, h, i, j: s + TABLE[:, i]}, "an integer for each dim"),
        ({"score_mod": lambda s, b, h, i, j: s + [1, 2][b]}, "anything but a tensor"),
        ({"score_mod": lambda s, b, h, i, j: s + SLOPES.to("meta")[h]}, "on cpu, got meta"),
        ({"score_mod": lambda s, b, h, i, j: s + SLOPES.cfloat()[h]}, "dense, real"),
        ({"score_mod": 3}, "expected a function"),
        ({"block_mask": causal}, "expected a BlockMask"),
        ({"block_mask": lambda: blocks(causal, tokens=21)}, "20 keys, got one for 21"),
        ({"block_mask": lambda: blocks(causal, heads=2, tokens=20)}, "1 or 4 heads"),
        ({"key": normal(2, 2, 20, 8)}, "enable_gqa=True"),
        ({"query": normal(4, 20, 8)}, r"query: expected \[batch"),
        ({"return_aux": True}, "expected an AuxRequest"),
        ({"return_aux": True, "return_lse": True}, "only one"),
    ],
)
def test_bad_arguments(options, message):
    if options.get("block_mask", causal) is not causal:
        options = {"block_mask": options["block_mask"]()}
    with pytest.raises(prim.InvalidArguments, match=message):
        flex_attention(**dict(zip(("query", "key", "value"), qkv(20), strict=True)) | options)


class Layer(torch.nn.Module):
    def __init__(self, attention=flex_attention):
        super().__init__()
        self.table = torch.nn.Parameter(TABLE.detach().clone())
        self.attention = attention
        self.mask = blocks(causal, tokens=20)

    def bias(self, score, batch, head, i, j):
        return score + self.table.tanh()[head, j - i + 20]

    def forward(self, x):
        if self.attention is oracle:
            return oracle(x, x * 2, x + 1, self.bias, causal)[0].to(x.dtype)
        return self.attention(x, x * 2, x + 1, self.bias, self.mask)


def of_table(layer, x):
    return lambda table: torch.func.functional_call(layer, {"table": table}, x).square().sum()


def trained(module, x):
    result = module(x)
    return [result, *gradients([result], [x, *module.parameters()])]


def exported(layer, x):
    torch.export.save(torch.export.export(layer, (x.detach(),), strict=False), file := io.BytesIO())
    return trained(torch.export.load(file).module(), x)


def compiled(layer, x):
    module = torch.compile(layer, backend="aot_eager")
    module(x)
    layer.table = torch.nn.Parameter(layer.table.flip(0))  # a graph must not keep the old one
    return trained(module, x)


def in_onnx(layer, x):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    model = torch.onnx.export(layer, (x.detach(),), dynamo=True, verbose=False).model_proto
    session = runtime.InferenceSession(model.SerializeToString())
    return [torch.from_numpy(session.run(None, {"x": x.detach().numpy()})[0])]


TOOLS = {
    "vmap of grad": lambda layer, x: [
        torch.vmap(lambda x: torch.func.grad(of_table(layer, x))(layer.table))(torch.stack([x, -x]))
    ],
    "vmap of tables": lambda layer, x: [
        torch.vmap(of_table(layer, x))(torch.stack([TABLE, -TABLE]))
    ],
    "jvp": lambda layer, x: torch.func.jvp(of_table(layer, x), (TABLE,), (TABLE.cos(),)),
    "second": lambda layer, x: torch.autograd.functional.hvp(
        of_table(layer, x), TABLE, TABLE.cos()
    ),
    "vectorize": lambda layer, x: [
        torch.autograd.functional.jacobian(lambda x: layer(x).sum((0, 2, 3)), x, vectorize=True)
    ],
    "checkpoint": lambda layer, x: gradients(
        [torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)], [x, layer.table]
    ),
    "trace": lambda layer, x: trained(torch.jit.trace(layer, x.detach() * 2), x),
    "export": exported,
    "compile": compiled,
    "onnx": in_onnx,
}


@pytest.mark.parametrize("tool", [*list(TOOLS)[:5], *map(slow, list(TOOLS)[5:])])
def test_pytorchs_tools(reference, tool):
    x = qkv(20)[0]
    assert_near(TOOLS[tool](Layer(), x), TOOLS[tool](Layer(oracle), x), 1e-4)


@pytest.mark.parametrize("kind", ["ref", slow("simd")])
def test_autocast_and_inference_mode(only, kind):
    x, layer = qkv(20)[0], Layer()
    with only(kind), torch.autocast("cpu"):
        found = trained(layer, x)
        with torch.inference_mode():
            assert torch.equal(layer(x), found[0])
    assert [each.dtype for each in found] == [torch.bfloat16, torch.float32, torch.float32]
    assert_near(found, trained(Layer(oracle), x), 5e-2)


def test_meta_tensors():
    query, table = torch.empty(2, 4, 9, 8, device="meta"), TABLE.to("meta")
    result, logsumexp = flex_attention(query, query, query[..., :3], learnt(table), return_lse=True)
    assert (result.shape, logsumexp.shape) == ((2, 4, 9, 3), (2, 4, 9))
    assert torch.autograd.grad(result.sum(), table)[0].shape == table.shape
