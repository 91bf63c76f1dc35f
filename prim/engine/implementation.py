"""The base of implementations, built-in or plugged in."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from prim.desc.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.desc.primitive_desc import EngineLike

if TYPE_CHECKING:
    from prim.engine.context import ExecContext


class Implementation:
    """One way to run one op. Subclass it, and pass the class to `prim.register`.

    `__init__` is cheap: it accepts the pd, or raises `Unimplemented` with the reason.
    """

    name: ClassVar[str]
    op: ClassVar[type[OpDesc[Any]]]
    priority: ClassVar[float] = 200
    """Higher goes first. The built-in SIMD code has 100 and the reference 0."""
    supports: ClassVar[Collection[str]] = frozenset({"f32"})
    """The data types, non-default options and attributes, and layouts that it handles."""

    def __init__(self, pd: Any) -> None:
        self.pd = pd

    @classmethod
    def name_on(cls, engine: EngineLike) -> str:
        """The name that pds report; it may say more than `name`, such as the tier."""
        return cls.name

    def choose_layout(self, name: str, md: MemoryDesc) -> None:
        """Settle a tensor that was left as "any". Declines if the user fixed another layout."""
        self._open_pd("choose_layout")._choose_layout(name, md)

    def book_scratch(self, name: str, md: MemoryDesc) -> None:
        """Reserve `ctx.scratch(name)`. It is 64-byte aligned and holds anything at first."""
        self._open_pd("book_scratch")._book_scratch(name, md)

    def _open_pd(self, action: str) -> Any:
        if self.pd._impl is not None:
            raise RuntimeError(f"{action} belongs in __init__, before the pd is handed out")
        return self.pd

    def build(self) -> Callable[["ExecContext"], object]:
        """Do the costly work, once, and return what runs on a context."""
        raise NotImplementedError("an implementation must override build()")


class ArrayRunner:
    """What `build` returns when native code does everything, the check of values included.

    `run` takes one array per tensor, in the pd's order and each starting at its first element,
    and then the unaligned scratchpad. It returns nonzero if it found bad values and wrote nothing.
    """

    __slots__ = ("run",)

    def __init__(self, run: Callable[[Sequence[np.ndarray]], int]) -> None:
        self.run = run

    def __call__(self, ctx: "ExecContext") -> None:
        if self.run(ctx._arrays):
            ctx._report_bad_values()


def blame(error: Exception, cls: type[Implementation]) -> None:
    """Put a plugin's name on an exception that came out of it, which keeps its type."""
    if not cls.__module__.startswith("prim.impl."):
        error.add_note(f"raised in the prim implementation {cls.name!r}")
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]} (in the implementation {cls.name!r})",)
