"""Attention on tiles.

A task takes a block of queries through the blocks of keys that they can see. Many queries lie
across the lanes (`prefill`, `backward`); few queries leave the lanes to the keys (`decode`).
"""
