"""softmax, log_softmax and their gradient."""

import functools
from typing import Any

import attrs
import numpy as np
from numpy import ndarray

from prim.desc.data_type import data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.ops.row_options import TEMPERATURE
from prim.desc.ops.rowwise import vocabulary
from prim.desc.ops.rowwise.value_types import RowValue
from prim.desc.ops.softmax import SoftmaxBackward, SoftmaxForward, checked_temperature
from prim.functions.arguments import as_floats, as_reals, check_shape, is_per_row, per_row
from prim.functions.axes import Axis, axes_of
from prim.functions.calls import call
from prim.functions.signature import Arguments, Input, Result, Signature, one_float, row_shape

MASK = Input(convert=as_reals, optional=True)
TEMPERATURE_SCALAR = {"temperature": one_float(checked_temperature)}


def _check_causal(arguments: Arguments, ndims: int) -> None:
    axis = arguments["axis"]
    if arguments["causal"] and axes_of(axis, ndims) != (ndims - 1,):
        raise InvalidArguments(f"causal: expected the last axis alone, got axis {axis}")


def _prepare(algorithm: str, arguments: Arguments) -> None:
    arguments["algorithm"] = algorithm
    _check_causal(arguments, arguments["x"].ndim)


def _prepare_backward(arguments: Arguments) -> None:
    _check_causal(arguments, arguments["dst"].ndim)
    check_shape("diff_dst", arguments["diff_dst"], arguments["dst"].shape)


SOFTMAX = Signature(
    SoftmaxForward,
    inputs={"x": Input("src"), "mask": MASK, "row_temperature": Input(per_row=True, optional=True)},
    results={"out": Result("dst")},
    options=("axis", "causal", "masked_rows", "dtype"),
    scalars=TEMPERATURE_SCALAR,
    prepare=functools.partial(_prepare, "softmax"),
)
LOG_SOFTMAX = attrs.evolve(SOFTMAX, prepare=functools.partial(_prepare, "log_softmax"))
SOFTMAX_BACKWARD = Signature(
    SoftmaxBackward,
    inputs={"dst": Input(), "diff_dst": Input(), "mask": MASK},
    results={"out": Result("diff_src")},
    options=("axis", "algorithm", "causal", "dtype"),
    scalars=TEMPERATURE_SCALAR,
    prepare=_prepare_backward,
)


def softmax(
    x: Any,
    axis: Axis = -1,
    *,
    temperature: Any = 1.0,
    mask: Any = None,
    causal: bool = False,
    masked_rows: str = "nan",
    dtype: Any = None,
    out: Any = None,
) -> np.ndarray:
    """softmax(x / temperature + mask) over `axis`: an axis, several, or None for all.

    `temperature` is a number, or an array with the dims of x without the axis.
    `mask` broadcasts to x: a float one is added, and a bool one keeps its True entries. `causal`
    keeps j <= i + (cols - rows) in the last two axes. A row with nothing left is NaN, or 0 with
    `masked_rows="zero"`. The result is a new array of x's type or of `dtype`, or else `out`,
    which may be x. Bad arguments raise InvalidArguments before anything is written.
    """
    if type(x) is ndarray and type(temperature) is float:
        return call(SOFTMAX, locals())
    return _forward(SOFTMAX, locals())


def log_softmax(
    x: Any,
    axis: Axis = -1,
    *,
    temperature: Any = 1.0,
    mask: Any = None,
    causal: bool = False,
    masked_rows: str = "nan",
    dtype: Any = None,
    out: Any = None,
) -> np.ndarray:
    """The logarithm of `softmax` with the same arguments, computed without its underflow.

    An entry that is dropped gives -inf. The result's type and the errors are softmax's too.
    """
    if type(x) is ndarray and type(temperature) is float:
        return call(LOG_SOFTMAX, locals())
    return _forward(LOG_SOFTMAX, locals())


def _forward(signature: Signature, arguments: Arguments) -> np.ndarray:
    if isinstance(arguments["x"], RowValue):
        return _in_row_function(signature is LOG_SOFTMAX, **arguments)
    if is_per_row(temperature := arguments["temperature"]):
        x = as_floats("x", arguments["x"])
        temperatures = per_row(TEMPERATURE, temperature, row_shape(x.shape, arguments))
        arguments = arguments | {"x": x, "row_temperature": temperatures, "temperature": 1.0}
    return call(signature, arguments)


def _in_row_function(is_log: bool, masked_rows: str, dtype: Any, out: Any, **others: Any) -> Any:
    lacking = {"masked_rows": masked_rows != "nan", "out": out is not None}
    dtype = None if dtype is None else data_type_of(dtype, "dtype").numpy
    return vocabulary.softmax(is_log=is_log, dtype=dtype, **others, **lacking)


def softmax_backward(
    dst: Any,
    diff_dst: Any,
    axis: Axis = -1,
    *,
    algorithm: str = "softmax",
    temperature: float = 1.0,
    mask: Any = None,
    causal: bool = False,
    out: Any = None,
) -> np.ndarray:
    """The gradient of the logits, from the forward result `dst` and its gradient `diff_dst`.

    `axis`, `algorithm`, `temperature`, `mask` and `causal` are the forward pass's. An entry that
    they drop gets gradient 0, and its `diff_dst` has no effect. The result is a new array of dst's
    type, or else `out`, which may be either input. Bad arguments raise InvalidArguments.
    """
    return call(SOFTMAX_BACKWARD, locals() | {"dtype": None})
