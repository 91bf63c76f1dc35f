"""Runs a program on one row with NumPy's functions. Given traced values, it traces it anew."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from prim.codegen.programs.operations import OPERATIONS
from prim.desc.ops.rowwise.program import Node, Program


class Evaluation:
    def __init__(self, program: Program, parameters: Mapping[str, Any]) -> None:
        """`parameters` has the tensors' rows and the numbers, with the first tensor first."""
        self.program = program
        self._parameters = parameters
        self.values: list[Any] = []
        """The value of each node."""
        for node in program.nodes:
            self.values.append(self._value(node))

    def spread(self, value: Any) -> Any:
        """A whole row of this value."""
        return np.full_like(next(iter(self._parameters.values())), value)

    def arguments(self, node: Node) -> list[Any]:
        """Booleans become 0 and 1 where the operation takes numbers."""
        conditions = OPERATIONS[node.op].conditions
        return [
            self.values[place] * 1.0
            if position >= conditions and self.program.nodes[place].is_bool
            else self.values[place]
            for position, place in enumerate(node.arguments)
        ]

    def _value(self, node: Node) -> Any:
        if node.op in ("tensor", "number"):
            return self._parameters[node.label]
        if node.op == "constant":
            return np.float64(float.fromhex(node.label))
        if node.op == "length":
            return self.spread(1.0).sum()
        value = OPERATIONS[node.op].evaluate(*self.arguments(node))
        return self.spread(value) if node.op == "spread" else value
