"""Proves an implementation against the reference."""

from prim.testing.check import CheckFailed, Report, check_implementation

__all__ = ["CheckFailed", "Report", "check_implementation"]
