import sys
from unittest import mock

from common import check, in_forked_child, threads_started_by

from prim.engine import pool

check((4, 10))
import numba  # noqa: E402


def start_pool():
    with mock.patch.object(sys, "platform", "darwin"):
        assert pool.get_pool().layer == "workqueue"


assert threads_started_by(start_pool) == numba.config.NUMBA_NUM_THREADS
check()
in_forked_child(check)
assert "numba.np.ufunc.omppool" not in sys.modules
