"""The `numba` implementation: ordinary @njit loops, written with public names only."""
