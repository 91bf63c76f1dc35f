import sys
from unittest import mock

from common import check, in_forked_child, threads_started_by

from prim.engine import pool


def check_with_a_helper():
    assert threads_started_by(check) == 1


check((4, 10))
import numba  # noqa: E402, F401

with mock.patch.object(sys, "platform", "darwin"):
    assert pool.get_pool().layer == "python"
check_with_a_helper()
in_forked_child(check_with_a_helper)
assert not {"numba.np.ufunc.omppool", "numba.np.ufunc.workqueue"} & sys.modules.keys()
