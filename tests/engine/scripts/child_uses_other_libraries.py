"""The arguments are the libraries that the parent uses, in order."""

import sys

import numpy as np
from common import check, in_forked_child, threads_started_by


def use_torch():
    import torch

    assert torch.ones(1 << 20).exp().sum() > 2e6


def use_numba():
    import numba

    @numba.njit(parallel=True)
    def total(x):
        found = 0.0
        for index in numba.prange(len(x)):
            found += x[index]
        return found

    assert total(np.ones(1000)) == 1000


def child():
    import prim

    check((2, 10))
    assert prim.Engine().threads == 2
    assert threads_started_by(check) == 1
    use_torch()
    use_numba()
    in_forked_child(use_torch)


for name in sys.argv[1:]:
    {"prim": check, "torch": use_torch, "numba": use_numba}[name]()
in_forked_child(child)
check()
