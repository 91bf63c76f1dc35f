"""MPNet on prim: its relative bias is a score function."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.mpnet import modeling_mpnet as stock

from prim.interop.torch.flex.attention import attend
from prim.interop.transformers.adapting import distances, replace_classes
from prim.interop.transformers.attention import with_infinities


def adapt(model: Any) -> None:
    if not isinstance(model.encoder, FusedEncoder):
        attentions = [(layer.attention.attn, FusedSelfAttention) for layer in model.encoder.layer]
        replace_classes([(model.encoder, FusedEncoder), *attentions])
        # A hook, since the model's class gives its name to saved configs.
        model.register_forward_pre_hook(pass_one_row_of_mask, with_kwargs=True)


def pass_one_row_of_mask(model: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """The model would repeat a padding mask for each query, but takes one of rank 4 as it is."""
    is_positional = len(arguments) > 1
    mask = arguments[1] if is_positional else named.get("attention_mask")
    if mask is None or mask.dim() != 2:
        return None
    row = mask.new_zeros(mask.shape, dtype=model.dtype)
    row = row.masked_fill(mask == 0, torch.finfo(model.dtype).min)[:, None, None, :]
    if is_positional:
        return (arguments[0], row, *arguments[2:]), named
    return arguments, {**named, "attention_mask": row}


class FusedEncoder(stock.MPNetEncoder):
    def compute_position_bias(
        self, x: Tensor, position_ids: Any = None, num_buckets: int = 32
    ) -> Tensor:
        """A table to index by [head, j - i], unless the positions are given."""
        if position_ids is not None:
            return super().compute_position_bias(x, position_ids, num_buckets)
        buckets = self.relative_position_bucket(distances(x.shape[1], x.device), num_buckets)
        return self.relative_attention_bias(buckets).t().contiguous()


class FusedSelfAttention(stock.MPNetSelfAttention):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        position_bias: Any = None,
        output_attentions: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, ...]:
        mask, bias = attention_mask, position_bias
        is_table = bias is not None and bias.dim() == 2
        is_usual_mask = mask is None or (mask.is_floating_point() and not mask.requires_grad)
        if output_attentions or not (is_table and is_usual_mask and hidden_states.is_cpu):
            if is_table:
                positions = torch.arange(hidden_states.shape[1], device=bias.device)
                bias = bias[:, positions - positions[:, None]]
            return super().forward(hidden_states, mask, bias, output_attentions, **kwargs)

        query, key, value = (
            each(hidden_states).unflatten(-1, (-1, self.attention_head_size)).transpose(1, 2)
            for each in (self.q, self.k, self.v)
        )
        result = attend(
            query,
            key,
            value,
            lambda score, batch, head, i, j: score + bias[head, j - i],
            mask=None if mask is None else with_infinities(mask, in_every_row=False),
            dropout=self.dropout.p if self.dropout.training else 0.0,
        ).result
        return (self.o(result.transpose(1, 2).flatten(2)),)
