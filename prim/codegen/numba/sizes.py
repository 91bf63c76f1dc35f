"""The sizes of bundles. They stand apart so that a pd can read them without importing Numba."""

LANES = 16
"""The rows in a bundle. Of f32, they fill a cache line and the widest register."""

SHORT_ROW = 32
"""Up to this length, a walk across contiguous rows beats a walk along each."""
