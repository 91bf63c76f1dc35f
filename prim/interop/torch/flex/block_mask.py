"""Turns PyTorch's BlockMask into one mask function.

Its lists of blocks count as well as its `mask_mod`, because a mask that was built by hand may have
a pattern that is only in those lists.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from prim.desc.errors import InvalidArguments

_HIDDEN, _PARTIAL, _FULL = range(3)
_ENDLESS_BLOCK = 1 << 30
"""PyTorch's size for the one block of a mask that fits any lengths."""


def mask_function(block_mask: Any, query: Tensor, key: Tensor) -> Callable[..., Any]:
    _check(block_mask, query.shape[2], key.shape[2])
    height, width = block_mask.BLOCK_SIZE
    kinds = _kinds_of_blocks(block_mask, columns=(key.shape[2] + width - 1) // width)
    _check_batch_and_heads(kinds, query)
    has_full_blocks = block_mask.full_kv_indices is not None

    def is_visible(batch: Any, head: Any, i: Any, j: Any) -> Any:
        is_kept = block_mask.mask_mod(batch, head, i, j)
        outer = [batch, head]
        for axis, index in enumerate((batch, head)):
            if kinds.shape[axis] > 1:
                continue
            if has_full_blocks and query.shape[axis] > 1 and index.graph.has_used(index):
                return is_kept  # the blocks were found for index 0, and say nothing of the others
            outer[axis] = 0  # unlike a broadcast, it is one value for a tile of several heads
        kind = kinds[outer[0], outer[1], i // height, j // width]
        return (kind == _FULL) | ((kind == _PARTIAL) & is_kept)

    return is_visible


def _check(block_mask: Any, queries: int, keys: int) -> None:
    if not hasattr(block_mask, "kv_indices"):
        raise InvalidArguments(
            f"block_mask: expected a BlockMask, as create_block_mask gives, "
            f"got {type(block_mask).__name__}"
        )
    if getattr(block_mask.mask_mod, "__name__", "") == "_sliced_mask_mod_error":
        raise InvalidArguments(
            "block_mask: a sliced BlockMask has lost its mask_mod; set one for the slice's indices"
        )
    lengths = tuple(block_mask.seq_lengths)
    if lengths != (queries, keys) and min(block_mask.BLOCK_SIZE) < _ENDLESS_BLOCK:
        raise InvalidArguments(
            f"block_mask: expected one for {queries} queries and {keys} keys, "
            f"got one for {lengths[0]} and {lengths[1]}"
        )


def _kinds_of_blocks(block_mask: Any, columns: int) -> Tensor:
    """[batch or 1, heads or 1, rows of blocks, columns of blocks], and one spare column."""
    rows = block_mask.kv_num_blocks.shape
    kinds = block_mask.kv_indices.new_full((*rows, columns + 1), _HIDDEN, dtype=torch.int32)
    for kind, counts, indices in (
        (_PARTIAL, block_mask.kv_num_blocks, block_mask.kv_indices),
        (_FULL, block_mask.full_kv_num_blocks, block_mask.full_kv_indices),
    ):
        if indices is not None:
            is_listed = torch.arange(indices.shape[-1], device=kinds.device) < counts.unsqueeze(-1)
            listed = torch.where(is_listed, indices, columns).clamp(max=columns)
            kinds = kinds.scatter(-1, listed.long(), kind)
    return kinds[(None,) * (4 - kinds.dim())]


def _check_batch_and_heads(kinds: Tensor, query: Tensor) -> None:
    batch, heads = query.shape[:2]
    if kinds.dim() > 4 or 1 < kinds.shape[0] < batch or 1 < kinds.shape[1] < heads:
        raise InvalidArguments(
            f"block_mask: expected one for a batch of 1 or {batch} and 1 or {heads} heads, "
            f"got one for {tuple(kinds.shape[:-2])}"
        )
