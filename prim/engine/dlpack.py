"""NumPy views of other libraries' CPU tensors, bf16 included."""

import ctypes
import sys
from typing import Any

import numpy as np

from prim.desc.data_type import DataType
from prim.desc.errors import InvalidArguments

_HOST_DEVICES = (1, 3, 11)  # the CPU, and memory pinned for CUDA and ROCm
_UINT = 1
_BFLOAT = 4
_DTYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Bfloat16AsBits:
    """Passes a tensor on to NumPy, which refuses bf16, with that type renamed to uint16."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.renamed = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.tensor.__dlpack__(**options)
        name = _capsule_name(capsule)
        address = _capsule_pointer(capsule, name) + _DTYPE_OFFSETS[name]
        code_and_bits = (ctypes.c_uint8 * 2).from_address(address)
        if tuple(code_and_bits) == (_BFLOAT, 16):
            code_and_bits[0] = _UINT
            self.renamed = True
        return capsule


class _TorchData:
    """A PyTorch tensor's array interface: several times cheaper than its DLPack export."""

    def __init__(self, tensor: Any, storage: Any, dtype: np.dtype) -> None:
        self.storage = storage
        self.address = storage.data_ptr()
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(tensor.shape),
            "strides": tuple([stride * dtype.itemsize for stride in tensor.stride()]),
            "typestr": dtype.str,
            "data": (tensor.data_ptr(), False),
        }

    def has_moved(self) -> bool:
        """Whether resize_() or share_memory_() has freed the memory that this points to."""
        return bool(self.storage.data_ptr() != self.address)


def is_torch_tensor(value: Any) -> bool:
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_type is not None and isinstance(value, tensor_type)


def from_tensor(name: str, tensor: Any) -> np.ndarray:
    """An array over the memory of a tensor that has `__dlpack__`."""
    if getattr(tensor, "requires_grad", False):
        raise InvalidArguments(
            f"{name}: got a tensor that requires grad; use prim.interop.torch for autograd, "
            "or pass tensor.detach()"
        )
    if is_torch_tensor(tensor):
        return _from_torch(name, tensor)
    try:
        on_host = tensor.__dlpack_device__()[0] in _HOST_DEVICES
        if on_host:
            exporter = _Bfloat16AsBits(tensor)
            array = np.from_dlpack(exporter)  # type: ignore[arg-type]
            return array.view(DataType.bf16.numpy) if exporter.renamed else array
    except (AttributeError, BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArguments(f"{name}: cannot read the DLPack tensor: {error}") from error
    raise not_on_cpu(name, f"DLPack device {tuple(map(int, tensor.__dlpack_device__()))}")


def not_on_cpu(name: str, device: Any) -> InvalidArguments:
    return InvalidArguments(
        f"{name}: expected a CPU tensor, got one on {device}; move it with tensor.cpu() or "
        "jax.device_get(), or use the GPU framework's own function"
    )


def _from_torch(name: str, tensor: Any) -> np.ndarray:
    if not tensor.is_cpu:
        raise not_on_cpu(name, tensor.device)
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    try:
        dtype = np.dtype("uint16" if dtype_name == "bfloat16" else dtype_name)
        if dtype.kind == "V":  # ml_dtypes teaches NumPy the names of the 8-bit floats
            raise TypeError("prim has no such data type")
        if tensor.is_neg():
            raise TypeError("its negation is pending; call resolve_neg()")
        storage = tensor.untyped_storage()
        if tensor.numel() == 0:
            array = np.empty(tensor.shape, dtype)
        else:
            last = sum([(n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True)])
            needed = (tensor.storage_offset() + last + 1) * dtype.itemsize
            if not storage.data_ptr() or storage.nbytes() < needed:
                raise TypeError("its storage does not hold its elements")
            array = np.asarray(_TorchData(tensor, storage, dtype))
    except (RuntimeError, TypeError) as error:
        raise InvalidArguments(
            f"{name}: cannot read this {dtype_name} tensor as a dense array: {error}"
        ) from error
    return array.view(DataType.bf16.numpy) if dtype_name == "bfloat16" else array
