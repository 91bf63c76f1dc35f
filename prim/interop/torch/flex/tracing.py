"""Lets the tracer of score and mask functions follow bodies that are written in PyTorch."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prim.desc.ops.attention import modifiers
from prim.desc.ops.attention.modifiers import Modifier
from prim.desc.ops.rowwise.indexing import Element, IndexGraph, is_integer
from prim.desc.ops.rowwise.refusals import refuse, refusing
from prim.desc.ops.rowwise.tracing import Symbol
from prim.interop.torch.bridge import check_tensor
from prim.interop.torch.flex import vocabulary

_ALLOWED = "it may use arithmetic, comparisons, the usual elementwise functions, and indexing"


class TensorElement(Element):
    """Stands for a tensor of no dims."""

    graph: "TensorGraph"
    device = torch.device("cpu")
    ndim = 0
    shape = torch.Size()

    @property
    def dtype(self) -> Any:
        if self.node.is_bool:
            return torch.bool
        return torch.int64 if is_integer(self.node) else self.graph.real

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        graph = _graph_among([*arguments, *options.values()])
        name = function.__name__.removeprefix("special_")
        if name.startswith("__"):
            name = name.strip("_")
        is_method = getattr(Tensor, name, None) is function
        known = vocabulary.METHODS if is_method else vocabulary.FUNCTIONS
        return _call(known, name, graph, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        return functools.partial(_call, vocabulary.METHODS, name, self.graph, self)

    __bool__ = refusing(
        "Python's `if` on data (as in and, or, not, and the built-in max and min)",
        "use torch.where, & | ~, torch.maximum and torch.minimum",
    )
    __array__ = __index__ = refusing(
        "indexing anything but a tensor, or converting a value,", "put the numbers in a tensor"
    )


def _graph_among(values: Any) -> Any:
    for value in values:
        if isinstance(value, TensorElement):
            return value.graph
        if isinstance(value, tuple | list) and (graph := _graph_among(value)):
            return graph
    return None


def _call(known: Mapping[str, Any], name: str, /, *arguments: Any, **options: Any) -> Any:
    if name not in known:
        refuse(f"PyTorch's {name}", _ALLOWED)
    try:
        return known[name](*arguments, **options)
    except TypeError as error:
        refuse(f"this call of {name}", str(error))


class TensorGraph(IndexGraph):
    """Its tables are the very tensors that the body read, so autograd reaches them."""

    array_type = TensorElement

    def __init__(self, name: str, real: torch.dtype) -> None:
        super().__init__(np.dtype(np.float64 if real == torch.float64 else np.float32))
        self.real = real
        self._name = name

    def symbol(self, value: Any) -> Symbol:
        if isinstance(value, torch.SymInt):  # a size that an export leaves open
            value = torch.zeros((), dtype=torch.int64) + value
        return self.gather(value, ()) if isinstance(value, Tensor) else super().symbol(value)

    def has_used(self, value: Symbol) -> bool:
        place = self.places[value.node]
        return any(place in node.arguments for node in self.places)

    @staticmethod
    def identity_of(table: Any) -> Hashable:
        """Two views of one memory may have different histories in autograd."""
        return id(table)

    def kind_of(self, table: Any) -> str:  # type: ignore[override]
        check_tensor(f"{self._name}: what it reads", table, floating=False)
        if table.is_complex() or table.layout != torch.strided:
            refuse(f"a {table.layout} tensor of {table.dtype}", "expected a dense, real one")
        return "b" if table.dtype == torch.bool else "f" if table.is_floating_point() else "i"


def trace(name: str, function: Callable[..., Any], real: torch.dtype) -> Modifier:
    """`name` is "score_mod" or "mask_mod", and `real` is the type of the scores."""
    graph = TensorGraph(name, real)
    with graph.typing.within_call():  # NumPy's rules for types do not apply, and take time
        return modifiers.trace(name, function, graph)
