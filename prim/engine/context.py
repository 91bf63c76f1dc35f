"""A primitive's arguments, checked once."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from prim.desc.errors import DataNotBound, InvalidArguments, PrimError
from prim.desc.primitive_desc import PrimitiveDesc, flatten
from prim.engine import log
from prim.engine.binding import bind_arguments
from prim.engine.implementation import ArrayRunner, blame
from prim.engine.memory import Memory, aligned


class ExecContext:
    """Named Memory arguments and their scratch, kept alive. One thread uses it at a time."""

    __slots__ = ("_arrays", "_bound", "_movable", "_native", "_padded", "_pd", "_runner")

    def __init__(
        self,
        pd: PrimitiveDesc[Any],
        runner: Callable[..., object],
        arguments: dict[str, Any],
        scratchpad: Memory | None,
    ) -> None:
        self._pd = pd
        self._runner = runner
        self._bound = bind_arguments(pd, arguments, scratchpad)
        memories = [memory for _, memory in flatten(self._bound)]
        scratch = np.empty(pd.scratch_bytes, np.uint8) if scratchpad is None else scratchpad.raw()
        self._arrays = (*[memory._first for memory in memories], scratch)
        if scratchpad is not None:
            self._bound["scratchpad"] = scratchpad
        self._movable = [memory for _, memory in flatten(self._bound) if memory._pin.moved]
        outputs = memories[len(memories) - pd.n_outputs :]
        self._padded = [memory for memory in outputs if memory.md.padded_dims != memory.md.dims]
        self._native: Callable[[], int] | None = None
        self._take_shortcut()

    def _take_shortcut(self) -> None:
        """From now on call native code directly, if nothing has to happen around it."""
        if isinstance(self._runner, ArrayRunner) and not (
            self._movable or self._padded or "exec" in log.events
        ):
            self._native = functools.partial(self._runner.run, self._arrays)

    def execute(self) -> None:
        """Run the primitive on the present contents of the bound memory."""
        if self._native is None:
            self._execute_with_care()
        elif self._native():
            self._report_bad_values()

    def _execute_with_care(self) -> None:
        for memory in self._movable:
            memory._check_in_place()
        pd = self._pd
        started = time.perf_counter()
        if isinstance(self._runner, ArrayRunner):
            self._runner(self)
        else:
            self._check_values()
            if any(md.size for _, md in flatten(pd._outputs)):
                try:
                    self._runner(self)
                except Exception as error:
                    blame(error, type(pd._impl))
                    raise
        if self._padded:  # no implementation writes it, so once is enough
            while self._padded:
                self._padded.pop()._zero_padding()
            self._take_shortcut()
        if "exec" in log.events:
            log.timed("exec", pd.info, time.perf_counter() - started)

    def _check_values(self) -> None:
        if names := self._pd.checked_inputs:
            self._pd.check_values({name: self[name].numpy() for name in names})

    def _report_bad_values(self) -> None:
        self._check_values()
        raise PrimError(f"{', '.join(self._pd.checked_inputs)}: changed during the execution")

    @property
    def pd(self) -> PrimitiveDesc[Any]:
        return self._pd

    def scratch(self, name: str) -> Memory:
        """The memory that the implementation booked under `name`."""
        if name not in self._pd._scratch:
            raise InvalidArguments(
                f"scratch: expected a booked name ({', '.join(self._pd._scratch)}), got {name!r}"
            )
        start, md = self._pd._scratch[name]
        return Memory(md, aligned(self._arrays[-1])[start:])

    def __getitem__(self, name: str) -> Any:
        """The argument as a Memory, or for a sequence as a tuple of them."""
        if name not in self._bound:
            raise DataNotBound(f"{name}: not an argument here; there are {', '.join(self._bound)}")
        return self._bound[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self._bound.get(name, default)

    def __contains__(self, name: str) -> bool:
        return name in self._bound

    def __iter__(self) -> Iterator[str]:
        return iter(self._bound)

    def __reduce__(self) -> Any:
        raise TypeError("an ExecContext points into this process's memory; bind again instead")

    def __repr__(self) -> str:
        return f"<ExecContext {self._pd.impl_name}: {', '.join(self._bound)}>"
