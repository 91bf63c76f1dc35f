"""Derives a program's backward pass, as another row function.

It computes the forward values again, while the row is in the cache, so only the inputs are saved.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.codegen.programs.evaluation import Evaluation
from prim.codegen.programs.operations import OPERATIONS
from prim.desc.ops.rowwise.definition import Definition
from prim.desc.ops.rowwise.program import REDUCTIONS, Extent, Program

Gradients = dict[int, Any]
"""The gradients of some nodes, by each node's place in the program."""


class Wanted(NamedTuple):
    """A tensor that is to get its gradient."""

    name: str
    per_row: bool
    """Whether it has one value for a whole row, so that its gradient is summed along the row."""


def input_name(name: str) -> str:
    """What the backward pass calls a parameter of the forward one."""
    return f"forward_{name}"


def grad_name(result: int) -> str:
    return f"grad_{result}"


def derive(
    forward: Definition, program: Program, results: Sequence[int], wanted: Sequence[Wanted]
) -> Definition:
    """A function of the forward tensors, the gradients of these results, and the numbers.

    A per-row result's gradient comes as a tensor that broadcasts along the row.
    """

    def backward(*rows: Any, **numbers: Any) -> tuple[Any, ...]:
        parameters = dict(zip(forward.tensors, rows, strict=False))
        parameters |= {name: numbers[input_name(name)] for name in forward.numbers}
        values = Evaluation(program, parameters)
        grads = dict(zip(results, rows[len(forward.tensors) :], strict=True))
        found = _tensor_gradients(values, grads)
        gradients = [values.spread(found.get(each.name, 0.0)) for each in wanted]
        pairs = zip(wanted, gradients, strict=True)
        return tuple(gradient.sum() if each.per_row else gradient for each, gradient in pairs)

    parameter = inspect.Parameter
    tensors = [*map(input_name, forward.tensors), *map(grad_name, results)]
    backward.__name__ = f"{forward.name}_backward"
    backward.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter(name, parameter.POSITIONAL_ONLY) for name in tensors]
        + [parameter(input_name(name), parameter.KEYWORD_ONLY) for name in forward.numbers]
    )
    return Definition(backward, like=tuple(input_name(each.name) for each in wanted))


def _tensor_gradients(values: Evaluation, grads: Mapping[int, Any]) -> dict[str, Any]:
    """Reverse mode: first for the per-row values, and then for the elements."""
    program = values.program
    of_elements: Gradients = {}
    of_rows: Gradients = {}
    for number, grad in grads.items():
        if program.is_per_element(number):
            _add(of_elements, program.results[number], grad)
        else:
            _add(of_rows, program.results[number], grad.max())  # any of its equal elements
    for place, total in _row_sums(values, of_elements).items():
        _add(of_rows, place, total)

    for place, node in reversed(list(enumerate(program.nodes))):
        if place not in of_rows:
            continue
        gradient = of_rows[place]
        if node.op not in REDUCTIONS:
            pass_back(values, place, gradient, of_rows)
            continue
        pass_back(values, place, gradient, of_elements)
        # With this gradient taken out of the sums, they need not wait for it in a further pass.
        unit: Gradients = {}
        pass_back(values, place, 1.0, unit)
        for earlier, total in _row_sums(values, unit).items():
            _add(of_rows, earlier, np.where(total == 0, 0.0, gradient * total))

    found = _through_elements(values, of_elements)
    nodes = program.nodes
    return {nodes[place].label: found[place] for place in found if nodes[place].op == "tensor"}


def _row_sums(values: Evaluation, seeds: Gradients) -> Gradients:
    """What the per-row values get from these gradients of per-element ones."""
    return {
        place: values.spread(gradient).sum()
        for place, gradient in _through_elements(values, seeds).items()
        if values.program.nodes[place].extent is Extent.ROW
    }


def _through_elements(values: Evaluation, seeds: Gradients) -> Gradients:
    found = dict(seeds)
    for place, node in reversed(list(enumerate(values.program.nodes))):
        if place in found and node.extent is Extent.ELEMENT:
            pass_back(values, place, found[place], found)
    return found


def pass_back(values: Evaluation, place: int, gradient: Any, into: Gradients) -> None:
    """Add what a node's gradient gives to those of its arguments."""
    nodes = values.program.nodes
    node = nodes[place]
    if node.is_bool or not node.arguments:
        return
    if node.op == "multiply" and len(set(node.arguments)) == 1:  # one term instead of two
        node = node._replace(op="square", arguments=node.arguments[:1])
    for argument, rule in zip(node.arguments, OPERATIONS[node.op].gradients, strict=False):
        if rule and nodes[argument].extent is not Extent.NUMBER:
            _add(into, argument, rule(gradient, values.values[place], *values.arguments(node)))


def _add(gradients: Gradients, place: int, term: Any) -> None:
    gradients[place] = gradients[place] + term if place in gradients else term
