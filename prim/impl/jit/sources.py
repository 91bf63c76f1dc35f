"""Fingerprints of the Python source that a kernel is made from."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def fingerprint(function: Callable[..., Any]) -> str | None:
    """A digest of prim and of the package that defines `function`; None if that cannot be had."""
    if function.__module__.startswith("prim."):  # its wrappers add nothing but prim's own source
        function = inspect.unwrap(function)
    digests = [_package_digest(name.partition(".")[0]) for name in ("prim", function.__module__)]
    if function.__closure__ or None in digests:
        return None
    code = function.__code__
    # The code that was imported counts too: its file may have been edited since.
    body = hashlib.sha256(repr(_essence(code)).encode()).hexdigest()
    defaults = function.__defaults__, function.__kwdefaults__
    return repr((digests, function.__module__, function.__qualname__, body, defaults))


def _essence(code: Any) -> Any:
    if not hasattr(code, "co_code"):
        return sorted(map(repr, code)) if isinstance(code, frozenset) else code
    return code.co_code, code.co_names, tuple(map(_essence, code.co_consts))


@functools.cache
def _package_digest(name: str) -> str | None:
    module = sys.modules.get(name)
    paths = [path for root in getattr(module, "__path__", ()) for path in Path(root).rglob("*.py")]
    if not paths and (file := getattr(module, "__file__", None)):
        # A lone module or script may draw on its neighbours.
        paths = list({Path(file), *Path(file).parent.glob("*.py")})
    digest = hashlib.sha256()
    try:
        for path in sorted(paths):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    except OSError:
        return None
    return digest.hexdigest() if paths else None
