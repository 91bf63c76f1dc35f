"""Trains a small network whose norm and activation are NumPy code for one row.

Each becomes one fused PyTorch op, and prim derives its backward pass.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prim.interop.torch import rowwise

WIDTH = 64


@rowwise
def add_rms_norm(x: Any, residual: Any, weight: Any, *, eps: float = 1e-6) -> Any:
    """The normalised sum, and the sum itself, which is the next residual."""
    total = x if residual is None else x + residual
    return total / np.sqrt((total * total).mean() + eps) * weight, total


@rowwise
def swiglu(gate: Any, up: Any) -> Any:
    sigmoid = 0.5 + 0.5 * np.tanh(0.5 * gate)  # unlike exp(-gate), it cannot overflow
    return gate * sigmoid * up


def plain_add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    return F.rms_norm(total, weight.shape, weight, 1e-6), total


def plain_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


class Block(nn.Module):
    def __init__(self, is_fused: bool) -> None:
        super().__init__()
        self.norm = add_rms_norm if is_fused else plain_add_rms_norm
        self.activation = swiglu if is_fused else plain_swiglu
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.gate_and_up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        normalised, residual = self.norm(x, residual, self.weight)
        gate, up = self.gate_and_up(normalised).chunk(2, dim=-1)
        return self.down(self.activation(gate, up)), residual


def train(is_fused: bool) -> list[float]:
    """The loss at each step, in learning to multiply neighbouring features."""
    torch.manual_seed(0)
    blocks = nn.ModuleList([Block(is_fused) for _ in range(2)])
    optimizer = torch.optim.SGD(blocks.parameters(), lr=1.0, momentum=0.9)
    inputs = torch.randn(256, WIDTH)
    targets = inputs + inputs * inputs.roll(1, -1)
    losses = []
    for _ in range(40):
        x, residual = inputs, None
        for block in blocks:
            x, residual = block(x, residual)
        loss = F.mse_loss(x + residual, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    fused, plain = train(is_fused=True), train(is_fused=False)
    print(f"loss: from {fused[0]:.3f} to {fused[-1]:.3f}")
    print(f"beside plain PyTorch: difference {np.abs(np.subtract(fused, plain)).max():.1e}")


if __name__ == "__main__":
    main()
