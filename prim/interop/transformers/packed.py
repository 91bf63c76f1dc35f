"""Attention over packed sequences, whose starts count the tokens of the flattened batch."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prim.desc.errors import InvalidArguments, Unimplemented
from prim.interop.torch.attention import autocast
from prim.interop.torch.attention_operators import Starts, arguments_of, attend
from prim.interop.torch.varlen import check_counts

_NAMES = "cu_seq_lens_q, cu_seq_lens_k"


def starts_of(of_queries: Any, of_keys: Any, of_mask: Tensor | None) -> Starts | None:
    """From `cu_seq_lens_q` and `cu_seq_lens_k`, and from what `position_ids` marked in the mask."""
    if of_queries is None and of_keys is None:
        return None if of_mask is None else Starts(of_mask, of_mask)
    check_counts("cu_seq_lens_q", of_queries)
    check_counts("cu_seq_lens_k", of_keys)
    if of_mask is None:
        return Starts(of_queries, of_keys)
    if of_queries is not of_keys and not torch.equal(of_queries, of_keys):
        raise InvalidArguments(f"{_NAMES}: expected them equal, since position_ids are packed too")
    # Either kind of start separates tokens. One that both have makes an empty sequence.
    merged = torch.cat([of_queries, of_mask]).sort().values
    return Starts(merged, merged)


def attend_ragged(
    query: Tensor, key: Tensor, value: Tensor, starts: Starts, is_causal: bool, **options: Any
) -> Tensor:
    """In one call. It takes [B, H, L, D], and gives [B, L, H, Dv]."""
    tensors = [each.transpose(0, 1).flatten(1, 2) for each in autocast(query, key, value)]
    result, _ = attend(arguments_of(*tensors, starts=starts, causal=is_causal, **options))
    return result.transpose(0, 1).unflatten(0, (query.shape[0], query.shape[2]))


class Span(NamedTuple):
    """Where one sequence lies."""

    row: slice
    queries: slice
    keys: slice

    @property
    def query_offset(self) -> int:
        """It puts the last query at the last key."""
        return (self.keys.stop - self.keys.start) - (self.queries.stop - self.queries.start)


def spans(starts: Starts, batch: int, queries: int, keys: int) -> Iterator[Span]:
    """Those of the sequences that have queries. `queries` and `keys` count a row's tokens."""
    if torch.jit.is_tracing():
        raise Unimplemented(f"{_NAMES}: beside a mask, a trace would hold for these values only")
    of_queries = _checked_bounds("cu_seq_lens_q", starts.query, batch * queries)
    of_keys = _checked_bounds("cu_seq_lens_k", starts.key, batch * keys)
    if len(of_queries) != len(of_keys):
        raise InvalidArguments(
            f"{_NAMES}: expected as many sequences, got {len(of_queries)} and {len(of_keys)}"
        )
    for own_queries, own_keys in zip(of_queries, of_keys, strict=True):
        if own_queries:
            row = own_queries.start // queries
            yield Span(
                slice(row, row + 1),
                _within_row(own_queries, row, queries),
                _within_row(own_keys, row, keys),
            )


def _checked_bounds(name: str, starts: Tensor, tokens: int) -> list[range]:
    values = starts.tolist()
    if values[:1] != [0] or values[-1] != tokens or values != sorted(values):
        raise InvalidArguments(f"{name}: expected to rise from 0 to {tokens} tokens, got {starts}")
    return [range(*pair) for pair in itertools.pairwise(values)]


def _within_row(tokens: range, row: int, length: int) -> slice:
    start, stop = tokens.start - row * length, tokens.stop - row * length
    if start < 0 or stop > length:
        raise Unimplemented(f"{_NAMES}: beside a mask, each sequence must lie within one row")
    return slice(start, stop)
