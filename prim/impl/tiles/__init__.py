"""Kernels that multiply matrices, a tile at a time. Nothing here names an op.

A tile is a small matrix in scratch. `packing` fills tiles, `product` multiplies them, and
`prefetch` fetches the next data meanwhile. `tensor` finds the matrices of a launch's arrays, and
`sharing` divides uneven tasks between threads.
"""
