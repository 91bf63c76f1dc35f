"""The checks on a loss's labels and options, for the descriptors, the functions and interop."""

import warnings
from typing import Any

import numpy as np

from prim.desc import checks
from prim.desc.data_type import DataType
from prim.desc.errors import InvalidArguments

REDUCTIONS = ("mean", "sum", "none")
INDEX_TYPES = (DataType.u8, DataType.s32, DataType.s64)
DEFAULT_IGNORE_INDEX = -100


def checked_reduction(value: Any) -> str:
    return checks.choice("reduction", value, REDUCTIONS)


def checked_ignore_index(value: Any) -> int:
    index = checks.integer("ignore_index", value)
    if not -(2**63) <= index < 2**63:
        raise InvalidArguments(f"ignore_index: expected a 64-bit integer, got {index}")
    return index


def checked_label_smoothing(value: Any) -> float:
    smoothing = checks.real("label_smoothing", value)
    if not 0 <= smoothing <= 1:
        raise InvalidArguments(f"label_smoothing: expected 0 to 1, got {smoothing}")
    return abs(smoothing)  # -0.0 is 0.0


def checked_loss_weight(value: Any) -> float:
    return checks.finite("loss_weight", value)


def checked_softcap(value: Any) -> float | None:
    return None if value is None else checks.positive("softcap", value)


def checked_z_loss(value: Any) -> float:
    z_loss = checks.finite("z_loss", value)
    if z_loss < 0:
        raise InvalidArguments(f"z_loss: expected 0 or more, got {z_loss}")
    return abs(z_loss)  # -0.0 is 0.0


def class_axis(axis: Any, ndims: int) -> int:
    if axis is None and ndims > 2:
        raise InvalidArguments(
            f"axis: the class axis is required above rank 2, got None at rank {ndims} "
            "(PyTorch assumes 1, language models -1)"
        )
    return checks.axis(-1 if axis is None else axis, ndims)


def warn_if_nothing_to_ignore(ignore_index: int, stacklevel: int) -> None:
    """For labels that are probabilities. `stacklevel` counts from the caller."""
    if ignore_index != DEFAULT_IGNORE_INDEX:
        warnings.warn(
            f"ignore_index={ignore_index} has no effect: the labels are probabilities",
            stacklevel=stacklevel + 1,
        )


def check_labels(labels: np.ndarray, classes: int, ignore_index: int, origin: Any = 0) -> None:
    """Raise for the first class index that is neither in range nor ignored.

    If `labels` is a part of a larger array, `origin` is the index at which it starts.
    """
    bad = ((labels < 0) | (labels >= classes)) & (labels != ignore_index)
    if bad.any():
        index = np.unravel_index(np.argmax(bad), labels.shape)
        raise InvalidArguments(
            f"labels: expected a class in [0, {classes}) or ignore_index ({ignore_index}), "
            f"got {labels[index]} in {checks.row_name(np.add(index, origin))}"
        )
