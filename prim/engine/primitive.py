"""The primitive: the compiled code for a pd."""

import time
from collections.abc import Callable
from typing import Any

from prim.desc.errors import InvalidArguments
from prim.desc.identity import identity
from prim.desc.primitive_desc import PrimitiveDesc, state_of
from prim.engine import cache, log
from prim.engine.binding import bind_scratchpad
from prim.engine.context import ExecContext
from prim.engine.runner import NativeRunner, blame

Runner = Callable[[ExecContext], object] | NativeRunner


class Primitive:
    """The compiled kernel for a pd: stateless, cached, and safe to share between threads.

    Making it compiles for `pd`, unless the cache has the result. Anything but a pd from an engine
    raises InvalidArguments.
    """

    __slots__ = ("_pd", "_runner")

    def __init__(self, pd: PrimitiveDesc[Any]) -> None:
        if not isinstance(pd, PrimitiveDesc) or state_of(pd).impl is None:
            raise InvalidArguments(f"pd: expected a result of Engine.primitive_desc, got {pd!r}")
        self._pd = pd
        started = time.perf_counter()
        cls = type(state_of(pd).impl)
        key: Any = cls, identity(pd.op_desc), identity(pd.attr), pd.engine.isa, pd.engine.threads
        self._runner, hit = cache.get_or_build(key, self._build, pd.n_inputs)
        if "create" in log.events:
            operation = "create:cache_hit" if hit else "create:cache_miss"
            log.timed(operation, pd.info, time.perf_counter() - started)

    def _build(self) -> Runner:
        impl = state_of(self._pd).impl
        try:
            runner = impl.build()
            if not (callable(runner) or isinstance(runner, NativeRunner)):
                raise TypeError(f"build() must return a function of a context, got {runner!r}")
        except Exception as error:
            blame(error, type(impl))
            raise
        return runner

    @property
    def pd(self) -> PrimitiveDesc[Any]:
        """The pd that it was built for."""
        return self._pd

    def bind(self, /, **arguments: Any) -> ExecContext:
        """Check the arguments (Memory objects or arrays, never copied) once, for many runs."""
        scratchpad = bind_scratchpad(self._pd, arguments.get("scratchpad"))
        return ExecContext(self._pd, self._runner, arguments, scratchpad)

    def execute(self, /, **arguments: Any) -> None:
        """Check the arguments and run."""
        self.bind(**arguments).execute()

    def __reduce__(self) -> Any:
        raise TypeError("a Primitive holds this process's code; pickle its op descriptor instead")

    def __repr__(self) -> str:
        return f"Primitive({self._pd!r})"


def runner_of(primitive: Primitive) -> Runner:
    return primitive._runner
