"""Runs a family of Transformers models under "prim" and "eager", and says what happened."""

import importlib
import inspect
import itertools
import re
from typing import NamedTuple
from unittest import mock

import model_inputs
import torch
import transformers
from tiny_models import (
    FULL_WIDTHS,
    SMALL_SIZES,
    difference,
    results,
    tiny,
    with_attention,
    with_prim,
)

from prim import Unimplemented
from prim.interop.transformers import attention

_MOST_CLASSES = 5
_TOO_SLOW_AT_FULL = "Sam3Tracker"
_TOLERANCE = 1e-3
# Rounding grows through Dory's 36 layers and X-CLIP's prompts, and flips ReLUs in depth heads.
_LOOSER = {"dory": 0.05, "chmv2": 0.015, "tipsv2_dpt": 0.015, "x_clip": 0.005}
CAN_SEE_THE_NAME = r"ATTENTION_FUNCTIONS|attn_implementation|masking_utils|AutoModel|_backbone\("
"""What is in the code of a family that reads `attn_implementation`, or holds a model that may."""
_UNTRIED = "has no tiny case"


class Case(NamedTuple):
    """A model under "eager", and for each kind of input, its batches with their `results`."""

    model: torch.nn.Module
    expected: dict[str, list[tuple[dict, dict]]]


def _model_classes(family):
    """Its base models, and then those with a head."""
    package = importlib.import_module(f"transformers.models.{family}")
    names = sorted((name for name in dir(package) if "PreTrained" not in name), key=len)
    patterns = "Model$", "For(CausalLM|Conditional|CTC)", "For[A-Z]|(En|De)coder$|Backbone$"
    names = dict.fromkeys(name for each in patterns for name in names if re.search(each, name))
    classes = [getattr(package, name) for name in names]
    models = [
        cls
        for cls in classes
        if inspect.isclass(cls) and issubclass(cls, transformers.PreTrainedModel)
    ]
    return models[:_MOST_CLASSES]


def _case(model_class):
    """The tiny model that runs on the most kinds of input under "eager", or None."""
    best = None
    for sizes in (*SMALL_SIZES, FULL_WIDTHS):
        if sizes is FULL_WIDTHS and (best or model_class.__name__.startswith(_TOO_SLOW_AT_FULL)):
            break  # it is slow, and so only a last resort
        try:
            model = tiny(model_class, sizes)
        except Exception:  # one recipe cannot suit every family
            continue
        expected = {}
        for kind, batches in model_inputs.batches(model).items():
            if pairs := [pair for inputs in batches if (pair := _with_results(model, inputs))]:
                expected[kind] = pairs
        if len(expected) > (len(best.expected) if best else 0):
            best = Case(model, expected)
        if _kinds_given(expected) >= set(model_inputs.kinds_taken(model)):
            break
    return best


def _kinds_given(expected):
    """Some models take text only beside another kind."""
    has_text = any("input_ids" in pairs[0][0] for pairs in expected.values())
    return expected.keys() | ({"text"} if has_text else set())


def _with_results(model, inputs):
    try:
        found = results(model, inputs)
    except Exception:  # such as a model with no gradients
        return None
    return (inputs, found) if all(each.isfinite().all() for each in found.values()) else None


def cases(family):
    """Its models, as long as they bring new kinds of input, such as a vision tower's images."""
    covered = set()
    for model_class in _model_classes(family):
        kinds = set(model_inputs.kinds_taken(model_class))
        if kinds - covered and (case := _case(model_class)):
            new = {kind: pairs for kind, pairs in case.expected.items() if kind not in covered}
            covered |= _kinds_given(new)
            yield Case(case.model, new)


def _gives_no_attentions(model, inputs):
    """Whether `output_attentions=True` gives an empty result, or Nones, in place of an error."""
    try:
        with torch.no_grad():
            outputs = model(**inputs, output_attentions=True)
    except (Unimplemented, TypeError):  # the second, if it has no such argument
        return False
    fields = outputs.items() if isinstance(outputs, dict) else []
    found = [value for name, value in fields if name.endswith("attentions")]
    return any(len(each) == 0 or any(one is None for one in each) for each in found)


def _matches_sdpa(model, pairs):
    """Where "eager" is the one that is wrong: SeamlessM4T v2's adds a bool mask to the scores."""
    if not model._supports_sdpa:
        return False
    sdpa = with_attention(model, "sdpa")
    errors = [difference(results(model, inputs), results(sdpa, inputs)) for inputs, _ in pairs]
    return max(errors) < _TOLERANCE


def _outcome(eager, pairs, tolerance):
    try:
        model = with_prim(eager)
    except KeyError as error:
        return f"raises KeyError: {error}"
    real = attention.scaled_dot_product_attention
    with mock.patch.object(attention, "scaled_dot_product_attention", wraps=real) as attend:
        try:
            worst = max(difference(results(model, inputs), right) for inputs, right in pairs)
        except Unimplemented as error:
            return f"raises Unimplemented: {str(error).split(':')[0]}"
    if worst > tolerance:
        return "matches sdpa only" if _matches_sdpa(model, pairs) else f"differs by {worst:.2g}"
    if not attend.called:
        return "never calls prim"
    inputs = pairs[0][0]
    if _gives_no_attentions(model, inputs) and not _gives_no_attentions(eager, inputs):
        return "loses the attentions"
    return "matches"


def _without_a_case(model_class):
    """No tiny model runs, but a whole one with no weights shows whether "prim" can be built."""
    try:
        with torch.device("meta"):
            model_class._from_config(model_class.config_class(), attn_implementation="prim")
    except Exception as error:  # some default configs do not build under any name
        if isinstance(error, KeyError) and error.args == ("prim",):
            return f"raises KeyError: {error}"
    return _UNTRIED


def outcomes(family, tolerance=_TOLERANCE):
    """What "prim" does on each kind of input that the family takes."""
    classes = _model_classes(family)
    kinds = itertools.chain.from_iterable(map(model_inputs.kinds_taken, classes))
    found = {kind: _UNTRIED for kind in kinds if kind != "states"}
    for case in cases(family):
        for kind, pairs in case.expected.items():
            found[kind] = _outcome(case.model, pairs, _LOOSER.get(family, tolerance))
            if "input_ids" in pairs[0][0] and found["text"] == _UNTRIED:
                found["text"] = found[kind]
    for kind in [kind for kind in found if found[kind] == _UNTRIED]:
        takers = (cls for cls in classes if kind in model_inputs.kinds_taken(cls))
        found[kind] = _without_a_case(next(takers))
    return dict(sorted(found.items()))
