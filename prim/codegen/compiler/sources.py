"""Fingerprints of the Python source that a kernel is made from."""

import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

_ROOT = Path(__file__).parents[3]
_IMPORT = re.compile(r"^ *(?:from (prim[\w.]*) import (\([^)]*\)|.*)|import (prim[\w.]*))", re.M)


def fingerprint(function: Callable[..., Any]) -> str | None:
    """A digest of all the source that `function` can run; None if that cannot be had.

    For a built-in that is its module and whatever that imports. For a plugin it is the plugin's
    whole package and the whole of prim.
    """
    function = inspect.unwrap(function, stop=_is_a_plugins)  # the digests cover prim's wrappers
    if function.__module__.startswith("prim."):
        digests = [imports_digest([function.__module__, "prim.codegen.compiler.kernel"])]
    else:
        digests = [
            _package_digest(each.partition(".")[0]) for each in ("prim", function.__module__)
        ]
    if function.__closure__ or None in digests:
        return None
    code = function.__code__
    # The code that was imported counts too: its file may have been edited since.
    body = hashlib.sha256(repr(_essence(code)).encode()).hexdigest()
    defaults = function.__defaults__, function.__kwdefaults__
    return repr((digests, function.__module__, function.__qualname__, body, defaults))


def _is_a_plugins(wrapper: Any) -> bool:
    """By where its code is, since it has taken the `__module__` of what it wraps."""
    module = getattr(wrapper, "__globals__", {}).get("__name__", wrapper.__module__)
    return not module.startswith("prim.")


def imports_digest(names: Iterable[str]) -> str | None:
    """A digest of these modules of prim, and of those that they import, however indirectly."""
    digests = {}
    pending = list(names)
    while pending:
        name = pending.pop()
        if name not in digests and (source := _source(name)):
            digests[name] = source.digest
            pending += source.imports
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest() if digests else None


class _Source(NamedTuple):
    digest: str
    imports: list[str]
    """Dotted names, of which some are modules."""


@functools.cache
def _source(name: str) -> _Source | None:
    """None for a name that is not a module. prim's packages hold no code that a kernel runs."""
    try:
        text = _ROOT.joinpath(*name.split(".")).with_suffix(".py").read_text("utf-8")
    except OSError:
        return None
    imports = []
    for package, members, module in _IMPORT.findall(text):
        imports.append(package or module)
        imports += [f"{package}.{member}" for member in re.findall(r"\b[a-z]\w*", members)]
    return _Source(hashlib.sha256(text.encode()).hexdigest(), imports)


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
