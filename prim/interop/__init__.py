"""Optional bridges, imported on request: `prim.interop.torch` and `prim.interop.dask`."""
