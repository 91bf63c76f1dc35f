"""The vector layer for @njit code. `prim.interop.numba` gives it its public names."""
