"""softmax, log_softmax and their gradient."""

from typing import Any

import numpy as np

from prim.desc.data_type import data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.ops.row_options import TEMPERATURE
from prim.desc.ops.rowwise import vocabulary
from prim.desc.ops.rowwise.tracing import Symbol
from prim.desc.ops.softmax import SoftmaxBackward, SoftmaxForward, checked_temperature
from prim.functions.arguments import as_reals, check_shape, is_per_row, per_row
from prim.functions.axes import Axis, axes_of
from prim.functions.calls import call
from prim.functions.signature import Arguments, Input, Result, Signature, one_number, row_shape

MASK = Input(convert=as_reals, optional=True)
TEMPERATURE_NUMBER = {"temperature": one_number(checked_temperature)}


def _prepare(arguments: Arguments) -> None:
    data = arguments["x" if "x" in arguments else "dst"]
    axis = arguments["axis"]
    if arguments["causal"] and axes_of(axis, data.ndim) != (data.ndim - 1,):
        raise InvalidArguments(f"causal: expected the last axis alone, got axis {axis}")
    if "row_temperature" in arguments:
        row_dims = row_shape(data.shape, arguments)
        arguments["row_temperature"] = per_row(TEMPERATURE, arguments["row_temperature"], row_dims)
    if "diff_dst" in arguments:
        check_shape("diff_dst", arguments["diff_dst"], data.shape)


SOFTMAX = Signature(
    SoftmaxForward,
    inputs={
        "x": Input("src"),
        "mask": MASK,
        "row_temperature": Input(convert=lambda _, given: given, per_row=True, optional=True),
    },
    results={"out": Result("dst")},
    options=("axis", "algorithm", "causal", "masked_rows", "dtype"),
    numbers=TEMPERATURE_NUMBER,
    prepare=_prepare,
    varying="last axis",
)
SOFTMAX_BACKWARD = Signature(
    SoftmaxBackward,
    inputs={"dst": Input(), "diff_dst": Input(), "mask": MASK},
    results={"out": Result("diff_src")},
    options=("axis", "algorithm", "causal", "dtype"),
    numbers=TEMPERATURE_NUMBER,
    prepare=_prepare,
    varying="last axis",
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
    return _forward("softmax", locals())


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
    return _forward("log_softmax", locals())


def _forward(algorithm: str, arguments: Arguments) -> np.ndarray:
    if isinstance(arguments["x"], Symbol):
        return _in_row_function(algorithm == "log_softmax", **arguments)
    temperature = arguments["temperature"]
    if type(temperature) is not float and is_per_row(temperature):
        arguments = arguments | {"row_temperature": temperature, "temperature": 1.0}
    arguments["algorithm"] = algorithm
    return call(SOFTMAX, arguments)


def _in_row_function(is_log: bool, masked_rows: str, dtype: Any, out: Any, **others: Any) -> Any:
    lacking = {"masked_rows": masked_rows != "nan", "out": out is not None}
    result = vocabulary.softmax(is_log=is_log, **others, **lacking)
    return result if dtype is None else result.astype(data_type_of(dtype, "dtype").numpy)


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
