"""Where the launcher finds the contents of the Python objects that it is given."""

import ctypes
import functools

import numpy as np

from prim.desc.errors import Unimplemented

# In 8-byte words from the object's address.
TYPE, LENGTH = range(object.__basicsize__ // 8 - 1, object.__basicsize__ // 8 + 1)
FIRST_ITEM = tuple.__basicsize__ // 8
ITEMS = LENGTH + 1
"""A list has the address of its items there. A tuple has them from FIRST_ITEM on."""
FIRST_BYTES = bytes.__basicsize__ // 8
DATA, NDIM, SHAPE, STRIDES = range(object.__basicsize__ // 8, object.__basicsize__ // 8 + 4)
"""An array's fields. A float has its value at DATA."""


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
    text = bytes(range(8))
    launch = [array, number]
    dims = array.shape
    # In this order, no word is followed as a pointer unless those before it were right.
    return (
        ctypes.sizeof(ctypes.c_void_p) == 8
        and word(id(dims), FIRST_ITEM + 1) == id(dims[1])
        and word(id(number), DATA) == np.float64(number).view(np.int64)
        and word(id(launch), TYPE) == id(list)
        and word(id(launch), LENGTH) == len(launch)
        and word(word(id(launch), ITEMS), 1) == id(number)
        and word(id(text), FIRST_BYTES) == int.from_bytes(text, "little")
        and word(id(array), DATA) == array.ctypes.data
        and word(id(array), NDIM) & 0xFFFFFFFF == array.ndim
        and word(word(id(array), SHAPE), 1) == array.shape[1]
        and word(word(id(array), STRIDES), 0) == array.strides[0]
    )
