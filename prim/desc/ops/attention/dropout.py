"""The counter-based generator that decides which probabilities are dropped.

A row's counter adds up its indices, each times the weight of its axis. The counter and the seed
give the row two 32-bit words, and those and a key's index give 32 random bits. The entry is kept if
the bits, as a signed integer, reach `dropout * 2^32 - 2^31`, rounded down.

The functions work alike on NumPy's unsigned integers and on a kernel's values.
"""

from typing import Any


def _mixed(x: Any) -> Any:
    """SplitMix64's finaliser, of 64 bits."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def axis_weight(axis: Any) -> Any:
    """For an axis of the scores, counted from the last: 1 is the queries', and 2 the heads'."""
    return _mixed(axis) | 1


def row_bits(seed: Any, counter: Any) -> Any:
    """The row's two words, as the halves of 64 bits."""
    return _mixed(_mixed(seed + 0x9E3779B97F4A7C15) + counter)


def random_bits(low: Any, high: Any, key: Any) -> Any:
    """Of 32 bits, as are the three arguments."""
    x = low + key * 0x9E3779B9
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    return (x ^ (x >> 15) ^ high) * 0x735A2D97
