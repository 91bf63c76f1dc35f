"""`prim info`."""

import argparse
import contextlib
import platform
import re
import sys
from pathlib import Path
from typing import Any

from prim import __version__
from prim.codegen.compiler import disk
from prim.codegen.compiler.work import WORK_PER_THREAD
from prim.engine import isa, pool, registry
from prim.engine.engine import Engine


def _cpu() -> str:
    model = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            model = found[1]
    return f"{model} ({isa.host()[0]})"


def _threading_advice(threads: pool.Pool | None) -> str | None:
    if threads is None or threads.layer == "omp":
        return None
    least = 2 * WORK_PER_THREAD[threads.layer]
    cure = "NUMBA_THREADING_LAYER=omp chooses it, if no other library brings a second libomp"
    if sys.platform == "linux":
        cure = (
            "install libgomp (apt install libgomp1, dnf install libgomp) "
            "and leave NUMBA_THREADING_LAYER unset"
        )
    return f"without OpenMP, work under about {least:,} elements stays on one thread; {cure}"


def run(engine: Engine, _: argparse.Namespace) -> tuple[Any, str]:
    folder = disk.cache_folder()
    threads = pool.get_pool()
    sizes = [status.st_size for _, status in disk.files()]
    ops: dict[str, list[dict[str, Any]]] = {}
    for cls in registry.implementations():
        entry = {"name": cls.name_on(engine), "priority": cls.priority}
        ops.setdefault(cls.op.__name__, []).append(entry)
    data: dict[str, Any] = {
        "version": __version__,
        "cpu": _cpu(),
        "tier": engine.isa,
        "available_tiers": isa.available_tiers(),
        "refused_tiers": isa.refused_tiers(),
        "threads": engine.threads,
        "threading_layer": threads.layer if threads else "none",
        "threading_advice": _threading_advice(threads),
        "cache_folder": str(folder),
        "cache_trusted": not folder.exists() or disk.is_private(folder.stat()),
        "cache_files": len(sizes),
        "cache_bytes": sum(sizes),
        "implementations": ops,
    }
    cache = f"{len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB"
    if not data["cache_trusted"]:
        cache = "not used: another user can write to it"
    lines = [
        f"prim {__version__}",
        f"CPU:           {data['cpu']}",
        f"tier:          {engine.isa} (available: {', '.join(data['available_tiers'])})",
        *[f"               not {tier}: {why}" for tier, why in data["refused_tiers"].items()],
        f"threads:       {engine.threads} (threading layer: {data['threading_layer']})",
        *([f"               {data['threading_advice']}"] if data["threading_advice"] else []),
        f"cache folder:  {folder} ({cache})",
        "implementations:",
    ]
    for op, entries in ops.items():
        listed = ", ".join(f"{entry['name']} ({entry['priority']})" for entry in entries)
        lines.append(f"  {op:<20} {listed}")
    return data, "\n".join(lines)
