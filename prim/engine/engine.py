"""The engine: a tier, a thread count, and dispatch over the registered implementations."""

from collections.abc import Iterator
from typing import Any, TypeVar

from prim.desc import checks
from prim.desc.attr import Attr
from prim.desc.errors import InvalidArguments, Unimplemented
from prim.desc.op_desc import OpDesc
from prim.desc.primitive_desc import PrimitiveDesc
from prim.engine import cache, isa, log, registry
from prim.engine.dispatch import Dispatch, Explanation
from prim.engine.registry import Entry
from prim.engine.threads import default_threads

PD = TypeVar("PD", bound=PrimitiveDesc[Any])


class Engine:
    """The CPU as prim may use it: the best tier up to `max_isa`, and `threads` threads.

    What is not given comes from the settings and the thread limits in force when it is made.

    `kind` is always "cpu". `max_isa` names a tier; one of another CPU family gives "portable". A
    bad argument or setting raises InvalidArguments.
    """

    __slots__ = ("_isa", "_threads")

    def __init__(
        self, kind: str = "cpu", *, max_isa: str | None = None, threads: int | None = None
    ) -> None:
        checks.choice("kind", kind, ("cpu",))
        if threads is None:
            threads = default_threads()
        self._threads = checks.integer("threads", threads)
        if self._threads < 1:
            raise InvalidArguments(f"threads: expected 1 or more, got {threads}")
        self._isa = isa.best_tier(max_isa)
        cache.configure()
        log.configure()

    @property
    def kind(self) -> str:
        """Always "cpu"."""
        return "cpu"

    @property
    def isa(self) -> str:
        """The tier that kernels are compiled for, such as "avx2"."""
        return self._isa

    @property
    def threads(self) -> int:
        """The most threads that a primitive shares its work between."""
        return self._threads

    def primitive_desc(
        self,
        desc: OpDesc[PD],
        attr: Attr | None = None,
        *,
        hint: PrimitiveDesc[Any] | None = None,
        impl: str | None = None,
    ) -> PD:
        """The pd of the first implementation that accepts; raises Unimplemented if none does.

        `hint` is a forward pd to check a backward one against. `impl` is a name or a prefix.

        `desc` is an op descriptor, and `attr` an Attr or None. Bad ones raise InvalidArguments.
        """
        dispatch = Dispatch(self, desc, attr, hint)
        if pd := dispatch.first(self._candidates(desc, impl), registry.entries(type(desc))):
            return pd
        reasons = Explanation(dispatch.verdicts)
        raise Unimplemented(f"no implementation accepts {desc!r}:\n{reasons!r}")

    def primitive_descs(
        self,
        desc: OpDesc[PD],
        attr: Attr | None = None,
        *,
        hint: PrimitiveDesc[Any] | None = None,
        impl: str | None = None,
    ) -> Iterator[PD]:
        """One pd for each implementation that accepts, in dispatch order.

        The arguments are those of `primitive_desc`.
        """

        def chain(pd: PD | None) -> Iterator[PD]:
            while pd is not None:
                yield pd
                pd = pd.next_impl()

        return chain(Dispatch(self, desc, attr, hint).first(self._candidates(desc, impl)))

    def explain(
        self,
        desc: OpDesc[Any],
        attr: Attr | None = None,
        *,
        hint: PrimitiveDesc[Any] | None = None,
        impl: str | None = None,
    ) -> Explanation:
        """Every implementation, with its reason if it declines.

        The arguments are those of `primitive_desc`. Each item of the result has a `name`, whether
        it `accepted`, and a `reason`.
        """
        dispatch = Dispatch(self, desc, attr, hint)
        for entry in self._candidates(desc, impl):
            dispatch.offer(entry)
        return Explanation(dispatch.verdicts)

    def _candidates(self, desc: OpDesc[Any], impl: str | None) -> tuple[Entry, ...]:
        entries = registry.entries(type(desc))
        if impl is None:
            return entries
        if not isinstance(impl, str):
            raise InvalidArguments(f"impl: expected a name or a prefix, got {impl!r}")
        names = {entry: entry.cls.name_on(self) for entry in entries}
        named = tuple(entry for entry in entries if names[entry].lower() == impl.lower())
        named = named or tuple(e for e in entries if names[e].lower().startswith(impl.lower()))
        if not named:
            raise Unimplemented(
                f"impl: no implementation of {type(desc).__name__} is called {impl!r}; "
                f"this engine has {', '.join(names.values()) or 'none'}"
            )
        return named

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Engine) and self.__getstate__() == other.__getstate__()

    def __hash__(self) -> int:
        return hash(self.__getstate__())

    def __getstate__(self) -> tuple[str, int]:
        return self._isa, self._threads

    def __setstate__(self, state: tuple[str, int]) -> None:
        tier, threads = state
        Engine.__init__(self, max_isa=tier, threads=threads)  # the CPU may be another

    def __repr__(self) -> str:
        return f"Engine(isa={self._isa!r}, threads={self._threads})"
