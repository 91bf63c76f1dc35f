"""Filtering logits by top-k, top-p and min-p, and drawing a token from what is left."""

from collections.abc import Mapping
from typing import Any, TypeVar

import attrs
import numpy as np

from prim.desc import checks
from prim.desc.axis_desc import LogitsPrimitiveDesc
from prim.desc.data_type import FLOATS, DataType, arithmetic_type
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.desc.ops.row_options import (
    MIN_P,
    TEMPERATURE,
    TEMPERATURE_OR_ZERO,
    TOP_K,
    TOP_P,
    UNIFORMS,
    RowOption,
)
from prim.desc.ops.softmax import check_mask
from prim.desc.primitive_desc import Declared
from prim.desc.tensors import tensor

FILTER_OPTIONS = (TEMPERATURE, TOP_K, TOP_P, MIN_P)
SAMPLE_OPTIONS = (TEMPERATURE_OR_ZERO, TOP_K, TOP_P, MIN_P)

Filtering = TypeVar("Filtering", bound="FilterLogits | Sample")


class FilteringPrimitiveDesc(LogitsPrimitiveDesc[Filtering]):
    """What the pds of the two ops share. Their axis is the last."""

    row_options: tuple[RowOption, ...]

    @property
    def axis(self) -> int:
        return self._op_desc.src.ndims - 1

    def _shared_inputs(self) -> dict[str, MemoryDesc | None]:
        op = self._op_desc
        inputs = {"src": op.src, "mask": op.mask}
        for option in FILTER_OPTIONS:
            if isinstance(value := getattr(op, option.name), MemoryDesc):
                inputs[option.name] = value
        return inputs

    def _never_in_place(self) -> frozenset[str]:
        return frozenset(option.name for option in self.row_options)

    @property
    def checked_inputs(self) -> tuple[str, ...]:
        return tuple(option.name for option in self.row_options if option.name in self.inputs)

    def check_values(self, arguments: Mapping[str, np.ndarray]) -> None:
        for option in self.row_options:
            if option.name in arguments:
                option.check_rows(arguments[option.name])


class FilterLogitsPrimitiveDesc(FilteringPrimitiveDesc["FilterLogits"]):
    dst_md: MemoryDesc
    row_options = FILTER_OPTIONS

    def declare(self) -> tuple[Declared, Declared]:
        return self._shared_inputs(), {"dst": self.follow(self._op_desc.dst, self._op_desc.src)}


class SamplePrimitiveDesc(FilteringPrimitiveDesc["Sample"]):
    row_options = (*SAMPLE_OPTIONS, UNIFORMS)

    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        inputs = self._shared_inputs() | {"uniforms": MemoryDesc(self.row_dims, DataType.f64)}
        outputs = {"tokens": MemoryDesc(self.row_dims, DataType.s64)}
        if op.return_log_probs:
            outputs["log_probs"] = MemoryDesc(self.row_dims, arithmetic_type(op.src.data_type))
        return inputs, outputs

    @property
    def checked_inputs(self) -> tuple[str, ...]:
        logits = [name for name in ("src", "mask") if name in self.inputs]
        return *super().checked_inputs, *logits

    @np.errstate(all="ignore")
    def check_values(self, arguments: Mapping[str, np.ndarray]) -> None:
        super().check_values(arguments)
        src = arguments["src"]
        real = arithmetic_type(self.src_md.data_type).numpy
        mask = np.broadcast_to(arguments.get("mask", True), src.shape)
        for row in np.ndindex(self.row_dims):
            if mask.dtype == bool:
                row_max = np.where(mask[row], src[row].astype(real), -np.inf).max()
            else:
                row_max = (src[row].astype(real) / 2 + mask[row].astype(real) / 2).max()
            if not np.isfinite(row_max):
                held = "+inf" if row_max > 0 else "NaN"
                fault = "has nothing left" if row_max < 0 else f"holds {held}"
                raise InvalidArguments(f"logits: {checks.row_name(row)} {fault}")


