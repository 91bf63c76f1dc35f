"""Packed batches under attn_implementation="prim", beside each sequence alone."""

import itertools

import pytest
from helpers import slow

import prim

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from tiny_models import tiny, tokens, with_prim  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from prim.interop.torch import bridge  # noqa: E402
from prim.interop.transformers import mask as mask_module  # noqa: E402

LENGTHS = 7, 1, 12, 5, 15
"""They fill two rows of 20 tokens."""
STARTS = torch.tensor([0, *itertools.accumulate(LENGTHS)], dtype=torch.int32)
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS]).view(2, 20)
BY_STARTS = {"cu_seq_lens_q": STARTS, "cu_seq_lens_k": STARTS}
MARKS = {
    "position_ids": {"position_ids": POSITIONS, "use_cache": False},
    "cu_seq_lens": BY_STARTS | {"position_ids": POSITIONS, "use_cache": True},
    "both": BY_STARTS | {"position_ids": POSITIONS, "use_cache": False},
}


@pytest.fixture(autouse=True)
def ref(only):
    with only("ref"):
        yield


@pytest.fixture
def no_masks(monkeypatch):
    """Transformers may build none, and each call must be a ragged one."""
    make, call, calls = mask_module.sdpa_mask, bridge.call, []

    def checked_make(**arguments):
        assert make(**arguments) is None

    def recorded_call(signature, arguments, *others, **named):
        calls.append(arguments.get("query_starts") is not None)
        return call(signature, arguments, *others, **named)

    monkeypatch.setattr(mask_module, "sdpa_mask", checked_make)
    monkeypatch.setattr(bridge, "call", recorded_call)
    yield
    assert calls and all(calls)


def windowed(name):
    return tiny(getattr(transformers, f"{name}ForCausalLM"), sliding_window=4)


def each_alone(model):
    pieces = tokens().view(1, -1).split(LENGTHS, dim=1)
    return torch.cat([model(piece).logits for piece in pieces], dim=1).view(2, 20, -1)


def with_gradients(model, logits):
    return logits, torch.autograd.grad(logits.square().mean(), [*model.parameters()])


@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("name", ["Llama", "Gemma2", slow("GptOss")])
def test_a_packed_batch_needs_no_mask(name, marks, no_masks):
    eager = windowed(name)
    ours = with_prim(eager)
    found = with_gradients(ours, ours(tokens(), **MARKS[marks]).logits)
    assert_close(found, with_gradients(eager, each_alone(eager)), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("part", [slow("model"), slow("layers")])
def test_a_compiled_packed_batch(part):
    torch.compiler.reset()
    eager = windowed("Gemma2")
    ours = with_prim(eager)
    for module in [ours] if part == "model" else ours.model.layers:
        module.compile(backend="aot_eager")
    assert_close(ours(tokens(), **MARKS["both"]).logits, each_alone(eager), atol=1e-4, rtol=1e-3)


def test_starts_beside_padding():
    eager = windowed("Llama")
    kept = torch.ones(2, 20, dtype=torch.bool)
    kept[:, -3:] = False
    found = with_prim(eager)(tokens(), attention_mask=kept, **MARKS["both"]).logits
    assert_close(found[kept], each_alone(eager)[kept], atol=1e-4, rtol=1e-3)


def test_a_model_that_reads_a_packed_mask_finds_eagers():
    def mask_of(model):
        create = transformers.masking_utils.create_sliding_window_causal_mask
        return create(model.config, torch.zeros(2, 20, 1), None, None, POSITIONS)

    eager = windowed("Gemma2")
    assert torch.equal(mask_of(with_prim(eager)) + 0, mask_of(eager))


def attend(*tensors, **keywords):
    layer = windowed("Llama").model.layers[0].self_attn
    return transformers.AttentionInterface()["prim"](layer, *tensors, None, **keywords)[0]


@pytest.mark.parametrize("has_bias", [False, True])
def test_unequal_starts_put_the_last_query_at_the_last_key(has_bias):
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, 2, length, 4, dtype=torch.float64) for length in (3, 8, 8))
    bias = torch.randn(1, 2, 3, 8, dtype=torch.float64) if has_bias else None
    starts = {"cu_seq_lens_q": torch.tensor([0, 2, 3]), "cu_seq_lens_k": torch.tensor([0, 5, 8])}
    seen = torch.tensor([[1, 1, 1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 1, 0, 0, 0], [0] * 5 + [1] * 3])
    scores = query @ key.mT / 2 + seen.log() + (bias if has_bias else 0)
    expected = (scores.softmax(-1) @ value).transpose(1, 2)
    assert_close(attend(query, key, value, position_bias=bias, **starts), expected)


@pytest.mark.parametrize("bias", [None, torch.zeros(1, 1, 3, 3)])
def test_bad_starts_are_named(bias):
    x, starts = torch.zeros(1, 2, 3, 4), torch.tensor([0, 2])
    with pytest.raises(prim.InvalidArguments, match="cu_seq_lens_k: expected a torch"):
        attend(x, x, x, position_bias=bias, cu_seq_lens_q=starts)
    with pytest.raises(prim.InvalidArguments, match="3 tokens"):
        attend(x, x, x, position_bias=bias, cu_seq_lens_q=starts, cu_seq_lens_k=starts)
