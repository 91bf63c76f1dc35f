"""Ops that are written as NumPy code for one row: tracing it, and the descriptors it gets."""
