"""NumPy views of other libraries' CPU tensors, bf16 and fp8 included."""

import ctypes
import sys
from typing import Any

import numpy as np

from prim.desc.data_type import DataType
from prim.desc.errors import InvalidArguments
from prim.engine.torch_data import check_holds_values, from_torch, is_torch_tensor, not_on_cpu

_HOST_DEVICES = (1, 3, 11)  # the CPU, and memory pinned for CUDA and ROCm
_UINT = 1
_FOREIGN_TYPES = {(4, 16): DataType.bf16, (10, 8): DataType.f8_e4m3, (12, 8): DataType.f8_e5m2}
"""Those that NumPy refuses, by DLPack's type code and bits."""
_DTYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Export:
    """Passes a tensor on to NumPy, with a type that it refuses renamed to an unsigned integer."""

    def __init__(self, tensor: Any, must_share: bool) -> None:
        self._tensor = tensor
        self._must_share = must_share
        self._foreign: DataType | None = None

    def __dlpack__(self, **options: Any) -> Any:
        if self._must_share and options:  # NumPy passes none to a producer that takes none
            options["copy"] = False
        capsule = self._tensor.__dlpack__(**options)
        name = _capsule_name(capsule)
        address = _capsule_pointer(capsule, name) + _DTYPE_OFFSETS[name]
        code_and_bits = (ctypes.c_uint8 * 2).from_address(address)
        self._foreign = _FOREIGN_TYPES.get((code_and_bits[0], code_and_bits[1]))
        if self._foreign:
            code_and_bits[0] = _UINT
        return capsule

    def array(self) -> np.ndarray:
        array = np.from_dlpack(self)  # type: ignore[arg-type]
        return array.view(self._foreign.numpy) if self._foreign else array


def from_tensor(name: str, tensor: Any, *, must_share: bool) -> np.ndarray:
    """An array over the memory of a tensor that has `__dlpack__`, or else over a copy."""
    check_holds_values(name, tensor)  # first, since PyTorch 2.7's CausalBias refuses any question
    if getattr(tensor, "requires_grad", False):
        raise InvalidArguments(
            f"{name}: got a tensor that requires grad; use prim.interop.torch for autograd, "
            "or pass tensor.detach()"
        )
    if is_torch_tensor(tensor):
        return from_torch(name, tensor)
    refuse_tracer(name, tensor)
    try:
        device = tuple(map(int, tensor.__dlpack_device__()))
        if device[0] in _HOST_DEVICES:
            return _exported(tensor, must_share)
    except (AttributeError, BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        action = "share the DLPack tensor (copy=False)" if must_share else "read the DLPack tensor"
        raise InvalidArguments(f"{name}: cannot {action}: {error}") from error
    raise not_on_cpu(name, f"DLPack device {device}")


def _exported(tensor: Any, must_share: bool) -> np.ndarray:
    array = _Export(tensor, must_share).array()
    # Some producers copy whatever they are asked. Two exports of such a one lie apart.
    is_suspect = must_share and array.size and array.flags.writeable
    if is_suspect and not np.may_share_memory(array, _Export(tensor, must_share).array()):
        raise BufferError("it exports a copy")
    return array


def refuse_tracer(name: str, value: Any) -> None:
    tracer_type = getattr(sys.modules.get("jax.core"), "Tracer", None)
    if tracer_type is not None and isinstance(value, tracer_type):
        raise InvalidArguments(
            f"{name}: got a JAX tracer, which has no data; prim cannot run under jax.jit, grad or "
            "vmap. Call it outside them, or through jax.pure_callback"
        )
