"""Builds and loads the emulator of AMX's instructions."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

with tempfile.TemporaryDirectory() as _folder:
    _built = Path(_folder, "tiles.so")
    _flags = ["-O3", "-mavx2", "-mfma", "-shared", "-fPIC"]
    subprocess.run(["gcc", *_flags, "-o", _built, Path(__file__).with_name("tiles.c")], check=True)
    library = ctypes.CDLL(str(_built))

library.amx_step.restype = ctypes.c_uint64
library.amx_step.argtypes = ctypes.c_uint64, ctypes.c_void_p
products = ctypes.c_long.in_dll(library, "amx_products")
configured_threads = ctypes.c_long.in_dll(library, "amx_configured_threads")
