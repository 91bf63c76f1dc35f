"""Sampling for Hugging Face Transformers' `generate`."""

from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessor

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.ops.sampling import FILTER_OPTIONS, SAMPLE_OPTIONS
from prim.functions.arguments import is_per_row
from prim.functions.sampling import filter_logits, sample
from prim.interop.torch.bridge import torch_threads
from prim.interop.transformers.generate_call import GenerateCall, enclosing_call
from prim.interop.transformers.sampler_conflicts import check_drawing, check_filtering


class _Unset:
    def __repr__(self) -> str:
        return "<as in generate>"


_UNSET = _Unset()


class Sampler(LogitsProcessor):
    """A logits processor that draws each token with `prim.sample`, or only filters the scores.

        model.generate(**inputs, do_sample=False, logits_processor=[Sampler(top_p=0.9)])

    Put it last. It leaves a score of 0 at the token and -inf elsewhere, which greedy search then
    picks. `rng` is a seed or a NumPy generator; `torch.manual_seed` has no part in the draws.

    With `draw=False` it gives the scores of `prim.filter_logits`, and `generate` draws from them
    with `do_sample=True`. Watermarks, beams, an assistant and transition scores need this form.

    `temperature`, `top_k`, `top_p` and `min_p` are `prim.sample`'s. Each is a number, None for off,
    or has one value for each row of the scores. One that is left out is as the call of `generate`
    or the model's generation config sets it, and else off.

    It raises InvalidArguments for a value out of range, and in a call of `generate` whose result
    it would spoil.
    """

    # Older pickles lack these.
    _draw = True
    _unset: tuple[str, ...] = ()

    def __init__(
        self,
        temperature: Any = _UNSET,
        top_k: Any = _UNSET,
        top_p: Any = _UNSET,
        min_p: Any = _UNSET,
        rng: Any = None,
        *,
        draw: bool = True,
    ) -> None:
        self._draw = checks.flag("draw", draw)
        if rng is not None and not draw:
            raise InvalidArguments("rng: with draw=False, generate draws; use torch.manual_seed")
        if not is_per_row(top_k) and top_k == -1:
            top_k = None
        options = SAMPLE_OPTIONS if draw else FILTER_OPTIONS
        given = list(zip(options, (temperature, top_k, top_p, min_p), strict=True))
        self._unset = tuple(option.name for option, value in given if value is _UNSET)
        self._options = {
            option.name: value if is_per_row(value) else option.checked(value)
            for option, value in given
            if value is not None and value is not _UNSET
        }
        self._rng = np.random.default_rng(rng)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        call = enclosing_call()
        with torch_threads():
            return (self._drawn if self._draw else self._filtered)(scores.detach(), call)

    def _drawn(self, scores: torch.Tensor, call: GenerateCall) -> torch.Tensor:
        check_drawing(call)
        options = {name: call.setting(name) for name in self._unset} | self._options
        tokens = sample(scores, rng=self._rng, **options)
        chosen = torch.from_numpy(tokens).unsqueeze(-1)
        return torch.full_like(scores, -torch.inf).scatter_(-1, chosen, 0.0)

    def _filtered(self, scores: torch.Tensor, call: GenerateCall) -> torch.Tensor:
        check_filtering(call)  # so no filter of the generation config is on
        filtered = torch.empty_like(scores)
        filter_logits(scores, out=filtered, **self._options)
        if (fewest := call.fewest_tokens()) > 1:
            best = torch.empty_like(scores)
            temperature = self._options.get("temperature")
            filter_logits(scores, temperature=temperature, top_k=fewest, out=best)
            filtered = torch.maximum(filtered, best)
        # A beam with no token left must stay at -inf: as NaN, it would spoil the other beams.
        unfilterable = filtered[..., 0].isnan()
        filtered[unfilterable] = scores[unfilterable]
        return filtered
