"""How a graph holds a call of a row function, and finds that function again.

A name is not enough: the functions of one factory share it, and another process may make them in
another order. So a node also has a hash of what the function computes.
"""

import collections
import functools
import hashlib
import json
import weakref
from typing import Any

import torch
from torch import Tensor

from prim.desc.errors import InvalidArguments
from prim.functions.rowwise import RowwiseFunction
from prim.interop.torch.row_passes import RowCall

_by_key: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_by_node: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
"""A node stays with the function that it was matched to, whose captured values may then change."""
_namesakes: collections.Counter[str] = collections.Counter()


def register(function: Any, name: str) -> str:
    """Gives the PyTorch row function's key in this process."""
    key = f"{name}#{_namesakes[name]}"
    _namesakes[name] += 1
    _by_key[key] = function
    return key


def function_of(key: str) -> RowwiseFunction:
    return _by_key[key].on_arrays


def node_of(key: str, call: RowCall) -> str:
    fields = {"key": key, "names": call.names, "options": call.options, "trace": _digest(call)}
    node = json.dumps(fields, default=lambda dtype: str(dtype).removeprefix("torch."))
    _by_node[node] = _by_key[key]
    return node


def call_of(node: str, tensors: list[Tensor]) -> RowCall:
    fields = _parsed(node)
    by_name = dict(zip(fields["names"], tensors, strict=True))
    function = _by_node.get(node)
    if function is None:
        candidates = _candidates(fields, by_name)
        if "trace" in fields:
            function = _by_node[node] = _find_by_trace(fields, candidates)
        else:  # it is not remembered, since a later namesake makes it ambiguous
            function = _find_by_name(fields, candidates)
    return RowCall.of(function.on_arrays.op, by_name, fields["options"])


@functools.lru_cache(256)
def _parsed(node: str) -> dict[str, Any]:
    fields = json.loads(node)
    if dtype := fields["options"]["dtype"]:
        fields["options"]["dtype"] = getattr(torch, dtype)
    return fields


def _digest(call: RowCall) -> str:
    """Exported graphs hold it, so it must stay the same from release to release."""
    program = call.traced.program
    nodes = [(node.op, node.arguments, node.label) for node in program.nodes]
    text = json.dumps([nodes, program.results, list(call.op.definition.numbers)])
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _name(key: str) -> str:
    return key.rpartition("#")[0]


def _candidates(fields: dict[str, Any], tensors: dict[str, Tensor]) -> dict[Any, RowCall]:
    """The functions of the node's name that can take its arguments. That of its key comes first."""
    key, options = fields["key"], fields["options"]
    namesakes = {each: found for each, found in _by_key.items() if _name(each) == _name(key)}
    if not namesakes:
        raise InvalidArguments(f"rowwise: the graph calls {key}, which is not defined; import it")
    calls, errors = {}, []
    for each in sorted(namesakes, key=lambda each: each != key):
        op = namesakes[each].on_arrays.op
        present = [name for name in op.definition.tensors if name in tensors]
        flags = options.keys() - {"axis", "dtype"}
        if present == list(tensors) and op.definition.flags.keys() == flags:
            try:
                calls[namesakes[each]] = RowCall.of(op, tensors, options)
            except Exception as error:  # a namesake's body may fail in any way on these arguments
                errors.append(error)
    if errors and not calls:
        raise errors[0]
    return calls


def _find_by_trace(fields: dict[str, Any], candidates: dict[Any, RowCall]) -> Any:
    for function, call in candidates.items():
        if _digest(call) == fields["trace"]:
            return function
    raise InvalidArguments(
        f"rowwise: the graph calls {_name(fields['key'])}, but no function of that name computes "
        "what it did when the graph was made; define it as it was then, or export again"
    )


def _find_by_name(fields: dict[str, Any], candidates: dict[Any, RowCall]) -> Any:
    """For a graph of 0.3.0, which has no hash."""
    name, _, number = fields["key"].rpartition("#")
    fitting = {
        _digest(call): function
        for function, call in candidates.items()
        if _per_element(call) == fields["per_element"]
    }
    if len(fitting) > 1:
        raise InvalidArguments(
            f"rowwise: the graph calls {name}, a name that {len(fitting)} different functions "
            "have, and is too old to say which; export it again"
        )
    if not fitting or int(number) >= _namesakes[name]:
        raise InvalidArguments(
            f"rowwise: the graph calls {fields['key']}, which is not defined; import it"
        )
    (function,) = fitting.values()
    return function


def _per_element(call: RowCall) -> list[bool]:
    program = call.traced.program
    return [program.is_per_element(number) for number in range(len(program.results))]
