"""A fork waits for prim's lock. During an LLVM call outside it, a fork would hang the child."""

import gc
import traceback

from common import check
from llvmlite.binding import ffi

from prim.desc.locks import setup_lock

is_locked = []


def before_each_call():
    is_locked.append(setup_lock._is_owned())
    if not is_locked[-1]:
        traceback.print_stack()


ffi.register_lock_callback(before_each_call, lambda: None)
check()
gc.collect()  # freeing an LLVM object is a call too
assert is_locked and all(is_locked)
