"""Kernels: traced, compiled and cached once for each tier and set of options."""

import enum
import functools
import hashlib
import json
import re
import uuid
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from prim.codegen.compiler import disk, sources, target
from prim.codegen.compiler.frame import kernel_frame
from prim.desc import checks
from prim.desc.errors import InvalidArguments, Unimplemented
from prim.desc.locks import setup_lock
from prim.engine import cache, environment, isa
from prim.engine.tiers import TIERS


class CompiledKernel:
    """Machine code that is ready for `parallel`."""

    def __init__(self, address: int, parameters: dict[str, str], array_count: int) -> None:
        self.address = address
        self.array_count = array_count
        self.parameters = parameters
        """The names of its run-time values, in order, each with its kind."""


class Kernel:
    """A function of a `Frame` and of compile-time options. Use it as a decorator.

    `body` runs once for each variant, and emits its code. `compile` gives the machine code.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._fingerprint = sources.fingerprint(body)
        self._compiled: dict[str, CompiledKernel] = {}
        self.__doc__ = body.__doc__

    def compile(self, tier: str, *options: Any) -> CompiledKernel:
        """The kernel for a tier. Options are strings, numbers, None, enums or tuples of those."""
        key = _spelling((tier, options))
        if key in self._compiled:
            return self._compiled[key]
        if environment.jit_disabled():
            raise Unimplemented("NUMBA_DISABLE_JIT is set")
        tier = checks.choice("tier", tier, isa.available_tiers())
        with setup_lock:
            if key not in self._compiled:
                # The options' classes may have methods that the body calls.
                of_options = sources.imports_digest(re.findall(r"prim(?:\.[a-z]\w*)+", key))
                identity = self._fingerprint and f"{self._fingerprint}{of_options}{key}"
                address, facts = load_or_compile(
                    identity, tier, lambda symbol: self._trace(symbol, tier, options)
                )
                self._compiled[key] = CompiledKernel(address, *facts)
            return self._compiled[key]

    def assembly(self, tier: str, *options: Any) -> str:
        """The assembly text, also for a tier that this CPU lacks, of either family."""
        with setup_lock:
            tier = checks.choice("tier", tier, TIERS)
            return target.assembly(self._trace("kernel", tier, options)[0], tier)

    def _trace(self, symbol: str, tier: str, options: tuple[Any, ...]) -> tuple[str, Any]:
        module = ir.Module()
        with kernel_frame(module, symbol, tier) as frame:
            self._body(frame, *options)
        if not all(block.is_terminated for block in module.get_global(symbol).blocks):
            raise TypeError("a kernel must not leave a loop() by break or return")
        return str(module), (frame._parameters, frame._array_count)


@functools.cache
def load_function(trace: Callable[[str], tuple[str, Any]]) -> int:
    """The address of a function that is the same on every tier."""
    with setup_lock:
        address, _ = load_or_compile(sources.fingerprint(trace), "portable", trace)
    return address


def load_or_compile(
    identity: str | None, tier: str, trace: Callable[[str], tuple[str, Any]]
) -> tuple[int, Any]:
    """The address of a function, and the facts that `trace(symbol)` gave beside its IR.

    Without an identity the disk cache is left out.
    """
    described = repr((identity or uuid.uuid4(), target.signature(tier)))
    key = hashlib.sha256(described.encode()).hexdigest()[:32]
    symbol = f"prim_{key}"
    if payload := identity and disk.load(key):
        cache.counts.kernels_loaded += 1
    else:
        source, facts = trace(symbol)
        payload = json.dumps(facts).encode() + b"\n" + target.object_code(source, tier)
        cache.counts.kernels_compiled += 1
        if identity:
            disk.save(key, payload)
    header, _, code = payload.partition(b"\n")
    return target.load(code, symbol), json.loads(header)


def _spelling(option: Any) -> str:
    """Text that tells all options apart, even those that are equal, as True and 1 are."""
    kind = type(option)
    if kind in (str, int, bool, float) or option is None:
        return repr(option)
    if isinstance(option, tuple):
        text = ",".join([_spelling(member) for member in option])
    elif isinstance(option, str | int | float | enum.Enum):
        text = repr(option)
    else:
        raise InvalidArguments(
            f"options: expected strings, numbers, None, enums or tuples of those, got {option!r}"
        )
    return f"{kind.__module__}.{kind.__qualname__}({text})"
