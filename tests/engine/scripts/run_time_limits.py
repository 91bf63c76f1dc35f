import threading

import numba
import threadpoolctl
from common import check, threads_started_by

import prim


def threads_of_a_new_caller(limit):
    """OpenMP starts a team for each thread that calls it, so a new one shows what is used."""
    counts = []

    def call():
        limit()
        counts.extend([prim.Engine().threads, 1 + threads_started_by(check)])
        done.set()
        threading.Event().wait()  # ending it would end its team, and disturb the next count

    done = threading.Event()
    threading.Thread(target=call, daemon=True).start()
    assert done.wait(60)
    return counts


check((4, 10))
with threadpoolctl.threadpool_limits(1):  # before prim has started any thread
    assert prim.Engine().threads == 1
    assert threads_started_by(check) == 0
assert threads_started_by(check) == 1

assert threads_of_a_new_caller(lambda: threadpoolctl.threadpool_limits(1)) == [1, 1]
assert threads_of_a_new_caller(lambda: numba.set_num_threads(1)) == [1, 1]
assert threads_of_a_new_caller(lambda: None) == [2, 2]

numba.set_num_threads(1)
with prim.using(prim.Engine(threads=2)):
    check()
assert numba.get_num_threads() == 1
