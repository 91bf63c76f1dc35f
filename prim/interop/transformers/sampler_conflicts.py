"""Refuses a call of `generate` in which a `Sampler` would not give Transformers' own sampling."""

import transformers

from prim.desc.errors import InvalidArguments
from prim.interop.transformers.generate_call import GenerateCall

_FILTERS = {
    transformers.TemperatureLogitsWarper: "temperature=1.0",
    transformers.TopKLogitsWarper: "top_k=0",
    transformers.TopPLogitsWarper: "top_p=1.0",
    transformers.MinPLogitsWarper: "min_p=None",
}
"""Transformers' forms of the Sampler's options, and the argument that turns each off."""
_OTHER_FILTERS = {
    "top_h": (None,),
    "typical_p": (None, 1),
    "epsilon_cutoff": (None, 0),
    "eta_cutoff": (None, 0),
}
"""The filters that prim lacks, and the values at which each is off."""
# These leave a row as it is if it has 0 at one token and -inf elsewhere.
_KEEP_A_DRAW = transformers.LogitNormalization, *_FILTERS


def check_filtering(call: GenerateCall) -> None:
    if call.setting("is_assistant"):  # it only proposes tokens, and its model has the last word
        return
    if off := [_FILTERS[type(each)] for each in call.later if type(each) in _FILTERS]:
        raise InvalidArguments(
            "Sampler(draw=False): generate would filter the scores again, by its generation config "
            f"or its default of top_k=50; pass it {', '.join(off)}, and leave these to the Sampler"
        )
    if call.setting("do_sample") and call.setting("top_h") is not None:
        raise InvalidArguments(
            "Sampler(draw=False): top_h must run between the temperature and the other filters; "
            "pass generate top_h=None, or use no Sampler"
        )


def check_drawing(call: GenerateCall) -> None:
    if need := _need_of_scores(call):
        raise InvalidArguments(
            f"Sampler: it leaves only the token that it drew, but {need} needs the scores; use "
            "Sampler(..., draw=False), and pass generate do_sample=True and top_k=0"
        )


def _need_of_scores(call: GenerateCall) -> str | None:
    if call.setting("watermarking_config") is not None:
        return "the watermark"
    if (call.setting("num_beams") or 1) > 1:
        return "beam search"
    if call.setting("is_assistant"):
        return "an assistant model"
    if call.setting("output_scores") and call.setting("return_dict_in_generate"):
        return "output_scores"
    for name, off in _OTHER_FILTERS.items():
        if call.setting(name) not in off:
            return name
    for processor in call.later:
        if type(processor) not in _KEEP_A_DRAW:
            return f"the {type(processor).__name__} after it"
    return None
