"""Problems for a row function; for the family as a whole, those of some typical ones."""

import contextlib
import functools
import itertools
from typing import Any

import numpy as np

from prim.desc.data_type import FLOATS, DataType
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.locks import import_late
from prim.desc.ops.rowwise.definition import Definition
from prim.desc.ops.rowwise.descriptor import Rowwise, descriptor_class
from prim.desc.ops.rowwise.program import CASTS, Program
from prim.desc.pd_state import flatten
from prim.desc.primitive_desc import Problem
from prim.testing.problems.base import Problems, Request, Tolerance
from prim.testing.problems.draws import Draws, Unavailable


def rms_norm(x: Any, weight: Any, *, eps: float = 1e-6) -> Any:
    return x / np.sqrt((x * x).mean() + eps) * weight


def layer_norm(x: Any, weight: Any, bias: Any, *, eps: float = 1e-5) -> Any:
    centred = x - x.mean()
    return centred / np.sqrt((centred * centred).mean() + eps) * weight + bias


def softmax_and_range(x: Any) -> Any:
    exponentials = np.exp(x - x.max())
    return exponentials / exponentials.sum(), x.max() - x.min()


_TYPICAL = {function.__name__: function for function in (rms_norm, layer_norm, softmax_and_range)}


@functools.cache
def _typical(name: str) -> type[Rowwise]:
    return descriptor_class(Definition(_TYPICAL[name]))


def _masks(definition: Definition, length: int) -> tuple[str, ...]:
    """The fewest tensors that must be bool for the function to make sense, as in `~keep`."""
    _, *others = definition.tensors
    for count in range(len(others) + 1):
        for names in itertools.combinations(others, count):
            with contextlib.suppress(InvalidArguments, ArithmeticError):
                types = [np.dtype(bool if name in names else "f4") for name in definition.tensors]
                definition.traced(tuple(types), tuple(definition.flags.values()), length)
                return names
    return ()


# Every implementation gets the same bits from these, given the same arguments.
_EXACT = (
    *("tensor", "number", "constant", "length", "spread", "where", "rint", *CASTS),
    *("add", "subtract", "multiply", "divide", "negative", "positive", "absolute", "square"),
    *("sqrt", "max", "min", "maximum", "minimum", "clip", "clip_below", "clip_above"),
)


def _uncertain_place(program: Program) -> float:
    """The last place of the narrowest type to which an inexact value is rounded."""
    inexact: set[int] = set()
    largest = 0.0
    for place, node in enumerate(program.nodes):
        if not node.is_bool and (node.op not in _EXACT or inexact.intersection(node.arguments)):
            inexact.add(place)
            if node.op in CASTS:
                info = import_late("ml_dtypes").finfo(CASTS[node.op].numpy)
                largest = max(largest, float(info.eps))
    return largest


class RowwiseProblems(Problems):
    op = Rowwise
    commands = ("rms_norm", "layer_norm")

    def draw(self, op: Any, draws: Draws) -> Problem:
        if op is Rowwise:
            op = _typical(draws.pick("function", list(_TYPICAL)))
        first_input, *others = op.definition.tensors
        fields: dict[str, Any] = {
            first_input: draws.tensor(first_input, FLOATS),
            "axis": draws.axis,
        }
        length = draws.dims[draws.axis]
        masks = _masks(op.definition, length)
        for name in others:
            if name in op.optional_tensors and not draws.options(**{name: [True]}):
                continue
            fields[name] = draws.broadcast(name, [DataType.bool] if name in masks else FLOATS)
        for name, default in op.definition.numbers.items():
            if default is None:
                fields[name] = 0.5
            else:
                fields |= draws.options(**{name: [default * 1.5 or 0.5]})
        for name, default in op.definition.flags.items():
            fields |= draws.options(**{name: [not default]})
        try:
            program = op(**fields).program
        except (InvalidArguments, ArithmeticError) as error:
            if length > 1:
                raise
            raise Unavailable(f"the function needs longer rows: {error}") from error
        results = [
            draws.output(f"dst {number}", FLOATS)
            if program.is_per_element(number)
            else draws.tensor(f"dst {number}", FLOATS, draws.row_dims)
            for number in range(len(program.results))
        ]
        return Problem(
            op(**fields, dst=results if program.returns_tuple else results[0]), draws.attr()
        )

    def from_command(self, request: Request) -> Rowwise:
        op: Any = _typical(request.command)
        src = request.src
        along_axis = MemoryDesc(
            (src.dims[request.axis], *[1] * (src.ndims - 1 - request.axis)), "f32"
        )
        parameters = [along_axis] * (len(op.definition.tensors) - 1)
        return op(src, *parameters, request.dst(), axis=request.axis)

    def special_values(self, pd: Any, name: str) -> tuple[float, ...]:
        """Nothing large: f32 arithmetic may overflow where the reference does not."""
        return (-np.inf, np.inf, np.nan, 0.0) if name == pd.op_desc.definition.tensors[0] else ()

    def tolerance(self, pd: Any, name: str) -> Tolerance:
        """Nothing is known of the function, so this allows for a sum of a whole row to cancel."""
        tolerance = Tolerance(roundings=3, last_place=_uncertain_place(pd.op_desc.program))
        if dict(flatten(pd.outputs))[name].ndims == pd.ndims:
            return tolerance
        return tolerance._replace(cancelling=4 + pd.axis_size**0.5)
