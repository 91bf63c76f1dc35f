"""Emits functions of one score of a tile: of its value, and its batch, head, query and key.

`analysis` finds what each node of a program varies with, and how wide its integers are. `sites`
computes the nodes, and `bounds` tells what a mask can give over a whole block of queries.
"""
