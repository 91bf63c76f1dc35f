"""Optional bridges to PyTorch, Transformers, SciPy, Dask and Numba. Import the one you need."""
