import numpy as np
import pytest
from helpers import logits
from numpy.testing import assert_array_equal

import prim

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from prim.interop.transformers import Sampler  # noqa: E402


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
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=300, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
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


def test_a_bad_option_is_refused_at_once():
    with pytest.raises(prim.InvalidArguments, match="top_p"):
        Sampler(top_p=2)
