"""Filling and clearing the caches."""

from typing import Any

from prim.engine import cache
from prim.functions import engines


def warm_up(op: str, dtype: Any = "f32", training: bool = False) -> None:
    """Compile the kernels that calls of an op can reach, whatever their sizes.

    `op` is a name that `prim bench` takes, and `dtype` the type of its input. With `training`, the
    gradient and attention's dropout are compiled too. A progress bar goes to standard error.
    """
    from prim.warming import compile_ahead  # it loads LLVM, which importing prim does not

    compile_ahead(op, dtype, training)


def clear_caches(*, disk: bool = False) -> None:
    """Forget the cached primitives and reset the statistics; with `disk`, delete the kernel files.

    Existing primitives and contexts keep working: loaded machine code stays in the process.
    """
    cache.clear()
    engines.forget_default()
    if disk:
        from prim.codegen.compiler import disk as kernel_files

        kernel_files.trim(0)
