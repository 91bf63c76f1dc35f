"""Decides which of the keywords that prim's attention does not take may be ignored.

Models hand their callers' keywords down to attention, so no list of harmless ones is complete.
One that is not listed here is ignored only if the model's own eager attention ignores it too.
"""

import functools
import inspect
import sys
from typing import Any

from prim.desc.errors import Unimplemented

_HARMLESS = frozenset(
    {
        "cache_position",
        "deterministic",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",  # the mask has the packed sequences that they mark
        "return_dict",
        "seq_idx",
        "shift_labels",
        "use_cache",
    }
)
# Eager attention does not take these, but only because models serve it in another way.
_REFUSED = frozenset({"indices", "block_indices", "output_attentions"})


def check_ignorable(module: Any, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if name in _HARMLESS or value is None or value is False:
            continue
        module_class: type = type(module)
        if name in _REFUSED or not _eager_ignores(module_class, name):
            raise Unimplemented(
                f"{name}: {module_class.__name__} passes this keyword, which prim's attention "
                'does not handle; use attn_implementation="eager"'
            )


@functools.cache
def _eager_ignores(module_class: type, name: str) -> bool:
    """False too if the model has no eager function under the usual name."""
    for base in module_class.__mro__:
        eager = getattr(sys.modules.get(base.__module__), "eager_attention_forward", None)
        if eager:
            return name not in inspect.signature(eager).parameters
    return False
