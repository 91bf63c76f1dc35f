"""DeBERTa-v2 and v3 on prim: their two relative biases are one score function."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.deberta_v2 import modeling_deberta_v2 as stock

from prim.interop.torch.flex.attention import attend
from prim.interop.transformers.adapting import distances, replace_classes


def adapt(model: Any) -> None:
    attentions = [(layer.attention.self, FusedSelfAttention) for layer in model.encoder.layer]
    replace_classes([(model.encoder, FusedEncoder), *attentions])


class FusedEncoder(stock.DebertaV2Encoder):
    """It leaves out the two arrays of queries x keys that its layers would share."""

    def get_attention_mask(self, attention_mask: Tensor) -> Tensor:
        if attention_mask.dim() == 2:
            return attention_mask
        return super().get_attention_mask(attention_mask)

    def get_rel_pos(
        self, hidden_states: Tensor, query_states: Any = None, relative_pos: Any = None
    ) -> Any:
        return relative_pos


class FusedSelfAttention(stock.DisentangledSelfAttention):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor,
        output_attentions: bool = False,
        query_states: Any = None,
        relative_pos: Any = None,
        rel_embeddings: Any = None,
    ) -> tuple[Tensor, Tensor | None]:
        mask = attention_mask.bool()
        if mask.dim() == 2:
            mask, sees_keys = mask[:, None, None, :], mask[:, None, :, None]
        else:
            sees_keys = mask.any(-1, keepdim=True)
        has_own_positions = query_states is not None or relative_pos is not None
        if output_attentions or has_own_positions or not hidden_states.is_cpu:
            others = output_attentions, query_states, relative_pos, rel_embeddings
            return super().forward(hidden_states, mask & sees_keys, *others)

        projections = self.query_proj, self.key_proj, self.value_proj
        query, key, value = (self._by_head(each(hidden_states)) for each in projections)
        terms = 1 + ("c2p" in self.pos_att_type) + ("p2c" in self.pos_att_type)
        scale = (self.attention_head_size * terms) ** -0.5
        score_mod = None
        if self.relative_attention:
            score_mod = self._score_function(query, key, self.pos_dropout(rel_embeddings), scale)
        dropout = self.dropout.p if self.dropout.training else 0.0
        result = attend(
            query, key, value, score_mod, mask=mask, scale=scale, dropout=dropout
        ).result
        # Transformers gives padding the mean of all values, and a loss over spans reads that.
        result = torch.where(sees_keys, result, value.mean(2, keepdim=True))
        return result.transpose(1, 2).flatten(2), None

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.num_attention_heads, -1)).transpose(-3, -2)

    def _score_function(self, query: Tensor, key: Tensor, embeddings: Tensor, scale: float) -> Any:
        span = self.pos_ebd_size
        relative = distances(query.shape[2], query.device)
        if self.position_buckets > 0:
            sizes = self.position_buckets, self.max_relative_positions
            relative = stock.make_log_bucket_position(relative, *sizes)
        buckets = (relative.int() + span).clamp(0, 2 * span - 1)

        def with_each_bucket(content: Tensor, projection: Any) -> Tensor:
            positions = self._by_head(projection(embeddings[: 2 * span])) * scale
            # In 16 bits, PyTorch's product is quick only with both factors dense along the depth.
            dense = positions.expand(len(content), *positions.shape).contiguous()
            return content.contiguous() @ dense.transpose(-2, -1)

        by_query = by_key = None
        shares = self.share_att_key
        if "c2p" in self.pos_att_type:
            by_query = with_each_bucket(query, self.key_proj if shares else self.pos_key_proj)
        if "p2c" in self.pos_att_type:
            by_key = with_each_bucket(key, self.query_proj if shares else self.pos_query_proj)

        def score_mod(score: Any, batch: Any, head: Any, i: Any, j: Any) -> Any:
            bucket = buckets[i - j]
            if by_query is not None:
                score = score + by_query[batch, head, i, bucket]
            if by_key is not None:
                score = score + by_key[batch, head, j, bucket]
            return score

        return score_mod
