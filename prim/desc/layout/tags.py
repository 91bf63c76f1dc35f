"""Format tags such as "nhwc" and "aBcd16b"."""

import re
from collections.abc import Sequence

from prim.desc.errors import InvalidArguments

LETTERS = "abcdefghijkl"
MAX_NDIMS = len(LETTERS)

Blocks = tuple[tuple[int, int], ...]

# An alias permutes and blocks one of these spellings of the logical dimensions.
_SPELLINGS = (
    *("x", "nc", "ncw", "nchw", "ncdhw", "tn", "tnc"),
    *("oi", "oiw", "oihw", "oidhw", "goiw", "goihw", "goidhw"),
    *("ldnc", "ldio", "ldgo", "ldigo"),
)
_TAG = re.compile(r"([a-zA-Z]*)((?:[0-9]{1,18}[a-z])*)")
_BLOCK = re.compile(r"([0-9]+)([a-z])")


def parse_tag(tag: str, ndims: int) -> tuple[list[int], Blocks]:
    """The dimensions from outermost to innermost, and the inner blocks as (dimension, size)."""
    match = _TAG.fullmatch(tag)
    if not match:
        raise InvalidArguments(
            f"layout: expected 'any' or a format tag such as 'ab' or 'aBcd16b', got {tag!r}"
        )
    outer = match[1]
    if len(outer) != ndims:
        raise InvalidArguments(f"layout: expected a tag of {ndims} dimensions, got {tag!r}")
    letters = sorted(outer.lower())
    spelling = next((s for s in (LETTERS[:ndims], *_SPELLINGS) if sorted(s) == letters), None)
    if spelling is None:
        raise InvalidArguments(
            f"layout: expected each of the letters {LETTERS[:ndims]!r} once, or an alias such as "
            f"'nhwc'; got {tag!r}"
        )
    blocks = [(letter, int(size)) for size, letter in _BLOCK.findall(match[2])]
    if {letter.upper() for letter, _ in blocks} != set(filter(str.isupper, outer)):
        raise InvalidArguments(
            f"layout: expected a block for each capital letter and for no other, got {tag!r}"
        )
    if any(size == 0 for _, size in blocks):
        raise InvalidArguments(f"layout: expected positive block sizes, got {tag!r}")
    order = [spelling.index(letter) for letter in outer.lower()]
    return order, tuple((spelling.index(letter), size) for letter, size in blocks)


def format_tag(order: Sequence[int], blocks: Blocks) -> str:
    blocked = {dim for dim, _ in blocks}
    outer = "".join(LETTERS[dim].upper() if dim in blocked else LETTERS[dim] for dim in order)
    return outer + "".join(f"{size}{LETTERS[dim]}" for dim, size in blocks)
