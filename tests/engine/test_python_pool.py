"""The standard thread pool, which stands in for Numba's workqueue layer."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle
import pytest
from helpers import assert_close, logits, run_code, wide
from numpy.testing import assert_array_equal

import prim
from prim.codegen.compiler import python_launcher
from prim.codegen.compiler.work import WORK_PER_THREAD
from prim.engine import pool
from prim.engine.python_pool import run_shares


@pytest.fixture
def launches(simd, monkeypatch):
    """Sends even small work to the pool, and lists the threads of each stage that shared it."""
    asked = []

    def listed(work, shares, threads):
        asked.extend([threads] * (threads > 1))
        return run_shares(work, shares, threads)

    monkeypatch.setattr(pool, "get_pool", lambda: pool.Pool("python", 3))
    monkeypatch.setitem(WORK_PER_THREAD, "python", WORK_PER_THREAD["omp"])
    monkeypatch.setattr(python_launcher, "run_shares", listed)
    prim.clear_caches()
    yield asked
    prim.clear_caches()


def test_a_program_of_several_stages(launches):
    x = logits((300, 500))
    labels = np.arange(300)
    expected = -oracle.log_softmax(x)[labels, labels].mean()
    assert_close(prim.cross_entropy(x, labels), expected)
    assert launches == [3]
    with pytest.raises(prim.InvalidArguments, match="labels"):
        prim.cross_entropy(x, labels + 201)


def test_a_number_out_of_range_runs_no_stage(launches):
    x = logits((300, 500))
    assert_close(prim.softmax(x, temperature=2.0), oracle.softmax(wide(x) / 2))
    with pytest.raises(prim.InvalidArguments, match="temperature"):
        prim.softmax(x, temperature=-2.0)
    assert launches == [3]


@pytest.mark.slow
def test_workers_that_wait_for_one_another_with_many_callers(launches):
    query, key, value, diff_dst = (logits((1, 400, 16), seed=seed) / 3 for seed in range(4))

    def gradients(threads):
        with prim.using(prim.Engine(threads=threads)):
            dst, logsumexp = prim.attention(query, key, value, return_logsumexp=True)
            return prim.attention_backward(query, key, value, dst, logsumexp, diff_dst)

    alone = gradients(1)
    weights = oracle.softmax(wide(query) @ wide(key).mT / 4)
    assert_close(alone[2], weights.mT @ wide(diff_dst), cancelling=1)
    with ThreadPoolExecutor(4) as callers:
        for shared in callers.map(gradients, [3, 7] * 4):
            assert_array_equal(shared, alone)
    assert len(launches) >= 16


def test_an_interrupted_caller_waits_for_its_helper():
    caller = threading.current_thread()
    both_started = threading.Barrier(2, timeout=60)
    finished = []

    def work(share):
        both_started.wait()
        if threading.current_thread() is caller:
            raise KeyboardInterrupt
        time.sleep(0.05)
        finished.append(share)

    with pytest.raises(KeyboardInterrupt):
        run_shares(work, 2, 2)
    assert len(finished) == 1


def test_a_thread_that_outlives_the_main_one():
    code = """
    import threading
    from prim.engine.python_pool import run_shares

    def late():
        threading.main_thread().join()
        print(sorted(run_shares(abs, 3, 2)))

    threading.Thread(target=late).start()
    """
    assert run_code(code).stdout == "[0, 1, 2]\n"
