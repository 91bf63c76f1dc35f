"""Where kernels find the contents of the Python objects that a launch passes to them."""

import ctypes
import functools

import numpy as np

from prim.desc.errors import Unimplemented

# In 8-byte words from the object's address.
FIRST_ITEM = tuple.__basicsize__ // 8
DATA, NDIM, SHAPE, STRIDES = range(object.__basicsize__ // 8, object.__basicsize__ // 8 + 4)
"""An array's fields. A float has its value at DATA, and a ctypes object its address."""


def require_known_layout() -> None:
    if not _is_as_expected():
        raise Unimplemented(
            "this Python or NumPy lays its objects out in a way that prim cannot read"
        )


@functools.cache
def _is_as_expected() -> bool:
    def word(address: int, place: int) -> int:
        return ctypes.c_int64.from_address(address + 8 * place).value

    array = np.empty((3, 5), np.uint8)
    number = 1.5
    byte = ctypes.c_char()
    launch = array, number
    # In this order, no word is followed as a pointer unless those before it were right.
    return (
        ctypes.sizeof(ctypes.c_void_p) == 8
        and word(id(launch), FIRST_ITEM + 1) == id(number)
        and word(id(number), DATA) == np.float64(number).view(np.int64)
        and word(id(byte), DATA) == ctypes.addressof(byte)
        and word(id(array), DATA) == array.ctypes.data
        and word(id(array), NDIM) & 0xFFFFFFFF == array.ndim
        and word(word(id(array), SHAPE), 1) == array.shape[1]
        and word(word(id(array), STRIDES), 0) == array.strides[0]
    )
