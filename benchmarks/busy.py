"""What threads cost when other processes have the cores."""

import multiprocessing
import statistics
import time
from collections.abc import Iterator
from typing import Any

import prim
from benchmarks.problem import Shape, normal
from benchmarks.report import microseconds

_SECONDS = 1.0


def _mean_call_seconds(shape: Shape, threads: int, barrier: Any) -> float:
    x = normal(shape, "f32")
    with prim.using(prim.Engine(threads=threads)):
        prim.softmax(x)
        barrier.wait()
        start = time.perf_counter()
        calls = 0
        while (elapsed := time.perf_counter() - start) < _SECONDS:
            prim.softmax(x)
            calls += 1
    return elapsed / calls


def lines() -> Iterator[tuple[str, str]]:
    cores = prim.Engine().threads
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(cores) as processes:
        barrier = manager.Barrier(cores)
        for shape in ((32, 1000), (512, 1000)):
            seconds: dict[int, list[float]] = {1: [], cores: []}
            for threads in (1, cores) * 3:
                jobs = [(shape, threads, barrier)] * cores
                seconds[threads].append(max(processes.starmap(_mean_call_seconds, jobs, 1)))
            alone, shared = (statistics.median(seconds[threads]) for threads in (1, cores))
            yield (
                f"{cores} processes of {cores} threads, softmax on {shape[0]}x{shape[1]}",
                f"{microseconds(shared)} us (of one thread: {microseconds(alone)} us; "
                f"{shared / alone:.2f} times)",
            )
