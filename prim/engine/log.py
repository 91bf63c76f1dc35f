"""PRIM_VERBOSE: one line to the "prim" logger for each creation, rejection and execution."""

import logging
import re

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.engine import cache, environment

_EVERYTHING = ("create", "dispatch", "exec")
_SETTINGS = {
    # oneDNN prints its errors and warnings under these words. prim raises them instead.
    **dict.fromkeys(("0", "none", "error", "check", "warn"), ()),
    **dict.fromkeys(("1", "2", "all"), _EVERYTHING),
    "dispatch": ("dispatch",),
    "profile": ("create", "exec"),
    "profile_create": ("create",),
    "profile_exec": ("exec",),
}

logger = logging.getLogger("prim")
events: frozenset[str] = frozenset()
"""What is being logged."""
_kinds = re.compile("")


def configure() -> None:
    """Read PRIM_VERBOSE. The lines go to standard error unless logging is set up already."""
    global events, _kinds
    wanted: set[str] = set()
    pattern = ""
    for word in (environment.text("PRIM_VERBOSE") or "0").split(","):
        name, equals, value = word.strip().partition("=")
        if equals and name.lower() == "filter":
            pattern = value
        elif not (equals and name.lower() == "debuginfo"):  # prim has none to print
            wanted.update(_SETTINGS[checks.choice("PRIM_VERBOSE", word.strip(), _SETTINGS)])
    try:
        _kinds = re.compile(pattern)
    except re.error as error:
        raise InvalidArguments(
            f"PRIM_VERBOSE: expected a regular expression as the filter, got {pattern!r}"
        ) from error
    if wanted != events:
        events = frozenset(wanted)
        cache.forget_plans()
    if events:
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())


def line(operation: str, info: str, outcome: str) -> None:
    kind = info.split(",")[1]
    if _kinds.search(kind):
        logger.info("prim_verbose,primitive,%s,%s,%s", operation, info, outcome)


def timed(operation: str, info: str, seconds: float) -> None:
    line(operation, info, f"{seconds * 1e3:.6g}")
