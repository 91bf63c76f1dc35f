import pickle

import numpy as np
import pytest
from helpers import ROOT, logits
from numpy.testing import assert_array_equal

import prim

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from prim.interop.transformers import Sampler  # noqa: E402


def make(seed=0):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=300, n_embd=16, n_layer=1, n_head=2, initializer_range=0.3
    )
    return transformers.GPT2LMHeadModel(config).eval()


def test_the_kept_set_is_that_of_the_warpers(simd):
    x = logits((6, 5000), "f64")
    for temperature, top_k, top_p, min_p in [(0.7, 50, 0.9, 0.0), (1.5, 5000, 0.95, 0.01)]:
        scores = torch.from_numpy(x)
        for warper in (
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ):
            scores = warper(None, scores)
        ours = prim.filter_logits(x, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
        assert_array_equal(np.isfinite(ours), scores.isfinite())


def test_generate_takes_the_samplers_tokens(simd):
    model = make()
    options = {"temperature": [0.0, 0.8], "top_p": 0.9}
    output = model.generate(
        torch.tensor([[1, 2], [3, 4]]),
        do_sample=False,
        logits_processor=[Sampler(**options, rng=5)],
        max_new_tokens=6,
        output_logits=True,
        return_dict_in_generate=True,
    )
    rng = np.random.default_rng(5)
    expected = [prim.sample(step, rng=rng, **options) for step in output.logits]
    assert_array_equal(output.sequences[:, 2:].T, expected)


FEATURES = {
    "plain": dict,
    "watermark": lambda: {"watermarking_config": transformers.WatermarkingConfig(bias=4.0)},
    "beams": lambda: {"num_beams": 3},
    "several sequences": lambda: {"num_return_sequences": 2},
    "assistant": lambda: {"assistant_model": make(seed=1)},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_without_the_draw_generate_is_as_with_its_own_filters(simd, feature):
    model = make()

    def generate(**filters):
        extra = FEATURES[feature]()
        torch.manual_seed(2)
        output = model.generate(
            torch.tensor([[1, 2]]),
            do_sample=True,
            max_new_tokens=5,
            output_scores=True,
            return_dict_in_generate=True,
            **filters,
            **extra,
        )
        beams = output.get("beam_indices")
        scores = model.compute_transition_scores(output.sequences, output.scores, beams)
        return output.sequences, scores

    options = {"temperature": 0.8, "top_k": 80, "top_p": 0.9}
    found = generate(top_k=0, logits_processor=[Sampler(**options, draw=False)])
    torch.testing.assert_close(found, generate(**options))


PROMPT = torch.tensor([[1, 2]])


def seeded(model, **options):
    torch.manual_seed(2)
    return model.generate(PROMPT, max_new_tokens=5, **options)


NEED_THE_SCORES = {
    "the watermark": FEATURES["watermark"],
    "beam search": FEATURES["beams"],
    "output_scores": lambda: {"output_scores": True, "return_dict_in_generate": True},
    "typical_p": lambda: {"typical_p": 0.5},
    "eta_cutoff": lambda: {"eta_cutoff": 0.1},
}


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("need", NEED_THE_SCORES)
def test_a_draw_that_would_undo_a_setting_raises(need, do_sample):
    model = make()
    vars(model.generation_config).update(NEED_THE_SCORES[need]())
    with pytest.raises(prim.InvalidArguments, match=f"{need} needs the scores.*draw=False"):
        seeded(model, do_sample=do_sample, logits_processor=[Sampler(top_p=0.9)])


def test_a_draw_with_an_assistant_raises():
    with pytest.raises(prim.InvalidArguments, match="assistant"):
        seeded(make(), assistant_model=make(1), logits_processor=[Sampler()])


@pytest.mark.parametrize("place", ["in the list", "in a nested list", "in a wrapper"])
def test_a_processor_after_the_draw_raises(place):
    sampler = Sampler()
    first = {
        "in the list": sampler,
        "in a nested list": lambda ids, x: transformers.LogitsProcessorList([sampler])(ids, x),
        "in a wrapper": lambda ids, x: sampler(ids, x),
    }[place]
    processors = [first, transformers.RepetitionPenaltyLogitsProcessor(1.5)]
    with pytest.raises(prim.InvalidArguments, match="RepetitionPenaltyLogitsProcessor after it"):
        seeded(make(), logits_processor=processors)


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize(
    ("in_config", "in_sampler", "in_effect"),
    [
        ({}, {}, {}),
        ({"temperature": 0.3, "top_k": 50}, {}, {"temperature": 0.3, "top_k": 50}),
        ({"min_p": 0.2, "top_p": 0.1}, {"top_p": 0.9}, {"min_p": 0.2, "top_p": 0.9}),
        ({"top_k": 2, "renormalize_logits": True}, {"top_k": None}, {}),
    ],
)
def test_an_option_that_is_left_out_is_the_generation_configs(
    simd, in_config, in_sampler, in_effect, do_sample
):
    model = make()
    vars(model.generation_config).update(in_config)
    sampler = pickle.loads(pickle.dumps(Sampler(**in_sampler, rng=5)))
    outputs = {"output_logits": True, "return_dict_in_generate": True}
    output = seeded(model, do_sample=do_sample, logits_processor=[sampler], **outputs)
    rng = np.random.default_rng(5)
    expected = [prim.sample(step, rng=rng, **in_effect) for step in output.logits]
    assert_array_equal(output.sequences[:, 2:].T, expected)


def test_a_top_k_of_50_counts_if_the_call_gives_it(simd):
    def generated(sampler, **options):
        return make().generate(PROMPT, logits_processor=[sampler], **options).tolist()

    plain = {"do_sample": True, "max_new_tokens": 9}
    expected = generated(Sampler(top_k=50, rng=0), **plain)
    assert generated(Sampler(rng=0), **plain) != expected
    assert generated(Sampler(rng=0), **plain, top_k=50) == expected
    config = transformers.GenerationConfig(**plain, top_k=50)
    assert generated(Sampler(rng=0), generation_config=config) == expected


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({}, "top_k=0"),
        ({"top_k": 0, "temperature": 0.6, "top_p": 0.9}, "temperature=1.0, top_p=1.0"),
        ({"top_k": 0, "top_h": 0.4}, "top_h=None"),
    ],
)
def test_filtering_twice_raises(options, advice):
    sampler = Sampler(top_p=0.95, draw=False)
    with pytest.raises(prim.InvalidArguments, match=advice):
        seeded(make(), do_sample=True, logits_processor=[sampler], **options)


