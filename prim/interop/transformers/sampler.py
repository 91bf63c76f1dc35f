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


class Sampler(LogitsProcessor):
    """A logits processor that draws each token with `prim.sample`, or only filters the scores.

        model.generate(**inputs, do_sample=False, logits_processor=[Sampler(top_p=0.9)])

    Put it last. It leaves a score of 0 at the token and -inf elsewhere, which greedy search then
    picks. `rng` is a seed or a NumPy generator; `torch.manual_seed` has no part in the draws.

    With `draw=False` it gives the scores of `prim.filter_logits`, and `generate` draws from them
    with `do_sample=True`. Watermarks, beams, an assistant and transition scores need this form.

    `temperature`, `top_k`, `top_p` and `min_p` are `prim.sample`'s. Each is a number, None for off,
    or has one value for each row of the scores. A value out of range raises InvalidArguments.
    """

    _draw = True  # pickles of 0.2.0 lack it

    def __init__(
        self,
        temperature: Any = 1.0,
        top_k: Any = 0,
        top_p: Any = 1.0,
        min_p: Any = 0.0,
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
        self._options = {
            option.name: value if is_per_row(value) else option.checked(value)
            for option, value in zip(options, (temperature, top_k, top_p, min_p), strict=True)
            if value is not None
        }
        self._rng = np.random.default_rng(rng)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        with torch_threads():
            return self._drawn(scores.detach()) if self._draw else self._filtered(scores.detach())

    def _drawn(self, scores: torch.Tensor) -> torch.Tensor:
        tokens = sample(scores, rng=self._rng, **self._options)
        chosen = torch.from_numpy(tokens).unsqueeze(-1)
        return torch.full_like(scores, -torch.inf).scatter_(-1, chosen, 0.0)

    def _filtered(self, scores: torch.Tensor) -> torch.Tensor:
        filtered = torch.empty_like(scores)
        filter_logits(scores, out=filtered, **self._options)
        # A beam with no token left must stay at -inf: as NaN, it would spoil the other beams.
        unfilterable = filtered[..., 0].isnan()
        filtered[unfilterable] = scores[unfilterable]
        return filtered
