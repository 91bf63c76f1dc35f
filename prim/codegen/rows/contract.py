"""Checks, while a kernel is traced, that it does what its `Passes` declare.

Scratch and the stages are planned from the declaration, so a body that strayed from it would
write outside its scratch, or leave rows unwritten.
"""

import contextlib
from collections.abc import Iterator

from prim.codegen.planning.tensors import Role, TensorSpec
from prim.codegen.rows.layout import Passes


class BrokenContract(TypeError):
    """A row kernel's body differs from its declaration."""


class Contract:
    def __init__(self, declared: Passes) -> None:
        self.declared = declared
        self._done = declared._replace(reductions=(), writes=False, picks=0, kept=0, limits=False)
        self._keeping_pass: int | None = None
        if declared.keep_in and declared.kept != 1:
            raise BrokenContract(f"keep_in is for one kept value, but {declared.kept} are declared")

    @property
    def passes_done(self) -> int:
        return self._done.number

    @property
    def totals_done(self) -> int:
        """How many values the passes so far have reduced."""
        return sum(self._done.reductions)

    def reduced(self, count: int) -> None:
        self._before_the_end("reduce")
        self._done = self._done._replace(reductions=(*self._done.reductions, count))

    def wrote(self) -> None:
        self._before_the_end("run `each`")
        self._done = self._done._replace(writes=True)

    def pick(self) -> int:
        """The number of this pick."""
        if self.passes_done:
            raise BrokenContract("`pick` must come before the passes, which may overwrite its data")
        self._done = self._done._replace(picks=self._done.picks + 1)
        return self._done.picks - 1

    def keep(self) -> int:
        """The number of this kept value."""
        self._keeping_pass = self.passes_done
        self._done = self._done._replace(kept=self._done.kept + 1)
        return self._done.kept - 1

    def limit(self) -> None:
        if self.passes_done:
            raise BrokenContract("`limit` must come before the passes")
        self._done = self._done._replace(limits=True)

    def read(self, tensor: TensorSpec) -> None:
        if not self.declared.keep_in or self._keeping_pass is None:
            return
        if tensor.role is Role.IN and self.passes_done > self._keeping_pass:
            raise BrokenContract(
                f"{tensor.name} is read after values are kept in {self.declared.keep_in}, "
                "which may be the same memory"
            )

    @contextlib.contextmanager
    def nothing_kept(self) -> Iterator[None]:
        """While a value that had no room to wait is computed again, from the inputs."""
        keeping_pass = self._keeping_pass
        self._keeping_pass = None
        yield
        self._keeping_pass = keeping_pass

    def check_complete(self) -> None:
        for field, declared, done in zip(Passes._fields, self.declared, self._done, strict=True):
            if declared != done:
                raise BrokenContract(f"the kernel declares {field}={declared}, but has {done}")

    def _before_the_end(self, action: str) -> None:
        if self._done.writes:
            raise BrokenContract(f"a kernel cannot {action} after its `each` pass")
