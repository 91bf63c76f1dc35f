"""Prints what the engine says, and the threads that small and large work use."""

import importlib
import sys

from common import check, threads_started_by

for name in sys.argv[1:]:
    importlib.import_module(name)

import prim  # noqa: E402

check((4, 10))
small = 1 + threads_started_by(lambda: check((8, 100)))
print(prim.Engine().threads, small, 1 + threads_started_by(check))