def _temperature(value: Any) -> Any:
    return TEMPERATURE.checked(value)


def _temperature_or_zero(value: Any) -> Any:
    return TEMPERATURE_OR_ZERO.checked(value)


def _top_k(value: Any) -> Any:
    return TOP_K.checked(value)


def _top_p(value: Any) -> Any:
    return TOP_P.checked(value)


def _min_p(value: Any) -> Any:
    return MIN_P.checked(value)


def _return_log_probs(value: Any) -> bool:
    return checks.flag("return_log_probs", value)


_OPTIONAL_TENSORS = ("mask", *(option.name for option in FILTER_OPTIONS))


@attrs.frozen(repr=False, cache_hash=True)
class FilterLogits(OpDesc[FilterLogitsPrimitiveDesc]):
    """dst = src / temperature + mask along the last axis, with -inf where the filters drop it.

    Each of `temperature`, `top_k`, `top_p` and `min_p` is a number, or the md of an execution
    argument of that name, which has the rows' dims.

    They and `mask` mean what they do in `filter_logits`. A bad field raises InvalidArguments.
    """

    kind = "filter_logits"
    pd_class = FilterLogitsPrimitiveDesc
    optional_tensors = _OPTIONAL_TENSORS

    src: MemoryDesc
    dst: MemoryDesc | None = None
    temperature: float | MemoryDesc = attrs.field(default=1.0, kw_only=True, converter=_temperature)
    top_k: int | MemoryDesc = attrs.field(default=0, kw_only=True, converter=_top_k)
    top_p: float | MemoryDesc = attrs.field(default=1.0, kw_only=True, converter=_top_p)
    min_p: float | MemoryDesc = attrs.field(default=0.0, kw_only=True, converter=_min_p)
    mask: MemoryDesc | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        _check_shared_fields(self)
        self._set_output("dst", FLOATS, self.src.dims, self.src.data_type)


@attrs.frozen(repr=False, cache_hash=True)
class Sample(OpDesc[SamplePrimitiveDesc]):
    """Draws `tokens` from the softmax of what `FilterLogits` keeps, by the f64 `uniforms`.

    A temperature of 0 takes the first maximum.

    `src`, `temperature`, `top_k`, `top_p`, `min_p` and `mask` are FilterLogits's fields. With
    `return_log_probs` it writes `log_probs` too. A bad field raises InvalidArguments.
    """

    kind = "sample"
    pd_class = SamplePrimitiveDesc
    optional_tensors = _OPTIONAL_TENSORS

    src: MemoryDesc
    temperature: float | MemoryDesc = attrs.field(
        default=1.0, kw_only=True, converter=_temperature_or_zero
    )
    top_k: int | MemoryDesc = attrs.field(default=0, kw_only=True, converter=_top_k)
    top_p: float | MemoryDesc = attrs.field(default=1.0, kw_only=True, converter=_top_p)
    min_p: float | MemoryDesc = attrs.field(default=0.0, kw_only=True, converter=_min_p)
    mask: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    return_log_probs: bool = attrs.field(default=False, kw_only=True, converter=_return_log_probs)

    def __attrs_post_init__(self) -> None:
        _check_shared_fields(self)
        *row_dims, length = self.src.dims
        if length == 0 and 0 not in row_dims:
            raise InvalidArguments(f"logits: rows of {self.src.dims} have nothing left to draw")


def _check_shared_fields(op: FilterLogits | Sample) -> None:
    src = tensor("src", op.src, FLOATS)
    if not src.ndims:
        raise InvalidArguments("logits: expected at least one dimension, got a scalar")
    if op.mask is not None:
        check_mask(op.mask, src.dims)
    for option in FILTER_OPTIONS:
        if isinstance(value := getattr(op, option.name), MemoryDesc):
            tensor(option.name, value, option.data_types, src.dims[:-1])
