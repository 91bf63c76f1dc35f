"""Compiles kernels with Numba's LLVM, caches them on disk, and runs them on Numba's threads."""
