"""The one lock under which prim imports lazily, compiles and changes its global tables."""

import functools
import importlib
import logging  # noqa: F401  Its fork hook must be older than ours, so that ours runs first.
import os
import threading
from typing import Any

setup_lock = threading.RLock()

# A fork waits for the lock: a child would otherwise inherit half a compilation or import.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=setup_lock.acquire,
        after_in_parent=setup_lock.release,
        after_in_child=setup_lock.release,
    )


@functools.cache
def import_late(module: str) -> Any:
    """Import a module that is too slow to load with prim."""
    with setup_lock:
        return importlib.import_module(module)
