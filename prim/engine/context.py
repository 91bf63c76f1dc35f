"""The execution context: a primitive with its arguments, checked once and then run many times."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from prim.desc.errors import DataNotBound, InvalidArguments, PrimError
from prim.desc.pd_state import flatten
from prim.desc.primitive_desc import PrimitiveDesc, state_of
from prim.engine import log
from prim.engine.binding import bind_arguments, check_overlaps
from prim.engine.memory import Memory, aligned, storage_of
from prim.engine.runner import NativeRunner, blame


class ExecContext:
    """Named Memory arguments and their scratch, kept alive. One thread uses it at a time.

    Get one from `Primitive.bind`. `context[name]` is an argument.

    Making one checks the `arguments` and any `scratchpad` against the `pd`, and raises
    InvalidArguments or DataNotBound. `runner` is what the implementation built.
    """

    __slots__ = (
        "_bound",
        "_launch",
        "_outputs",
        "_padded",
        "_pd",
        "_pins",
        "_runner",
        "_scratch",
        "_scratchpad",
        "_shortcut",
    )

    def __init__(
        self,
        pd: PrimitiveDesc[Any],
        runner: Callable[..., object] | NativeRunner,
        arguments: dict[str, Any],
        scratchpad: Memory | None,
    ) -> None:
        self._pd = pd
        self._runner = runner
        self._bound = bind_arguments(pd, arguments)
        if scratchpad is not None:
            self._bound["scratchpad"] = scratchpad
        named = list(flatten(self._bound))
        n_inputs = pd.n_inputs
        check_overlaps(pd, named[:n_inputs], named[n_inputs:])
        memories = [memory for _, memory in named]
        self._outputs = memories[n_inputs:]
        arrays = [memory._first for memory in memories]
        if scratchpad is None:
            arrays.append(np.empty(pd.scratch_bytes, np.uint8))
        self._scratchpad = arrays[-1]
        self._launch = [*arrays, *runner.scalars] if isinstance(runner, NativeRunner) else []
        self._scratch: dict[str, Memory] = {}
        self._pins = [memory._pin for memory in memories if memory._pin.torch_data]
        self._padded = [each for each in self._outputs if each.md.padded_dims != each.md.dims]
        self._shortcut: Callable[[list[Any]], int] | None = None
        self._take_shortcut()

    def _take_shortcut(self) -> None:
        """From now on call native code directly, if nothing has to happen around it."""
        needs_care = self._pins or self._padded or "exec" in log.events
        if isinstance(self._runner, NativeRunner) and not needs_care:
            self._shortcut = self._runner.run

    def execute(self) -> None:
        """Run the primitive on the present contents of the bound memory."""
        shortcut = self._shortcut
        if shortcut is None:
            self._execute_with_care()
        elif status := shortcut(self._launch):
            self._report_bad_values(status)

    def _execute_with_care(self) -> None:
        for pin in self._pins:
            pin.check_in_place()
        started = time.perf_counter()
        if not isinstance(self._runner, NativeRunner):
            self._run_python(self._runner)
        elif status := self._runner.run(self._launch):
            self._report_bad_values(status)
        for memory in self._outputs:
            memory._pin.mark_written()
        if self._padded:  # no implementation writes the padding, so once is enough
            while self._padded:
                storage_of(self._padded.pop()).zero_padding()
            self._take_shortcut()
        if "exec" in log.events:
            log.timed("exec", self._pd.info, time.perf_counter() - started)

    def _run_python(self, run: Callable[["ExecContext"], object]) -> None:
        self._check_values()
        if not any([md.size for _, md in flatten(self._pd.outputs)]):
            return
        for pin in self._pins:
            pin.is_executing = True
        try:
            run(self)
        except Exception as error:
            blame(error, type(state_of(self._pd).impl))
            raise
        finally:
            for pin in self._pins:
                pin.is_executing = False

    def _check_values(self) -> None:
        if names := self._pd.checked_inputs:
            self._pd.check_values({name: storage_of(self[name]).read() for name in names})

    def _report_bad_values(self, status: int) -> None:
        assert isinstance(self._runner, NativeRunner)
        self._check_values()
        for bit, message in self._runner.failures.items():
            if status & bit:
                raise InvalidArguments(message)
        raise PrimError(f"{', '.join(self._pd.checked_inputs)}: changed during the execution")

    @property
    def pd(self) -> PrimitiveDesc[Any]:
        """The pd that the arguments were checked against."""
        return self._pd

    def scratch(self, name: str) -> Memory:
        """The memory that the implementation booked under `name`."""
        bookings = state_of(self._pd).bookings
        if name not in bookings:
            raise InvalidArguments(
                f"scratch: expected a booked name ({', '.join(bookings)}), got {name!r}"
            )
        if name not in self._scratch:
            booking = bookings[name]
            self._scratch[name] = Memory(booking.md, aligned(self._scratchpad)[booking.offset :])
        return self._scratch[name]

    def __getitem__(self, name: str) -> Any:
        """The argument as a Memory, or for a sequence as a tuple of them."""
        if name not in self._bound:
            raise DataNotBound(f"{name}: not an argument here; there are {', '.join(self._bound)}")
        return self._bound[name]

    def get(self, name: str, default: Any = None) -> Any:
        """As `context[name]`, but `default` for an argument that this problem lacks."""
        return self._bound.get(name, default)

    def __contains__(self, name: str) -> bool:
        return name in self._bound

    def __iter__(self) -> Iterator[str]:
        return iter(self._bound)

    def __reduce__(self) -> Any:
        raise TypeError("an ExecContext points into this process's memory; bind again instead")

    def __repr__(self) -> str:
        return f"<ExecContext {self._pd.impl_name}: {', '.join(self._bound)}>"


def execute_leaving_padding(context: ExecContext) -> None:
    """For the test kit: zeroing the padding would hide that an implementation wrote to it."""
    context._padded.clear()
    context.execute()
