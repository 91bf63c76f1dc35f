"""Offers a problem to implementations, one after another."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from prim.desc.attr import DEFAULT_ATTR, Attr
from prim.desc.errors import InvalidArguments, Unimplemented
from prim.desc.op_desc import OpDesc
from prim.desc.primitive_desc import (
    EngineLike,
    PrimitiveDesc,
    needed_support,
    state_of,
    without_cycle,
)
from prim.engine import log
from prim.engine.implementation import NativeImplementation
from prim.engine.registry import Entry
from prim.engine.runner import blame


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


class Dispatch:
    """One problem on one engine. `verdicts` gathers the answers of those who were asked."""

    def __init__(
        self,
        engine: EngineLike,
        desc: OpDesc[Any],
        attr: Attr | None = None,
        hint: PrimitiveDesc[Any] | None = None,
    ) -> None:
        if not isinstance(desc, OpDesc):
            raise InvalidArguments(f"desc: expected an op descriptor, got {desc!r}")
        if not isinstance(attr, Attr | None):
            raise InvalidArguments(f"attr: expected an Attr, got {attr!r}")
        self._engine = engine
        self._desc = desc
        self._new_pd = functools.partial(desc.pd_class, desc, attr or DEFAULT_ATTR, engine)
        self._unused: PrimitiveDesc[Any] | None = self._new_pd()
        if hint is not None:
            self._unused.check_hint(hint)
        self._needs = needed_support(self._unused)
        self.verdicts: list[Verdict] = []

    def first(self, entries: Sequence[Entry], successors: Sequence[Entry] = ()) -> Any:
        """The pd of the first entry that accepts, or None.

        Its `next_impl` goes on through `successors` if they are given, else through `entries`.
        """
        for entry in entries:
            if pd := self.offer(entry):
                listed = successors or entries
                later = listed[listed.index(entry) + 1 :]
                state_of(pd).find_next = functools.partial(self.first, later)
                if issubclass(entry.cls, NativeImplementation):
                    # Its plan can be large, and must not wait for the cycle collector.
                    return without_cycle(pd)
                return pd
        return None

    def lacking(self, entry: Entry) -> set[str]:
        """What this problem needs, and the entry's `supports` does not list."""
        lacking = self._needs - entry.supports
        if entry.cls.op is not type(self._desc):  # a family's takes any member's options
            lacking -= self._desc.options().keys()
        return lacking

    def offer(self, entry: Entry) -> Any:
        """The entry's pd, or None if it declines."""
        # Each gets a pd of its own, without the layouts and bookings of the one before.
        pd = self._unused or self._new_pd()
        self._unused = None
        state = state_of(pd)
        state.impl_name = entry.cls.name_on(self._engine)
        try:
            if lacking := self.lacking(entry):
                raise Unimplemented(f"does not support {', '.join(sorted(lacking))}")
            state.impl = entry.cls(pd)
        except Unimplemented as refusal:
            reason = str(refusal) or "no reason given"
            self.verdicts.append(Verdict(pd.impl_name, reason))
            if "dispatch" in log.events:
                log.line("create:dispatch", pd.info, " ".join(reason.split()))
            return None
        except Exception as error:
            blame(error, entry.cls)
            raise
        self.verdicts.append(Verdict(pd.impl_name, None))
        return pd
