"""Keeps pickles independent of where prim's code lives."""

import sys
from collections.abc import Mapping
from typing import Any

from prim.desc.layout import memory_desc
from prim.desc.ops import divergence, entropy, logsumexp, loss, reorder, sampling, softmax, sum
from prim.desc.ops.rowwise import descriptor

# Pickles of 0.1.0 and 0.2.0 name these modules by the paths that they had then.
_MOVED = {
    "prim.desc.divergence": divergence,
    "prim.desc.entropy": entropy,
    "prim.desc.logsumexp": logsumexp,
    "prim.desc.loss": loss,
    "prim.desc.memory_desc": memory_desc,
    "prim.desc.reorder": reorder,
    "prim.desc.rowwise": descriptor,
    "prim.desc.rowwise.descriptor": descriptor,
    "prim.desc.sampling": sampling,
    "prim.desc.softmax": softmax,
    "prim.desc.sum": sum,
}


def use_public_paths(public: Mapping[str, Any]) -> None:
    """Make new pickles name these objects as `prim.<name>`, and let the old paths still load."""
    for member in public.values():
        member.__module__ = "prim"
    sys.modules.update(_MOVED)
