"""What the adapters of models with attention code of their own have in common."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from prim.desc.errors import Unimplemented


def replace_classes(replacements: Sequence[tuple[nn.Module, type[nn.Module]]]) -> None:
    """Give each module a subclass of its class. Its state stays, and copies keep the subclass."""
    for module, fused in replacements:
        if type(module) not in (fused, fused.__base__) or "forward" in vars(module):
            raise Unimplemented(
                f"fuse_attention: this model's {type(module).__name__} has been customised, or its "
                "forward replaced, and fusing would undo that"
            )
    for module, fused in replacements:
        module.__class__ = fused


def distances(tokens: int, device: torch.device) -> Tensor:
    """Each distance d between two tokens, at the index d: the negative ones count from the end.

    A score function then needs no offset, so it has one trace for all lengths.
    """
    ahead = torch.arange(tokens, device=device)
    return torch.cat([ahead, ahead - tokens])
