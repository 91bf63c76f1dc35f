"""Kernels that multiply matrices, a tile at a time. Nothing here names an op.

A tile is a small matrix in scratch. `multipliers` lists the ways of multiplying tiles, each with
its `packing` and its micro-kernel, and `prefetch` fetches the next data meanwhile. `tensor` finds
the matrices of a launch's arrays, and `sharing` divides uneven tasks between threads.
"""
