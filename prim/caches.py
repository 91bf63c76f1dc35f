"""Clearing the caches."""

from prim.engine import cache
from prim.functions import engines


def clear_caches(*, disk: bool = False) -> None:
    """Forget the cached primitives and reset the statistics; with `disk`, delete the kernel files.

    Existing primitives and contexts keep working: loaded machine code stays in the process.
    """
    cache.clear()
    engines.forget_default()
    if disk:
        from prim.codegen.compiler import disk as kernel_files

        kernel_files.trim(0)
