"""PRIM_VERBOSE: one line to the "prim" logger for each creation, rejection and execution."""

import logging

from prim.desc import checks
from prim.engine import cache, environment

_EVERYTHING = ("create", "dispatch", "exec")
_SETTINGS = {
    **dict.fromkeys(("0", "none"), ()),
    **dict.fromkeys(("1", "2", "all"), _EVERYTHING),
    "dispatch": ("dispatch",),
    "profile": ("create", "exec"),
    "profile_create": ("create",),
    "profile_exec": ("exec",),
}

logger = logging.getLogger("prim")
events: frozenset[str] = frozenset()
"""What is being logged."""


def configure() -> None:
    """Read PRIM_VERBOSE. The lines go to standard error unless logging is set up already."""
    global events
    words = (environment.text("PRIM_VERBOSE") or "0").split(",")
    settings = [checks.choice("PRIM_VERBOSE", word.strip(), _SETTINGS) for word in words]
    wanted = frozenset(event for setting in settings for event in _SETTINGS[setting])
    if wanted != events:
        events = wanted
        cache.forget_plans()
    if events:
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())


def line(operation: str, info: str, outcome: str) -> None:
    logger.info("prim_verbose,primitive,%s,%s,%s", operation, info, outcome)


def timed(operation: str, info: str, seconds: float) -> None:
    line(operation, info, f"{seconds * 1e3:.6g}")
