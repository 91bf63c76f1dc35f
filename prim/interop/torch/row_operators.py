"""The two ops that serve every row function.

An eager call has its "call", the "key" of its function, and its "floats". From those come the
custom ops' "node" and "numbers", which are slow to make.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from prim.functions.signature import Arguments
from prim.interop.torch import bridge, derived, row_formula, row_nodes
from prim.interop.torch.batching import Batch
from prim.interop.torch.bridge import Run
from prim.interop.torch.operator import as_tensor, check_devices, operator
from prim.interop.torch.places import Place, places_in_list
from prim.interop.torch.row_passes import RowCall, gradient_like

_PARAMETERS = "Tensor[] tensors, Tensor numbers, str node"


def _call(arguments: Arguments) -> RowCall:
    return arguments.get("call") or row_nodes.call_of(arguments["node"], arguments["tensors"])


def _floats(arguments: Arguments) -> Sequence[float]:
    numbers = arguments["numbers"]
    return arguments["floats"] if numbers is None else numbers.tolist()


def _for_schema(arguments: Arguments) -> Arguments:
    if "call" not in arguments:
        return arguments
    call, numbers = arguments["call"], arguments["numbers"]
    check_devices(dict(zip(call.names, arguments["tensors"], strict=True)))
    if numbers is None:
        numbers = as_tensor(arguments["floats"])
    return arguments | {"node": row_nodes.node_of(arguments["key"], call), "numbers": numbers}


def _formula(arguments: Arguments) -> list[Tensor]:
    numbers = arguments["numbers"]
    values = arguments["floats"] if numbers is None else [numbers[i] for i in range(len(numbers))]
    return row_formula.results(_call(arguments), arguments["tensors"], values)


def _vmap(batch: Batch, arguments: Arguments) -> Arguments | None:
    """A tensor that the samples share is broadcast, so each sample gets a gradient of its own."""
    if "numbers" in batch.tensors:  # the call comes from a graph
        return None
    call = arguments["call"]
    call = call._replace(options=call.options | {"axis": call.options["axis"] + 1})
    places = places_in_list("tensors", len(call.names))
    return batch.whole(arguments | {"call": call}, dict.fromkeys(places, batch.rank(places[0])))


@operator(_PARAMETERS, "Tensor[]", formula=_formula, vmap=_vmap, for_schema=_for_schema)
def rowwise(run: Run, arguments: Arguments) -> list[Tensor]:
    floats = () if run is bridge.allocate else _floats(arguments)
    return list(_call(arguments).forward(run, arguments["tensors"], floats))


def _backward_formula(arguments: Arguments) -> list[Tensor]:
    places = [
        *itertools.compress(places_in_list("tensors", len(arguments["needs"])), arguments["needs"])
    ]
    return derived.gradients(_formula, arguments, places, arguments["grads"])


@operator(
    f"{_PARAMETERS}, Tensor?[] grads, bool[] needs",
    "Tensor[]",
    formula=_backward_formula,
    vmap=_vmap,
    for_schema=_for_schema,
)
def _rowwise_backward(run: Run, arguments: Arguments) -> list[Tensor]:
    tensors, needs = arguments["tensors"], arguments["needs"]
    if run is bridge.allocate:
        return [gradient_like(tensor) for tensor in itertools.compress(tensors, needs)]
    return _call(arguments).backward(tensors, _floats(arguments), arguments["grads"], needs)


def _gradients(saved: Arguments, needed: Collection[Place], grads: list[Any]) -> dict[Any, Tensor]:
    saved["grads"] = grads
    saved["needs"] = [place in needed for place in places_in_list("tensors", len(saved["tensors"]))]
    return dict(zip(needed, _rowwise_backward.apply(saved), strict=True))


rowwise.differentiate(_gradients)
