"""The engine: a tier, a thread count, and dispatch over the registered implementations."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from prim.desc import checks
from prim.desc.attr import DEFAULT_ATTR, Attr
from prim.desc.errors import InvalidArguments, Unimplemented
from prim.desc.op_desc import OpDesc
from prim.desc.primitive_desc import PrimitiveDesc
from prim.engine import cache, environment, isa, log, registry
from prim.engine.implementation import blame
from prim.engine.registry import Entry

PD = TypeVar("PD", bound=PrimitiveDesc[Any])


class Verdict(NamedTuple):
    """One implementation's answer to a problem. `reason` is None if it accepts."""

    name: str
    reason: str | None

    @property
    def accepted(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        return f"{self.name}: " + ("accepts" if self.accepted else f"declines: {self.reason}")


class Explanation(tuple[Verdict, ...]):
    """Every implementation's verdict, in dispatch order."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no implementation is registered"


class Engine:
    """The CPU as prim may use it: the best tier up to `max_isa`, and `threads` threads."""

    __slots__ = ("_isa", "_threads")

    def __init__(
        self, kind: str = "cpu", *, max_isa: str | None = None, threads: int | None = None
    ) -> None:
        checks.choice("kind", kind, ("cpu",))
        if threads is None:
            threads = environment.default_threads()
        self._threads = checks.integer("threads", threads)
        if self._threads < 1:
            raise InvalidArguments(f"threads: expected 1 or more, got {threads}")
        self._isa = isa.best_tier(max_isa)
        cache.configure()
        log.configure()

    @property
    def kind(self) -> str:
        return "cpu"

    @property
    def isa(self) -> str:
        return self._isa

    @property
    def threads(self) -> int:
        return self._threads

    def primitive_desc(
        self,
        desc: OpDesc[PD],
        attr: Attr | None = None,
        *,
        hint: PrimitiveDesc[Any] | None = None,
        impl: str | None = None,
    ) -> PD:
        """The pd of the first implementation that accepts. `impl` is a name or a prefix."""
        pd = self._blank_pd(desc, attr, hint)
        declined: list[Verdict] = []
        if found := self._first_acceptor(pd, self._candidates(desc, impl), declined):
            if impl is not None:  # next_impl goes on down the whole list
                entries = registry.entries(type(desc))
                found._later_impls = entries[
                    [e.cls for e in entries].index(type(found._impl)) + 1 :
                ]
            return found
        raise Unimplemented(f"no implementation accepts {desc!r}:\n{Explanation(declined)!r}")

    def primitive_descs(
        self,
        desc: OpDesc[PD],
        attr: Attr | None = None,
        *,
        hint: PrimitiveDesc[Any] | None = None,
        impl: str | None = None,
    ) -> Iterator[PD]:
        """One pd for each implementation that accepts, in dispatch order."""

        def chain(pd: PD | None) -> Iterator[PD]:
            while pd is not None:
                yield pd
                pd = pd.next_impl()

        blank = self._blank_pd(desc, attr, hint)
        return chain(self._first_acceptor(blank, self._candidates(desc, impl), []))

    def explain(
        self,
        desc: OpDesc[Any],
        attr: Attr | None = None,
        *,
        hint: PrimitiveDesc[Any] | None = None,
        impl: str | None = None,
    ) -> Explanation:
        """Every implementation, with its reason if it declines."""
        self._blank_pd(desc, attr, hint)
        verdicts: list[Verdict] = []
        for entry in self._candidates(desc, impl):
            if pd := self._first_acceptor(self._blank_pd(desc, attr), (entry,), verdicts):
                verdicts.append(Verdict(pd.impl_name, None))
        return Explanation(verdicts)

    def _blank_pd(self, desc: OpDesc[PD], attr: Attr | None, hint: Any = None) -> PD:
        if not isinstance(desc, OpDesc):
            raise InvalidArguments(f"desc: expected an op descriptor, got {desc!r}")
        if attr is None:
            attr = DEFAULT_ATTR
        elif not isinstance(attr, Attr):
            raise InvalidArguments(f"attr: expected an Attr, got {attr!r}")
        pd: Any = desc.pd_class(desc, attr, self)
        if hint is not None:
            pd.check_hint(hint)
        return pd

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

    def _first_acceptor(
        self, pd: PD, entries: tuple[Entry, ...], declined: list[Verdict]
    ) -> PD | None:
        """Offer the blank `pd` to each entry in turn, noting in `declined` those that refuse."""
        needs = pd._needs()
        for position, (cls, supports) in enumerate(entries):
            pd._impl_name = cls.name_on(self)
            try:
                if not needs <= supports:
                    raise Unimplemented(f"does not support {', '.join(sorted(needs - supports))}")
                pd._impl = cls(pd)
            except Unimplemented as refusal:
                reason = str(refusal) or "no reason given"
                declined.append(Verdict(pd.impl_name, reason))
                if "dispatch" in log.events:
                    log.line("create:dispatch", pd.info, " ".join(reason.split()))
                pd = self._blank_pd(pd.op_desc, pd.attr)  # without its layouts and bookings
            except Exception as error:
                blame(error, cls)
                raise
            else:
                pd._later_impls = entries[position + 1 :]
                return pd
        return None

    def _next_primitive_desc(self, pd: PD) -> PD | None:
        return self._first_acceptor(self._blank_pd(pd.op_desc, pd.attr), pd._later_impls, [])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Engine) and self.__getstate__() == other.__getstate__()

    def __hash__(self) -> int:
        return hash(self.__getstate__())

    def __getstate__(self) -> tuple[str, int]:
        return self._isa, self._threads

    def __setstate__(self, state: tuple[str, int]) -> None:
        Engine.__init__(self, max_isa=state[0], threads=state[1])  # the CPU may be another

    def __repr__(self) -> str:
        return f"Engine(isa={self._isa!r}, threads={self._threads})"
