"""The parent starts Numba's layer, and only its children import prim."""

import numba
from common import check, in_forked_child


def child():
    assert check().startswith("simd")
    in_forked_child(check)


numba.set_num_threads(2)
in_forked_child(child)
in_forked_child(lambda: in_forked_child(check))
