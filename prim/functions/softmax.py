"""softmax, log_softmax and their gradient."""

from typing import Any

import numpy as np

from prim.desc.data_type import data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.ops.row_options import TEMPERATURE
from prim.desc.ops.rowwise import vocabulary
from prim.desc.ops.rowwise.tracing import Symbol
from prim.desc.ops.softmax import (
    SoftmaxBackward,
    SoftmaxForward,
    checked_algorithm,
    checked_causal,
    checked_masked_rows,
    checked_temperature,
)
from prim.functions.arguments import as_reals, check_shape, is_per_row, per_row
from prim.functions.axes import Axis, axes_of
from prim.functions.calls import call
from prim.functions.signature import (
    Fields,
    Input,
    Result,
    Signature,
    Tensors,
    optional_type,
    row_shape,
    unchecked,
)

MASK = Input("mask", as_reals, optional=True)


def _temperature(value: Any) -> tuple[float]:
    """The launch itself refuses a float that is out of range."""
    return (value,) if type(value) is float else (checked_temperature(value),)


TEMPERATURE_NUMBER = {"temperature": _temperature}


def _prepare(inputs: Tensors, fields: Fields) -> None:
    data = next(iter(inputs.values()))
    if fields["causal"] and axes_of(fields["axis"], data.ndim) != (data.ndim - 1,):
        raise InvalidArguments(f"causal: expected the last axis alone, got axis {fields['axis']}")
    if "row_temperature" in inputs:
        row_dims = row_shape(data.shape, inputs, fields)
        inputs["row_temperature"] = per_row(TEMPERATURE, inputs["row_temperature"], row_dims)
    if "diff_dst" in inputs:
        check_shape("diff_dst", inputs["diff_dst"], data.shape)


_OPTIONS = {"axis": unchecked, "algorithm": checked_algorithm, "causal": checked_causal}
SOFTMAX = Signature(
    SoftmaxForward,
    inputs={
        "src": Input("x"),
        "mask": MASK,
        "row_temperature": Input("temperature", as_reals, per_row=True, optional=True),
    },
    results={"dst": Result()},
    options=_OPTIONS | {"masked_rows": checked_masked_rows, "dtype": optional_type},
    numbers=TEMPERATURE_NUMBER,
    prepare=_prepare,
    varying="last axis",
)
SOFTMAX_BACKWARD = Signature(
    SoftmaxBackward,
    inputs={"dst": Input("dst"), "diff_dst": Input("diff_dst"), "mask": MASK},
    results={"diff_src": Result()},
    options=_OPTIONS | {"dtype": optional_type},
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
    return _forward("softmax", x, axis, temperature, mask, causal, masked_rows, dtype, out)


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
    return _forward("log_softmax", x, axis, temperature, mask, causal, masked_rows, dtype, out)


def _forward(
    algorithm: str,
    x: Any,
    axis: Any,
    temperature: Any,
    mask: Any,
    causal: Any,
    masked_rows: Any,
    dtype: Any,
    out: Any,
) -> np.ndarray:
    if isinstance(x, Symbol):
        lacking = {"causal": causal, "masked_rows": masked_rows != "nan", "out": out is not None}
        result = vocabulary.softmax(x, axis, algorithm != "softmax", temperature, mask, **lacking)
        return result if dtype is None else result.astype(data_type_of(dtype, "dtype").numpy)
    tensors = {"src": x, "mask": mask, "dst": out}
    if type(temperature) is not float and is_per_row(temperature):
        tensors["row_temperature"] = temperature
        temperature = 1.0
    fields = {
        "algorithm": algorithm,
        "axis": axis,
        "temperature": temperature,
        "causal": causal,
        "masked_rows": masked_rows,
        "dtype": dtype,
    }
    return call(SOFTMAX, tensors, fields)["dst"]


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
    tensors = {"dst": dst, "diff_dst": diff_dst, "mask": mask, "diff_src": out}
    fields = {"algorithm": algorithm, "axis": axis, "temperature": temperature, "causal": causal}
    return call(SOFTMAX_BACKWARD, tensors, fields | {"dtype": None})["diff_src"]
