"""Threads and forks, on each of Numba's threading layers. Each test is a process of its own."""

import functools
import importlib.util
import os
import sys

import pytest
from helpers import PRELUDE, run, run_code

# A pip-installed TBB lies in the environment's lib folder, where the loader does not look.
LIBRARIES = os.pathsep.join(filter(None, [f"{sys.prefix}/lib", os.environ.get("LD_LIBRARY_PATH")]))
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
BIG = "(2100, 1000)"  # enough work for the threads of every layer


def settings(layer):
    return {"NUMBA_THREADING_LAYER": layer, "LD_LIBRARY_PATH": LIBRARIES, "PRIM_NUM_THREADS": 2}


@functools.cache
def is_installed(layer):
    return (
        run(
            "-c", "import numba; numba.get_num_threads()", check=False, **settings(layer)
        ).returncode
        == 0
    )


@pytest.fixture(params=["default", "omp", "tbb", "workqueue"])
def layer(request):
    if not is_installed(request.param):
        pytest.skip(f"the {request.param} threading layer is not installed")
    return settings(request.param)


def test_many_threads_create_and_execute_at_once(layer):
    code = f"""
        import concurrent.futures, multiprocessing, os
        from prim.engine import pool
        def job(number):
            with prim.using(prim.Engine(threads=(2, 10**6)[number % 2])):
                return check({BIG} if number % 4 < 2 else (number, 10 + number))
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            assert all(name.startswith("simd") for name in threads.map(job, range(24)))
        assert os.environ["NUMBA_THREADING_LAYER"] in ("default", pool.get_pool().layer)
        assert multiprocessing.get_start_method(allow_none=True) is None
        x, results = np.random.default_rng(0).normal(0, 3, {BIG}).astype("f"), set()
        for count in range(1, 8):
            with prim.using(prim.Engine(threads=count)):
                results.add(prim.softmax(x).tobytes() + prim.softmax(x, None).tobytes())
        assert len(results) == 1
    """
    run_code(code, **layer)


@needs_fork
def test_forks_and_multiprocessing(layer, tmp_path):
    (tmp_path / "script.py").write_text(f"""{PRELUDE}
import multiprocessing, os, threading
def in_child():
    if (pid := os.fork()) == 0:
        try:
            check({BIG})
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
if __name__ == "__main__":
    compiler = threading.Thread(target=check, args=[{BIG}])
    compiler.start()
    for _ in range(3):  # during the imports and the compilations
        compiler.join(0.05)
        in_child()
    compiler.join()
    in_child()  # after use
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply(check, [{BIG}]).startswith("simd")
    check({BIG})
""")
    cold = {"PRIM_CACHE_DIR": tmp_path / "cache"} if "default" in layer.values() else {}
    run(tmp_path / "script.py", **layer, **cold)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
@pytest.mark.parametrize("first", ["torch", "prim"])
def test_pytorch_keeps_its_thread_count(layer, first):
    code = f"""
        if {first == "prim"}:
            check({BIG})
        import torch
        assert torch.get_num_threads() == 1
        check({BIG})
        assert torch.get_num_threads() == 1 and torch.ones(10**6).sum() == 10**6
    """
    run_code(code, **layer, OMP_NUM_THREADS=1)


@needs_fork
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
def test_a_first_import_in_a_child_of_a_threaded_parent():
    code = f"""
import os, torch
torch.set_num_threads(2), torch.ones(10**6).sum()
if (pid := os.fork()) == 0:
    exec({PRELUDE!r})
    check({BIG})
    os._exit(0)
assert os.waitpid(pid, 0)[1] == 0
"""
    run("-c", code)


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="counts Linux threads")
def test_only_large_work_starts_threads():
    code = f"""
        import os
        count = lambda: len(os.listdir("/proc/self/task"))
        check((4, 10))
        before = count()
        check((8, 100))
        small = count()
        check({BIG})
        print(small - before, count() > small)
    """
    assert run_code(code, PRIM_NUM_THREADS=2, OPENBLAS_NUM_THREADS=1).stdout == "0 True\n"


def test_kernels_release_the_gil():
    code = """
        import sys, threading
        sys.setswitchinterval(1000)  # so the other thread runs only if this one lets go
        md, gate, ran = prim.MemoryDesc((2000, 1000), "f32"), threading.Lock(), []
        pd = prim.Engine(threads=1).primitive_desc(prim.SoftmaxForward(md))
        context = prim.Primitive(pd).bind(src=prim.Memory(md), dst=prim.Memory(md))
        gate.acquire()
        threading.Thread(target=lambda: ran.append(gate.acquire())).start()
        gate.release()
        for _ in range(50):
            context.execute()
        print(ran)
    """
    assert run_code(code).stdout == "[True]\n"
