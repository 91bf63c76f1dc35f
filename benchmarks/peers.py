"""The libraries to compare with. Each is None if it is not installed."""

import importlib
from typing import Any

import numpy as np

import prim
from benchmarks.onednn import OneDnn

versions: dict[str, str] = {}
missing: dict[str, str] = {}


def _find(name: str, module: str, advice: str) -> Any:
    try:
        found = importlib.import_module(module) if module else OneDnn()
    except (ImportError, OSError):
        missing[name] = advice
        return None
    package = importlib.import_module(module.partition(".")[0]) if module else None
    versions[name] = package.__version__ if package else found.version
    return found


# PyTorch goes first, so that all three share its OpenMP threads.
torch = _find("PyTorch", "torch", "pip install torch")
special = _find("SciPy", "scipy.special", "pip install scipy")
onednn = _find("oneDNN", "", "micromamba create -y -p .onednn -c conda-forge onednn")


def tensor(array: np.ndarray) -> Any:
    """A PyTorch tensor over the array's memory."""
    if array.dtype == prim.DataType.bf16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
