"""Turns the switch on and off, and counts the calls."""

import collections
import threading
from collections.abc import Callable
from typing import Self

from prim.interop.torch.switch import overrides
from prim.interop.torch.switch.reasons import Reason


class Served:
    """What `accelerate` returns. Printed, it also lists the calls left to PyTorch, by reason."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str, Reason | None], int] = collections.defaultdict(int)

    @property
    def counts(self) -> dict[str, int]:
        """The calls that prim has served, for each of the five ops."""
        return {name: self._calls.get((name, None), 0) for name in overrides.OVERRIDES}

    def restore(self) -> None:
        """Stop counting. PyTorch is as before once every `accelerate` has been restored."""
        _switch.leave(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.restore()

    def __repr__(self) -> str:
        served = [f"  {name}: {count}" for name, count in self.counts.items() if count]
        left = [
            f"  {name}: {count} ({reason})"
            for (name, reason), count in self._calls.copy().items()
            if reason
        ]
        lines = ["prim served:", *served] if served else ["prim served no calls"]
        return "\n".join([*lines, "left to PyTorch:", *sorted(left)] if left else lines)


class _Switch:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users: tuple[Served, ...] = ()
        self._remove: Callable[[], None] = lambda: None

    def enter(self, served: Served) -> None:
        with self._lock:
            if not self._users:
                self._remove = overrides.install(self._count)
            self._users += (served,)

    def leave(self, served: Served) -> None:
        with self._lock:
            if self._users == (served,):
                self._remove()
            self._users = tuple(each for each in self._users if each is not served)

    def _count(self, name: str, reason: Reason | None) -> None:
        for served in self._users:
            served._calls[name, reason] += 1


_switch = _Switch()


def accelerate() -> Served:
    """Make prim serve PyTorch's own attention, softmax, log_softmax, logsumexp and cross_entropy.

        with prim.interop.torch.accelerate() as served:  # or call served.restore() later
            model(x)
        print(served)

    It holds for CPU tensors in every thread, and may be nested. A call that prim cannot take, or
    would make slower, goes to PyTorch. Types, strides, errors and special values stay PyTorch's.
    """
    served = Served()
    _switch.enter(served)
    return served
