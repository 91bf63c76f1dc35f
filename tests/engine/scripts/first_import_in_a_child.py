import multiprocessing

from common import check, in_forked_child, threads_started_by


def threads_said_and_started():
    import torch  # noqa: F401

    import prim

    check((2, 10))
    return prim.Engine().threads, 1 + threads_started_by(check)


def child_of_a_threaded_parent():
    assert threads_said_and_started() == (1, 1)


if __name__ == "__main__":
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        assert pool.apply(threads_said_and_started) == (2, 2)

    import torch

    torch.ones(10**6).sum()
    in_forked_child(child_of_a_threaded_parent)
