"""NumPy views of PyTorch's CPU tensors. PyTorch is used only if the caller has imported it."""

import sys
from typing import Any

import numpy as np

from prim.desc.data_type import ML_DTYPES
from prim.desc.errors import InvalidArguments


class TorchData:
    """A tensor's array interface: several times cheaper than its DLPack export."""

    def __init__(self, tensor: Any, storage: Any, dtype: np.dtype) -> None:
        self.tensor = tensor
        self._storage = storage
        self._address = storage.data_ptr()
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(tensor.shape),
            "strides": tuple([stride * dtype.itemsize for stride in tensor.stride()]),
            "typestr": dtype.str,
            "data": (tensor.data_ptr(), False),
        }

    def has_moved(self) -> bool:
        """Whether resize_() or share_memory_() has freed the memory that this points to."""
        return bool(self._storage.data_ptr() != self._address)

    def refuse_resizing(self) -> None:
        """For good. PyTorch does so for any storage of which it gives NumPy a view."""
        if self._storage.resizable():
            torch = sys.modules["torch"]
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storage).numpy()


def is_torch_tensor(value: Any) -> bool:
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_type is not None and isinstance(value, tensor_type)


def mark_written(tensor: Any) -> None:
    """Bump the tensor's version, so that autograd refuses to use what it saved of it."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)


def not_on_cpu(name: str, device: Any) -> InvalidArguments:
    return InvalidArguments(
        f"{name}: expected a CPU tensor, got one on {device}; move it with tensor.cpu() or "
        "jax.device_get(), or use the GPU framework's own function"
    )


def from_torch(name: str, tensor: Any) -> np.ndarray:
    """An array over the tensor's memory, whether or not it requires grad."""
    if not tensor.is_cpu:
        raise not_on_cpu(name, tensor.device)
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    foreign = ML_DTYPES.get(dtype_name)
    try:
        array = _view(tensor, foreign.storage if foreign else np.dtype(dtype_name))
    except (RuntimeError, TypeError) as error:
        raise InvalidArguments(
            f"{name}: cannot read this {dtype_name} tensor as a dense array: {error}"
        ) from error
    return array.view(foreign.numpy) if foreign else array


def _view(tensor: Any, dtype: np.dtype) -> np.ndarray:
    if dtype.isbuiltin != 1:  # ml_dtypes teaches NumPy the names of more types
        raise TypeError("prim has no such data type")
    if tensor.is_neg():
        raise TypeError("its negation is pending; call resolve_neg()")
    storage = tensor.untyped_storage()
    if tensor.numel() == 0:
        return np.empty(tensor.shape, dtype)
    last = sum([(n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    needed = (tensor.storage_offset() + last + 1) * dtype.itemsize
    if not storage.data_ptr() or storage.nbytes() < needed:
        raise TypeError("its storage does not hold its elements")
    return np.asarray(TorchData(tensor, storage, dtype))
