"""What the scripts share. Each is run by a test, in a process of its own."""

import os
import signal
import traceback

import numpy as np
import numpy.random
import numpy.testing

BIG = (2100, 1000)  # enough work for the threads of every layer


def check(shape=BIG):
    """Verify a softmax, and name its implementation."""
    import prim

    x = np.random.default_rng(0).normal(0, 3, shape).astype(np.float32)
    e = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(prim.softmax(x), e / e.sum(-1, keepdims=True), 3e-6)
    return prim.Engine().primitive_desc(prim.SoftmaxForward(prim.MemoryDesc.of(x))).impl_name


def count_threads():
    return len(os.listdir("/proc/self/task"))


def threads_started_by(action):
    before = count_threads()
    action()
    return count_threads() - before


def in_forked_child(action):
    child = os.fork()
    if child == 0:
        signal.alarm(300)  # a hang must not outlive the test
        try:
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
