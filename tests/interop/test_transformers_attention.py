"""attn_implementation="prim" beside "eager", on tiny random models."""

import copy
import pickle

import pytest

from prim import Unimplemented

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tiny_models import LENGTH, difference, padding, results, tiny, tokens, with_prim  # noqa: E402

from prim.interop import transformers as prim_transformers  # noqa: E402
from prim.interop.transformers import Sampler, fuse_loss  # noqa: E402

TOLERANCE = 1e-4


@pytest.fixture
def calls(monkeypatch, simd):
    """The key of each call that reaches prim."""
    module = prim_transformers.attention
    attend = module.scaled_dot_product_attention
    keys = []

    def recorded(query, key, *arguments, **options):
        keys.append(key)
        return attend(query, key, *arguments, **options)

    monkeypatch.setattr(module, "scaled_dot_product_attention", recorded)
    return keys


def llama(**changes):
    return tiny(transformers.LlamaForCausalLM, **changes)


def assert_same_results(eager, ours, inputs):
    assert difference(results(ours, inputs), results(eager, inputs)) < TOLERANCE


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["Llama", "Gemma2", "GptOss"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_generate_gives_eagers_logits(name, cache, is_padded, calls):
    eager = tiny(getattr(transformers, f"{name}ForCausalLM"))
    mask = torch.ones(2, LENGTH, dtype=torch.long)
    mask[0, :3] = not is_padded

    def logits(model):
        output = model.generate(
            tokens(),
            attention_mask=mask,
            cache_implementation=cache,
            do_sample=False,
            min_new_tokens=8,
            max_new_tokens=8,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return {"logits": torch.stack(output.logits)}

    assert difference(logits(with_prim(eager)), logits(eager)) < TOLERANCE
    assert len(calls) == 8 * eager.config.num_hidden_layers


def test_the_unused_part_of_a_static_cache_is_not_passed(calls):
    model = with_prim(llama(num_hidden_layers=1))
    cache = transformers.StaticCache(model.config, max_cache_len=1000)
    with torch.no_grad():
        for length in (LENGTH, 1, 3):
            model(tokens(length=length), cache=cache)
    assert [key.shape[-2] for key in calls] == [LENGTH, LENGTH + 1, LENGTH + 4]


def test_several_tokens_after_a_cache(calls):
    eager = llama()
    ours = with_prim(eager)
    cache = ours(tokens()[:, :-5]).cache
    found = ours(tokens()[:, -5:], cache=cache).logits
    torch.testing.assert_close(found, eager(tokens()).logits[:, -5:], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("is_bool", [False, True])
def test_a_users_own_mask(is_bool, calls):
    eager = llama()
    visible = (torch.rand(2, 1, LENGTH, LENGTH) < 0.5) | torch.eye(LENGTH, dtype=torch.bool)
    floats = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    found = with_prim(eager)(tokens(), attention_mask=visible if is_bool else floats).logits
    expected = eager(tokens(), attention_mask=floats).logits
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("keyword", ["indices", "output_attentions"])
def test_a_keyword_that_is_not_handled_is_named(keyword):
    attend = transformers.AttentionInterface()["prim"]
    layer = llama().model.layers[0].self_attn
    x = torch.randn(1, 2, 3, 4)
    with pytest.raises(Unimplemented, match=f"{keyword}: LlamaAttention passes"):
        attend(layer, x, x, x, None, **{keyword: True})


def test_attentions_that_are_asked_for_without_the_keyword_raise(calls):
    siglip = with_prim(tiny(transformers.SiglipVisionModel))
    with pytest.raises(Unimplemented, match="output_attentions"):
        siglip(torch.zeros(1, 3, 64, 64), output_attentions=True)
    with pytest.raises(Unimplemented, match="output_attentions"):
        with_prim(tiny(transformers.FalconModel))(tokens(), output_attentions=True)
    with pytest.raises(Unimplemented, match="output_attentions"):
        vision = with_prim(tiny(transformers.Pix2StructVisionModel))
        vision(torch.ones(1, 4, 770), output_attentions=True)
    model = llama(output_attentions=True)
    model.set_attn_implementation("prim")
    with pytest.raises(Unimplemented, match="output_attentions"):
        model(tokens())
    assert len(model(tokens(), output_attentions=False, output_hidden_states=True).hidden_states)


@pytest.mark.parametrize("keywords", [{}, {"is_causal": True}, {"sliding_window": 2}])
def test_without_a_mask_only_a_model_with_sdpa_is_taken_at_its_word(keywords, calls):
    attend = transformers.AttentionInterface()["prim"]
    zeros, values = torch.zeros(1, 1, 4, 1), torch.arange(4.0).view(1, 1, 4, 1)

    def first_row(layer):
        assert layer.is_causal
        return attend(layer, zeros, zeros, values, None, **keywords)[0][0, 0].item()

    bridge_tower = tiny(transformers.BridgeTowerModel)
    assert first_row(bridge_tower.cross_modal_image_layers[0].attention.self) == 1.5
    assert first_row(llama().model.layers[0].self_attn) == 0


@pytest.mark.parametrize("also", [{"use_cache": True}, {"attention_mask": torch.ones(1, LENGTH)}])
def test_with_a_cache_or_a_mask_positions_mark_no_documents_as_on_eager(also, calls):
    eager = llama()
    inputs = {"input_ids": tokens(1), "position_ids": torch.arange(LENGTH)[None] % 7}
    inputs["use_cache"] = False
    assert_same_results(eager, with_prim(eager), inputs | also)
    assert difference(results(eager, inputs | also), results(eager, inputs)) > 0.01


def test_the_loss_with_left_padding_is_that_of_sdpa(calls):
    sdpa = llama()
    sdpa.set_attn_implementation("sdpa")
    inputs = {"attention_mask": padding(), "labels": tokens().masked_fill(padding() == 0, -100)}
    losses = [model(tokens(), **inputs).loss for model in (with_prim(sdpa), sdpa)]
    torch.testing.assert_close(*losses)


def test_an_unknown_keyword_of_an_unknown_model_is_named():
    attend = transformers.AttentionInterface()["prim"]
    x = torch.randn(1, 2, 3, 4)
    with pytest.raises(Unimplemented, match="alibi: Identity passes"):
        attend(torch.nn.Identity(), x, x, x, None, alibi=x)


def test_dropout_follows_the_seed_and_survives_checkpointing(calls):
    plain = with_prim(llama(attention_dropout=0.3)).train()
    checkpointed = copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable()
    inputs = {"input_ids": tokens(), "attention_mask": padding(), "use_cache": False}
    assert_same_results(plain, checkpointed, inputs)
    assert difference(results(plain, inputs), results(plain.eval(), inputs)) > 0.01


def test_with_fuse_loss(calls):
    eager = llama()
    labels = tokens().masked_fill(padding() == 0, -100)
    labels[0, 3] = -100  # a padded position would predict it
    inputs = {"input_ids": tokens(), "attention_mask": padding(), "labels": labels}
    assert_same_results(eager, fuse_loss(with_prim(eager)), inputs)
    assert calls


def test_with_a_sampler(calls):
    def generated(model):
        sampler = Sampler(top_p=0.9, rng=0)
        return model.generate(tokens(), max_new_tokens=6, logits_processor=[sampler])

    eager = llama()
    assert torch.equal(generated(with_prim(eager)), generated(eager))


def test_a_loaded_model_can_switch_and_be_pickled(calls):
    eager = llama()
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("prim")
    inputs = {"input_ids": tokens(), "attention_mask": padding()}
    assert_same_results(eager, pickle.loads(pickle.dumps(ours)), inputs)
    assert calls