@pytest.mark.parametrize("ends", [5, [5, 6, 7]])
def test_a_narrow_filter_leaves_beams_as_many_tokens_as_transformers(simd, ends):
    model, narrow = make(), {"temperature": 0.7, "top_p": 0.01}
    options = {"do_sample": True, "top_k": 0, "num_beams": 2, "eos_token_id": ends}
    options |= {"output_scores": True, "return_dict_in_generate": True}
    found = seeded(model, logits_processor=[Sampler(**narrow, draw=False)], **options)
    torch.testing.assert_close(found.scores, seeded(model, **narrow, **options).scores)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_beam_with_nothing_left_stays_so(simd, dtype):
    scores = torch.tensor([[1.0, 4.0, 2.0], [-torch.inf] * 3], dtype=getattr(torch, dtype))
    found = Sampler(2.0, top_k=2, draw=False)(None, scores)
    assert found.dtype == scores.dtype
    assert found.tolist() == [[-np.inf, 2, 1], [-np.inf] * 3]
    assert scores[0].tolist() == [1, 4, 2]


@pytest.mark.parametrize("top_k", [None, -1])
def test_the_ways_of_a_generation_config_to_say_off(simd, top_k):
    scores = torch.from_numpy(logits((4, 50)))
    off = {"temperature": None, "top_k": top_k, "top_p": None, "min_p": None}
    assert_array_equal(Sampler(**off, draw=False)(None, scores), scores)
    assert_array_equal(Sampler(**off, rng=1)(None, scores).argmax(-1), prim.sample(scores, rng=1))


@pytest.mark.parametrize(
    "options",
    [{"top_p": 2}, {"top_k": -2}, {"draw": "no"}]
    + [{name: 0, "draw": False} for name in ("temperature", "rng")],
)
def test_a_bad_option_is_refused_at_once(options):
    with pytest.raises(prim.InvalidArguments, match=next(iter(options))):
        Sampler(**options)


def test_a_sampler_that_0_2_pickled(simd):
    stored = pickle.loads((ROOT / "tests/stored/0.2.0-sampler.pickle").read_bytes())
    again = pickle.dumps(stored, protocol=2)
    assert b"prim.interop.transformers\nSampler\n" in again
    assert again.count(b"prim.") == 1
    scores = torch.from_numpy(logits((2, 50)))
    expected = prim.sample(scores, temperature=[0.7, 1.5], top_k=20, top_p=0.9, rng=5)
    for sampler in (stored, pickle.loads(again)):
        assert_array_equal(sampler(None, scores).exp(), np.eye(50)[expected])
