"""Runs a benchmark part by part, and saves each part so that an interrupted run can go on."""

import hashlib
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

Record = dict[str, Any]
"""A measured case, or one line of a table."""

_MEASURED_CODE = "prim", "benchmarks", "examples"


class Part(NamedTuple):
    """A group of cases or a table, on one thread count."""

    name: str
    threads: int


def results_folder(root: Path, conditions: Any) -> Path:
    """A folder for the code under `root` and these `conditions` alone, so no run mixes two."""
    digest = hashlib.sha256(json.dumps(conditions, sort_keys=True).encode())
    for folder in _MEASURED_CODE:
        for path in sorted((root / folder).rglob("*.py")):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return root / ".benchmark-results" / digest.hexdigest()[:16]


def run_parts(
    parts: Sequence[Part], measure: Callable[[Part], Iterable[Record]], folder: Path | None
) -> Iterator[Record]:
    """Every part's records, in order. A part that is saved in `folder` is not measured again."""
    started = time.monotonic()
    for number, part in enumerate(parts, 1):
        minutes = (time.monotonic() - started) / 60
        progress = f"[{number}/{len(parts)}, {minutes:.1f} min] {part.name}, threads {part.threads}"
        path = folder / f"{part.name}-{part.threads}.json" if folder else None
        if path and path.exists():
            print(f"{progress}: saved earlier", file=sys.stderr)
            yield from json.loads(path.read_text())
            continue
        print(progress, file=sys.stderr)
        records = []
        for record in measure(part):
            records.append(record)
            yield record
        if path:
            _save(path, records)


def _save(path: Path, records: list[Record]) -> None:
    """An interruption leaves the whole file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(records))
    draft.replace(path)
