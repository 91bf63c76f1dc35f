"""Reads PyTorch's CPU tensors. PyTorch is used only if the caller has imported it."""

import ctypes
import functools
import operator
import sys
from typing import Any, NamedTuple

import numpy as np

from prim.desc.data_type import ML_DTYPES
from prim.desc.errors import InvalidArguments


class TorchApi(NamedTuple):
    """The addresses of the functions with which native code reads a tensor."""

    is_neg: Any
    is_nested: Any
    address_of: Any
    implementation_of: Any
    """The first four are Python's, and give integers. This one gives the TensorImpl's address."""
    data_ptr: Any
    """This one and the rest are getters of PyTorch's stable C ABI."""
    dim: Any
    sizes: Any
    strides: Any
    storage_offset: Any
    storage_size: Any


api_table = (ctypes.c_void_p * len(TorchApi._fields))()
"""A `TorchApi`, which `interop` fills in."""


class TorchData(ctypes.c_char * sys.maxsize):  # type: ignore[misc]
    """A tensor's memory, as a buffer: many times cheaper than its DLPack export.

    Its own length is a formality. The array that is laid over it has the tensor's dims.
    """

    __slots__ = ("storage", "storage_address", "tensor")

    def has_moved(self) -> bool:
        """Whether resize_() or share_memory_() has freed the memory that this points to."""
        return bool(self.storage.data_ptr() != self.storage_address)

    def refuse_resizing(self) -> None:
        """For good. PyTorch does so for any storage of which it gives NumPy a view."""
        if self.storage.resizable():
            torch = sys.modules["torch"]
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(self.storage).numpy()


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


def is_causal_bias(value: Any) -> bool:
    """PyTorch's CausalBias is a tensor that stands for a mask. Its own elements mean nothing."""
    return hasattr(value, "seq_len_kv") and hasattr(value, "variant")


def check_holds_values(name: str, tensor: Any) -> None:
    if is_causal_bias(tensor):
        raise InvalidArguments(
            f"{name}: a CausalBias holds no values, and serves only as the attn_mask of "
            "scaled_dot_product_attention; pass a bool tensor"
        )


def from_torch(name: str, tensor: Any) -> np.ndarray:
    """An array over the tensor's memory, whether or not it requires grad."""
    if not tensor.is_cpu:
        raise not_on_cpu(name, tensor.device)
    try:
        if tensor.is_neg():
            raise TypeError("its negation is pending; call resolve_neg()")
        return _view(tensor)
    except (RuntimeError, TypeError) as error:
        dtype_name = str(tensor.dtype).removeprefix("torch.")
        raise InvalidArguments(
            f"{name}: cannot read this {dtype_name} tensor as a dense array: {error}"
        ) from error


@functools.cache
def numpy_dtype(torch_dtype: Any) -> np.dtype:
    name = str(torch_dtype).removeprefix("torch.")
    if name in ML_DTYPES:
        return ML_DTYPES[name].numpy
    if np.dtype(name).isbuiltin != 1:  # ml_dtypes teaches NumPy the names of more types
        raise TypeError("prim has no such data type")
    return np.dtype(name)


def _extent(tensor: Any) -> int:
    """The number of elements from the tensor's first to its last."""
    return 1 + sum(map(operator.mul, tensor.shape, tensor.stride())) - sum(tensor.stride())


def _view(tensor: Any) -> np.ndarray:
    dtype = numpy_dtype(tensor.dtype)
    storage = tensor.untyped_storage()
    strides = None
    nbytes = tensor.nbytes
    if not nbytes:
        return np.empty(tensor.shape, dtype)
    if not tensor.is_contiguous():
        strides = [stride * dtype.itemsize for stride in tensor.stride()]
        nbytes = _extent(tensor) * dtype.itemsize
    address = tensor.data_ptr()
    start = storage.data_ptr()
    if not start or address + nbytes > start + storage.nbytes():
        raise TypeError("its storage does not hold its elements")
    data = TorchData.from_address(address)
    data.tensor = tensor
    data.storage = storage
    data.storage_address = start
    return np.ndarray(tensor.shape, dtype, data, 0, strides)
