"""The disk cache: one checksummed file per kernel. Any trouble with it only costs a compilation."""

import contextlib
import hashlib
import os
import re
import stat
import uuid
from pathlib import Path

from prim.engine import environment

MAX_BYTES = 64 << 20
_TRIMS_PER_FILL = 64
_OURS = re.compile(r"[0-9a-f]{32}\.(kernel|draft)")
_READ = os.O_RDONLY | sum(getattr(os, f, 0) for f in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))


def cache_folder() -> Path:
    default = os.path.join(environment.text("XDG_CACHE_HOME") or "~/.cache", "prim")
    return Path(os.path.expanduser(environment.text("PRIM_CACHE_DIR") or default))


def is_private(status: os.stat_result) -> bool:
    """Whether only this user (or root) can write it. The files are executable code.

    On Windows nothing is checked: the mode says nothing there, and access lists are not read.
    """
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def load(key: str) -> bytes | None:
    folder = cache_folder()
    path = folder / f"{key}.kernel"
    with contextlib.suppress(OSError):
        if not is_private(folder.stat()):
            return None
        with open(path, "rb", opener=lambda name, _: os.open(name, _READ)) as file:
            status = os.fstat(file.fileno())  # of the open file, which nobody can swap any more
            if not (stat.S_ISREG(status.st_mode) and is_private(status)):
                return None
            checksum = file.read(32)
            payload = file.read(min(status.st_size, MAX_BYTES))  # it allocates what it is asked for
        if checksum == _checksum(key, payload):
            with contextlib.suppress(OSError):
                os.utime(path)  # eviction goes by last use
            return payload
    return None


def save(key: str, payload: bytes) -> None:
    folder = cache_folder()
    draft = folder / f"{uuid.uuid4().hex}.draft"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not is_private(folder.stat()):
            return
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_checksum(key, payload) + payload)
        draft.replace(folder / f"{key}.kernel")
    except OSError:
        _remove(draft)
        return
    # Listing a full folder takes longer than compiling. The key is as good as a random number, so
    # on average this trims once for each 64th of the limit that is written, by whichever process.
    if int(key, 16) % (MAX_BYTES // _TRIMS_PER_FILL) < len(payload):
        trim(MAX_BYTES)


def files() -> list[tuple[Path, os.stat_result]]:
    """The cache's own files, most recently used first. The folder may hold others."""
    found = []
    with contextlib.suppress(OSError), os.scandir(cache_folder()) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if _OURS.fullmatch(entry.name):
                    found.append((Path(entry.path), entry.stat(follow_symlinks=False)))
    return sorted(found, key=lambda file: -file[1].st_mtime)


def trim(max_bytes: int) -> None:
    for path, status in files():
        max_bytes -= max(status.st_size, 1)
        if max_bytes < 0:
            _remove(path)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
