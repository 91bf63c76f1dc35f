"""Fuses the scales and the post-ops into a kernel's last pass."""

from collections.abc import Callable
from typing import Any

from prim.codegen.programs.operations import OPERATIONS
from prim.codegen.programs.post_ops import PostStep, program_of
from prim.codegen.rows.base import Rows, Step
from prim.codegen.vector.value import Value
from prim.desc.data_type import DataType


def chain(rows: Rows, steps: tuple[PostStep, ...]) -> Callable[[Step, Value], Value]:
    """Besides post-ops, the steps may have "src_scale" first and "dst_scale" last."""
    frame = rows.frame
    scales = {
        name: frame.array(frame.integer(name), DataType.f32, rows.vector)[0]
        for name, _ in steps
        if name.endswith("_scale")
    }

    def apply(at: Step, x: Value) -> Value:
        for number, step in enumerate(steps):
            if step.algorithm == "src_scale":
                x = x * scales["src_scale"]
            elif step.algorithm == "dst_scale":
                x = x / scales["dst_scale"]
            else:
                x = _emit(rows, at, step, number, x)
        return x

    return apply


def _emit(rows: Rows, at: Step, step: PostStep, number: int, x: Value) -> Value:
    """The launch's values and tensors have the step's number after their names, as in `alpha0`."""
    program = program_of(step)
    values: list[Any] = []
    for place, node in enumerate(program.nodes):
        name = f"{node.label}{number}"
        if node.op == "constant":
            values.append(program.constant(place))
        elif node.op == "number":
            values.append(rows.frame.real(name))
        elif node.label == "x":
            values.append(x)
        elif node.label == "operand":
            values.append(at.load(name))
        elif node.label == "condition":
            # A tiny f64 would be 0 in the arithmetic type.
            is_f64 = rows.tensors[name].data_type is DataType.f64
            values.append((at.read(name) if is_f64 else at.load(name)) != 0.0)
        else:
            arguments = [values[each] for each in node.arguments]
            values.append(OPERATIONS[node.op].emit_on(arguments, one=at.full(1.0)))
    return values[-1]
