"""What "prim" does in each family of Transformers models, on each kind of input that it takes.

`transformers_families.txt` pins the outcomes, so that no family stops matching "eager" unseen.
"""

import re
from pathlib import Path

import pytest
from helpers import ROOT

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import model_families  # noqa: E402
import tiny_models  # noqa: E402

LINES = Path(__file__).with_name("transformers_families.txt").read_text().splitlines()
PINNED = dict(line.split(maxsplit=1) for line in LINES if not line.startswith("#"))
QUICK_FAMILIES = {
    "bert": "an encoder",
    "modernbert": "a window on both sides",
    "vit": "no mask",
    "gpt2": "a decoder",
    "llama": "grouped heads",
    "mistral": "a sliding window",
    "gemma2": "a softcap",
    "gpt_oss": "sinks",
    "deepseek_v3": "values narrower than the keys",
    "bart": "cross-attention",
    "whisper": "cross-attention to sound",
    "t5": "a learnt position bias",
    "bridgetower": "images with no mask, and a wrong is_causal",
    "mpnet": "attention code of its own, which reads prim's mask",
}
RIGHT_OR_LOUD = r"matches( sdpa only)?|never calls prim|has no tiny case|raises \w+: \S+"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Some default configs name a backbone or a kernel on the Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def described(family, **options):
    outcomes = model_families.outcomes(family, **options)
    return "; ".join(f"{kind} {what}" for kind, what in outcomes.items()) or "takes other inputs"


@pytest.mark.parametrize("family", QUICK_FAMILIES)
def test_outputs_and_gradients_are_those_of_eager(family, simd):
    assert described(family, tolerance=1e-4) == PINNED[family]
    assert "raises" not in PINNED[family] and "no tiny case" not in PINNED[family]


@pytest.mark.huge
@pytest.mark.parametrize("family", PINNED)
def test_a_family_does_what_is_pinned(family, simd):
    assert described(family) == PINNED[family]


@pytest.mark.slow
def test_every_family_is_pinned():
    assert list(PINNED) == tiny_models.families(model_families.CAN_SEE_THE_NAME)


def test_no_wrong_result_is_pinned():
    for family, line in PINNED.items():
        for outcome in line.split("; "):
            assert re.fullmatch(rf"\w+ ({RIGHT_OR_LOUD})|takes other inputs", outcome), family


def test_the_docs_name_every_family_that_cannot_be_built():
    lines = (ROOT / "docs/attention.md").read_text().splitlines()
    (row,) = [line for line in lines if "KeyError: 'prim'" in line]
    named = re.findall(r"`(\w+)`", row.split("|")[1])
    assert named == [family for family, line in PINNED.items() if "KeyError" in line]
