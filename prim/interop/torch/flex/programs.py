"""How a call of the op holds its traced functions.

An eager call has them as "modifiers". A graph has them as the text "programs", which is all that
another process needs to run it.
"""

import functools
import json

from prim.desc.ops.attention.modifiers import Modifier
from prim.desc.ops.rowwise.program import Extent, Node, Program
from prim.functions.signature import Arguments


def modifiers_of(arguments: Arguments) -> dict[str, Modifier]:
    """By name, and without their tables."""
    return arguments["modifiers"] if "modifiers" in arguments else _parsed(arguments["programs"])


def with_text(arguments: Arguments) -> Arguments:
    fields = {
        name: (each.program.nodes, each.program.results, each.table_count)
        for name, each in modifiers_of(arguments).items()
    }
    return arguments | {"programs": json.dumps(fields)}


@functools.lru_cache(256)
def _parsed(text: str) -> dict[str, Modifier]:
    modifiers = {}
    for name, (listed, results, table_count) in json.loads(text).items():
        nodes = tuple(
            Node(op, tuple(places), Extent(extent), is_bool, label)
            for op, places, extent, is_bool, label in listed
        )
        modifiers[name] = Modifier(Program(nodes, tuple(results), returns_tuple=False), table_count)
    return modifiers
