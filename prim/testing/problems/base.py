"""How an op tells the test kit and the `prim` command about its problems."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import attrs
import numpy as np
from numpy.random import Generator

from prim.desc.attr import DEFAULT_ATTR, Attr
from prim.desc.axis_desc import AxisPrimitiveDesc
from prim.desc.data_type import DataType
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import Dims
from prim.desc.op_desc import OpDesc
from prim.desc.primitive_desc import Problem
from prim.testing.problems.draws import Draws

SPECIAL_VALUES = (-np.inf, -np.inf, np.inf, np.nan, 0.0, 100.0)
MASKED = -1e30
"""What people put in place of a logit. An op that has no axis may overflow on it."""


class Option(NamedTuple):
    """An option of the `prim` command. The name `top_k` is spelt --top-k there."""

    name: str
    kind: type
    """int, float or str; bool for a flag; MemoryDesc for a tensor like `src`, given by its type."""
    help: str


AXIS = Option("axis", int, "default: the last")
TEMPERATURE = Option("temperature", float, "what the logits are divided by")
MASK = Option("mask", MemoryDesc, "a mask of this data type")
CAUSAL = Option("causal", bool, "drop the entries above the diagonal")
REDUCTION = Option("reduction", str, "mean, sum or none")


class Request(NamedTuple):
    """A problem as the command line gives it."""

    command: str
    src: MemoryDesc
    axis: int
    dst_type: DataType | None
    dst_layout: str
    options: Mapping[str, Any]
    """Those of the op's `command_options` that were given, by name, but for the axis."""

    def dst(self, dims: Dims | None = None, default_type: DataType | None = None) -> MemoryDesc:
        """The output that was asked for; by default with the dims and the type of `src`."""
        data_type = self.dst_type or default_type or self.src.data_type
        return MemoryDesc(self.src.dims if dims is None else dims, data_type, self.dst_layout)

    def refuse_dst(self) -> None:
        """For a command whose output has a type and a layout of its own."""
        if self.dst_type or self.dst_layout != "any":
            raise InvalidArguments(f"--dst-type, --dst-layout: {self.command} takes neither")


class Tolerance(NamedTuple):
    """How far from the reference an output may be."""

    roundings: float = 1.0
    """A multiple of the usual error of the arithmetic. 0 asks for equal values."""
    cancelling: float = 4.0
    """The size of the terms whose error remains when they cancel."""
    last_place: float = 0.0
    """That of a narrow type on the way to the output, whose rounding may go either way."""


class Problems:
    """Each built-in op has a subclass. The defaults serve a plugin's op."""

    op: ClassVar[type]
    commands: ClassVar[tuple[str, ...]] = ()
    """The op's names on the command line, those of its functions among them."""
    command_options: ClassVar[tuple[Option, ...]] = (AXIS,)
    """Name each after its field of the descriptor, so that `**request.options` passes them on."""
    command_types: ClassVar[Mapping[str, DataType]] = {}
    """The default of --type for each command whose input is not f32."""

    def draw(self, op: Any, draws: Draws) -> Problem:
        """A problem of the class `op`, with the types, layouts and options that `draws` picks."""
        raise NotImplementedError

    def from_command(self, request: Request) -> OpDesc[Any]:
        raise NotImplementedError

    def attr_from_command(self, request: Request) -> Attr:
        return DEFAULT_ATTR

    def input_values(
        self, pd: Any, name: str, rng: Generator, earlier: Mapping[str, np.ndarray]
    ) -> np.ndarray | None:
        """Values for an input that random logits would not suit; `earlier` has those before it."""
        if name == "weight":
            return rng.uniform(0.5, 2, pd.arg_md(name).dims)
        return None

    def forward_pass(self, desc: Any) -> OpDesc[Any] | None:
        """The problem whose outputs are this one's inputs of the same names, if there is one."""
        return None

    def read_outputs(self, pd: Any) -> tuple[str, ...]:
        """The outputs whose earlier values count, and so are filled as the inputs are."""
        return ()

    def special_values(self, pd: Any, name: str) -> tuple[float, ...]:
        """What to scatter over a float input, to check the op at its edges."""
        if name not in ("src", "mask"):
            return ()
        return (*SPECIAL_VALUES, MASKED) if isinstance(pd, AxisPrimitiveDesc) else SPECIAL_VALUES

    def for_reference(self, desc: Any) -> OpDesc[Any]:
        """The problem that gives the expected values."""
        return desc

    def tolerance(self, pd: Any, name: str) -> Tolerance:
        return Tolerance()

    def unspecified(self, name: str, expected: np.ndarray) -> np.ndarray | bool:
        """Where an output may hold anything."""
        return False


def with_unrounded_dst(desc: Any, default: MemoryDesc) -> OpDesc[Any]:
    """The problem with f64 for an integer dst: only the unrounded value shows a near tie."""
    dst = desc.dst or default
    if dst.data_type.is_float or dst.data_type is DataType.bool:
        return desc
    return attrs.evolve(desc, dst=MemoryDesc(dst.dims, DataType.f64, "any"))


def random_log_probabilities(rng: Generator, dims: Dims, axis: int) -> np.ndarray:
    logits = rng.normal(0, 3, dims)
    return logits - np.log(np.exp(logits).sum(axis, keepdims=True))
