"""NumPy implementations that accept every valid descriptor. They compute in float64."""
