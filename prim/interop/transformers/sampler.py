"""Sampling for Hugging Face Transformers' `generate`."""

from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessor

from prim.desc.ops.sampling import SAMPLE_OPTIONS
from prim.functions.arguments import is_per_row
from prim.functions.sampling import sample
from prim.interop.torch.bridge import torch_threads


class Sampler(LogitsProcessor):
    """A logits processor that draws each token itself, with `prim.sample`.

        model.generate(**inputs, do_sample=False, logits_processor=[Sampler(top_p=0.9)])

    Put it last. It leaves a score of 0 at the token and -inf elsewhere, which greedy search then
    picks. Each option is a number, or has one value for each sequence of the batch. `rng` is a seed
    or a NumPy generator; `torch.manual_seed` has no part in the draws.

    `temperature`, `top_k`, `top_p` and `min_p` are `prim.sample`'s. A value out of range raises
    InvalidArguments.
    """

    def __init__(
        self,
        temperature: Any = 1.0,
        top_k: Any = 0,
        top_p: Any = 1.0,
        min_p: Any = 0.0,
        rng: Any = None,
    ) -> None:
        pairs = zip(SAMPLE_OPTIONS, (temperature, top_k, top_p, min_p), strict=True)
        self._options = {
            option.name: value if is_per_row(value) else option.checked(value)
            for option, value in pairs
        }
        self._rng = np.random.default_rng(rng)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        with torch_threads():
            tokens = sample(scores.detach(), rng=self._rng, **self._options)
        chosen = torch.from_numpy(tokens).unsqueeze(-1)
        return torch.full_like(scores, -torch.inf).scatter_(-1, chosen, 0.0)
