"""Turns what users pass into NumPy arrays, and keeps the memory behind them in place."""

import contextlib
import weakref
from typing import Any

import numpy as np

from prim.desc.data_type import ML_DTYPES
from prim.desc.errors import InvalidArguments
from prim.engine import dlpack
from prim.engine.torch_data import TorchData, mark_written


def shared_array(name: str, value: Any, *, must_share: bool = True) -> np.ndarray:
    """A plain ndarray over the memory of an array or a DLPack tensor."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ndarray):
        _refuse_masked(name, value)
        return np.asarray(value)
    if hasattr(type(value), "__dlpack__"):
        return dlpack.from_tensor(name, value, must_share=must_share)
    dlpack.refuse_tracer(name, value)
    raise InvalidArguments(
        f"{name}: expected a NumPy array or a CPU DLPack tensor, got {type(value).__name__}"
    )


def real_array(name: str, value: Any) -> np.ndarray:
    """Anything that np.asarray takes, as an array of real numbers in native byte order."""
    if isinstance(value, np.ndarray) or hasattr(type(value), "__dlpack__"):
        array = shared_array(name, value, must_share=False)
    else:
        dlpack.refuse_tracer(name, value)
        _refuse_masked(name, value)
        try:
            array = np.asarray(value)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InvalidArguments(f"{name}: cannot be read as an array: {error}") from error
    dtype = array.dtype
    if dtype.kind not in "fiub" and dtype.name not in ML_DTYPES:
        raise InvalidArguments(
            f"{name}: expected real numbers of a type that prim has, got dtype {dtype}"
        )
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def _refuse_masked(name: str, value: Any) -> None:
    if isinstance(value, (list, tuple)):
        if value and not isinstance(value[0], (float, int)):
            for member in value:
                _refuse_masked(name, member)
    elif isinstance(value, np.ndarray) and isinstance(value, np.ma.MaskedArray):
        raise InvalidArguments(
            f"{name}: masked arrays are not supported; pass array.filled(...), or mask= to softmax"
        )


class Pin:
    """While it lives, an array's memory is not resized or unmapped.

    Only PyTorch can still move it, which `check_in_place` finds out.
    """

    __slots__ = ("_holds", "is_executing", "torch_data")

    def __init__(self, array: np.ndarray) -> None:
        self.torch_data: TorchData | None = None
        self.is_executing = False
        self._holds: list[Any] = [array]
        owner: Any = array
        while owner is not None:
            if isinstance(owner, np.ndarray):
                self._holds.append(weakref.ref(owner))  # ndarray.resize refuses while one exists
            elif isinstance(owner, TorchData):
                self.torch_data = owner
            else:
                with contextlib.suppress(TypeError, ValueError):
                    self._holds.append(memoryview(owner))  # blocks mmap.close and bytearray growth
            owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)

    def check_in_place(self) -> None:
        if self.torch_data and self.torch_data.has_moved():
            raise InvalidArguments(
                "the tensor's storage was resized or moved since it was wrapped or bound; "
                "wrap or bind it again"
            )

    def hand_out_view(self) -> None:
        """A view cannot check, so from now on a tensor must stay where it is.

        The views that an implementation takes end with the execution, and need no such promise.
        """
        if self.torch_data and not self.is_executing:
            self.torch_data.refuse_resizing()

    def mark_written(self) -> None:
        if self.torch_data:
            mark_written(self.torch_data.tensor)
