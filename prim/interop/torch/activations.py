"""softmax and log_softmax."""

import warnings
from collections.abc import Collection

import torch
from torch import Tensor

from prim.desc import checks
from prim.desc.ops.softmax import checked_causal, checked_masked_rows, checked_temperature
from prim.functions.softmax import LOG_SOFTMAX, SOFTMAX, SOFTMAX_BACKWARD
from prim.interop.torch import batching, formulas
from prim.interop.torch.bridge import Run, check_tensor, checked_dtype
from prim.interop.torch.operator import Arguments, operator


def softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    causal: bool = False,
    masked_rows: str = "nan",
) -> Tensor:
    """As torch.nn.functional.softmax, for CPU tensors. The keywords are `prim.softmax`'s.

    A float mask gets its gradient. Bad arguments raise InvalidArguments.
    """
    return _apply(input, dim, False, _stacklevel, dtype, temperature, mask, causal, masked_rows)


def log_softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    causal: bool = False,
    masked_rows: str = "nan",
) -> Tensor:
    """As torch.nn.functional.log_softmax, with the keywords of this module's `softmax`."""
    return _apply(input, dim, True, _stacklevel, dtype, temperature, mask, causal, masked_rows)


def _apply(
    input: Tensor,
    dim: int | None,
    is_log: bool,
    stacklevel: int,
    dtype: torch.dtype | None,
    temperature: float,
    mask: Tensor | None,
    causal: bool,
    masked_rows: str,
) -> Tensor:
    check_tensor("input", input, floating=dtype is None)
    if mask is not None:
        check_tensor("mask", mask, floating=False)
    if dim is None:
        warnings.warn("the implicit dimension is deprecated; pass dim", stacklevel=stacklevel)
        dim = 0 if input.dim() in (0, 1, 3) else 1
    if dtype is not None:
        checked_dtype(dtype)
        if not (input.is_floating_point() and dtype.itemsize > input.dtype.itemsize):
            input = input.to(dtype)  # widening needs no copy: the kernel does it
    arguments = {
        "x": input,
        "axis": checks.integer("dim", dim),
        "is_log": is_log,
        "dtype": dtype or input.dtype,
        "causal": checked_causal(causal),
        "masked_rows": checked_masked_rows(masked_rows),
        "temperature": checked_temperature(temperature),
        "mask": mask,
    }
    return _softmax.apply(arguments)


@operator(
    "Tensor input, SymInt dim, bool is_log, ScalarType dtype, bool causal=False, "
    'str masked_rows="nan", float temperature=1., Tensor? mask=None',
    formula=formulas.softmax,
    vmap=batching.along_axis("x", "mask"),
    input="x",
    dim="axis",
)
def _softmax(run: Run, arguments: Arguments) -> Tensor:
    return run(LOG_SOFTMAX if arguments["is_log"] else SOFTMAX, arguments)


@operator(
    "Tensor result, Tensor grad, SymInt dim, bool is_log, ScalarType dtype, bool causal=False, "
    "float temperature=1., Tensor? mask=None",
    formula=formulas.softmax_backward,
    vmap=batching.along_axis("dst", "mask"),
    result="dst",
    grad="diff_dst",
    dim="axis",
)
def _softmax_backward(run: Run, arguments: Arguments) -> Tensor:
    arguments["algorithm"] = "log_softmax" if arguments["is_log"] else "softmax"
    return run(SOFTMAX_BACKWARD, arguments)


def _save(arguments: Arguments, dst: Tensor) -> Arguments:
    arguments["dtype"] = arguments.pop("x").dtype
    return {"dst": dst}


def _gradients(saved: Arguments, needed: Collection[str], grad: Tensor) -> Arguments:
    saved["diff_dst"] = grad
    if "mask" not in needed:
        return {"x": _softmax_backward.apply(saved)}
    of_z = _softmax_backward.apply(
        saved | {"dtype": formulas.arithmetic_type(saved["dst"]), "temperature": 1.0}
    )
    return {
        "x": (of_z / saved["temperature"]).to(saved["dtype"]),
        "mask": of_z.sum_to_size(saved["mask"].shape).to(saved["mask"].dtype),
    }


_softmax.differentiate(_gradients, _save)
