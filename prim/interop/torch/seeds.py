"""Dropout's seed, which must be the same in both passes.

To save memory, the compiler may run any op again in the backward pass, random ones too. It restores
the generator for those that are marked as checkpointed, so the draw is marked.
"""

import sys

import torch
from torch import Tensor

from prim.interop.torch import eager

# Inductor would merge torch.randint with the graph's other draws, and lose the mark.
torch.library.define(
    "prim_dnn::seed", "(Tensor unique) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,)
)
torch.library.impl("prim_dnn::seed", "cpu", lambda unique: _draw(unique.device))
torch.library.register_fake("prim_dnn::seed", lambda unique: torch.empty_like(unique))


def _draw(device: torch.device) -> Tensor:
    return torch.randint(2**62, (), device=device)


def new_seed(device: torch.device) -> Tensor:
    """From PyTorch's generator."""
    if not torch.compiler.is_compiling() or eager.is_transformed():
        return _draw(device)
    # The compiler merges equal calls, but never two of torch.empty.
    return torch.ops.prim_dnn.seed(torch.empty((), dtype=torch.int64, device=device))


def make_draws_repeatable() -> None:
    """Call it in a backward pass that uses a seed. It acts only while that pass is being traced."""
    tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if tracing is None or (mode := tracing.get_proxy_mode()) is None:
        return
    from torch.utils.checkpoint import CheckpointPolicy

    draw = torch.ops.prim_dnn.seed.default
    for node in mode.tracer.graph.find_nodes(op="call_function", target=draw):
        # With the highest id, it is never taken for the end of an earlier checkpointed region.
        node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=sys.maxsize)
