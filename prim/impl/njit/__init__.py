"""The `numba` implementation: ordinary @njit loops, on the helpers that plugins have too."""
