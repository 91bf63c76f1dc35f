"""fuse_attention, on tiny models beside their untouched copies."""

import copy
import io

import pytest

import prim

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from torch.testing import assert_close  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from prim.interop.transformers import fuse_attention  # noqa: E402

TOKENS = 45
SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 16,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
V3 = RELATIVE | {"position_buckets": 16, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
CONFIGS = {
    "deberta": ("deberta-v2", V3),
    "mpnet": ("mpnet", {}),
    "clipped": ("deberta-v2", RELATIVE | {"max_relative_positions": 9, "conv_kernel_size": 3}),
    "c2p": ("deberta-v2", V3 | {"pos_att_type": ["c2p"]}),
    "p2c": ("deberta-v2", V3 | {"pos_att_type": ["p2c"], "share_att_key": False}),
    "absolute": ("deberta-v2", {}),
    "bert": ("bert", {}),
}
BOTH = pytest.mark.parametrize("name", ["deberta", "mpnet"])
IDS = torch.randint(2, 50, (3, TOKENS), generator=torch.Generator().manual_seed(0))
PADDING = torch.ones_like(IDS)
PADDING[1, 30:] = PADDING[2, :7] = 0


@pytest.fixture
def reference(only):
    with only("ref"):
        yield


def pair(name, **changes):
    """The fused model, and the stock one. Their loss reads padded positions too."""
    kind, options = CONFIGS[name]
    config = transformers.AutoConfig.for_model(kind, **SIZES | options | changes)
    torch.manual_seed(0)
    stock = transformers.AutoModelForQuestionAnswering.from_config(config)
    for parameter_name, parameter in stock.named_parameters():
        if parameter_name.endswith(".bias"):  # a norm of zeros would magnify every rounding
            torch.nn.init.normal_(parameter, std=0.1)
    return fuse_attention(copy.deepcopy(stock)), stock


def step(model, mask=PADDING):
    spans = {"start_positions": torch.tensor([9, 10, 11]), "end_positions": torch.tensor([20] * 3)}
    model.zero_grad()
    output = model(IDS, attention_mask=mask, **spans)
    output.loss.backward()
    return {"logits": output.start_logits} | {n: p.grad for n, p in model.named_parameters()}


def assert_same(found, expected, tolerance=1e-4):
    assert_close(found, expected, rtol=tolerance, atol=tolerance)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.squares = set(), 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **options or {})
        self.ops.add(op.name())
        self.squares += tuple(getattr(result, "shape", ())).count(TOKENS) > 1
        return result


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_results_and_gradients_on_the_kernels(simd, name):
    fused, stock = pair(name)
    assert_same(step(fused), step(stock))


@pytest.mark.slow
@BOTH
def test_other_masks(reference, name):
    fused, stock = pair(name)
    empty_row = PADDING * torch.tensor([[1], [0], [1]])
    for mask in (None, empty_row, PADDING.bool()):
        assert_same(step(fused, mask), step(stock, mask))
    x, band = torch.randn(3, TOKENS, 16), torch.ones(3, TOKENS, TOKENS).tril(-1)
    dense = band if name == "deberta" else (1 - band[:, None]) * -9
    assert_same(*[each.base_model.encoder(x, dense)[0] for each in (fused, stock)])


@BOTH
def test_copies_run_on_prim_with_no_array_of_queries_by_keys(reference, name, tmp_path):
    fused, stock = pair(name)
    assert_close(fused.state_dict(), stock.state_dict(), rtol=0, atol=0)
    torch.save(fuse_attention(fused), file := io.BytesIO())
    file.seek(0)
    with Watch() as of_stock:
        expected = step(stock)
    assert of_stock.squares
    for model in (copy.deepcopy(fused), torch.load(file, weights_only=False)):
        with Watch() as watch:
            assert_same(step(model), expected)
            model.base_model(IDS, PADDING)
        assert "prim_dnn::flex_attention_backward" in watch.ops and not watch.squares
    fused.save_pretrained(tmp_path)
    assert_same(step(type(stock).from_pretrained(tmp_path)), expected)


@BOTH
def test_output_attentions_gives_the_models_own(name):
    outputs = [each(IDS, PADDING, output_attentions=True) for each in pair(name)]
    assert_same(*[(each.start_logits, each.attentions) for each in outputs], 1e-6)


@pytest.mark.slow
@BOTH
def test_dropout(reference, name):
    fused, stock = pair(name, attention_probs_dropout_prob=0.3)

    def seeded(seed):
        torch.manual_seed(seed)
        return step(fused)

    first = seeded(1)
    assert not torch.allclose(first["logits"], seeded(2)["logits"], atol=1e-2)
    if fused.supports_gradient_checkpointing:
        fused.gradient_checkpointing_enable()
    assert_same(seeded(1), first)
    assert_same(step(fused.eval()), step(stock.eval()))


@pytest.mark.slow
@BOTH
def test_compiled_exported_and_in_bf16(simd, name):
    fused, stock = pair(name, initializer_range=0.1)
    expected = stock(IDS, PADDING).start_logits
    assert_same(torch.compile(fused, backend="aot_eager")(IDS, PADDING).start_logits, expected)
    exported = torch.export.export(fused, (IDS, PADDING.flip(0))).module()
    assert_same(exported(IDS, PADDING).start_logits, expected)
    with torch.autocast("cpu"):
        assert_same(step(fused)["logits"].float(), expected, 3e-2)
    with torch.inference_mode():
        assert_same(fused.bfloat16()(IDS, PADDING).start_logits.float(), expected, 3e-2)


def test_a_model_with_the_interface_inside_another_module(reference):
    _, stock = pair("bert")
    holder = torch.nn.ModuleList([stock])
    assert fuse_attention(holder) is holder
    with Watch() as watch:
        stock(IDS)
    assert "prim_dnn::attention" in watch.ops


def test_what_cannot_be_fused():
    bloom = transformers.BloomModel(
        transformers.BloomConfig(vocab_size=50, hidden_size=16, n_layer=1, n_head=2)
    )
    resnet = transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[8], depths=[1]))
    for model in (bloom, resnet, torch.nn.Linear(2, 2)):
        with pytest.raises(prim.Unimplemented, match=type(model).__name__):
            fuse_attention(model)
    with pytest.raises(prim.InvalidArguments, match="got str"):
        fuse_attention("bert")
    _, stock = pair("deberta")
    patched = stock.deberta.encoder.layer[1].attention.self
    patched.forward = patched.forward
    with pytest.raises(prim.Unimplemented, match="forward replaced"):
        fuse_attention(stock)
    assert type(stock.deberta.encoder).__name__ == "DebertaV2Encoder"
