"""Trains a table of relative biases inside attention, with no array of queries x keys.

Each head must copy the token that stands a certain distance back. Only the bias knows positions, so
it has to find those distances.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask

from prim.interop.torch import flex_attention

DISTANCES = 1, 3, 7, 12
TOKENS = 256
REACH = 16
"""All distances from here on share one bias."""


class RelativeAttention(nn.Module):
    def __init__(self, heads: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.zeros(heads, REACH + 1))
        self.causal = create_block_mask(
            lambda b, h, i, j: j <= i, None, None, TOKENS, TOKENS, "cpu"
        )

    def add_bias(self, score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + self.table[head, (i - j).clamp(0, REACH)]

    def forward(self, x: Tensor) -> Tensor:
        return flex_attention(x, x, x, self.add_bias, self.causal, scale=0.01)


def main() -> None:
    torch.manual_seed(0)
    model = RelativeAttention(heads=len(DISTANCES))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.2)
    for step in range(61):
        x = torch.randn(4, len(DISTANCES), TOKENS, 16)
        target = torch.stack([x[:, head].roll(back, 1) for head, back in enumerate(DISTANCES)], 1)
        loss = F.mse_loss(model(x)[:, :, REACH:], target[:, :, REACH:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    print(f"learnt distances {model.table.argmax(1).tolist()}")


if __name__ == "__main__":
    main()
