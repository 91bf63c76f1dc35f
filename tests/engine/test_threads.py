"""Threads and forks, on each of Numba's threading layers. The scripts are in `scripts`."""

import functools
import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest
from helpers import run, slow

import prim
from prim.engine import openmp, threads

SCRIPTS = Path(__file__).parent / "scripts"
# A pip-installed TBB lies in the environment's lib folder, where the loader does not look.
LIBRARIES = os.pathsep.join(filter(None, [f"{sys.prefix}/lib", os.environ.get("LD_LIBRARY_PATH")]))

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
counts_threads = pytest.mark.skipif(
    not openmp.library or openmp.usable_cores() < 2, reason="counts OpenMP's threads on Linux"
)


def script(name, *arguments, **environment):
    return run(SCRIPTS / f"{name}.py", *arguments, **{"OMP_NUM_THREADS": 2} | environment).stdout


def settings_for(layer):
    return {"NUMBA_THREADING_LAYER": layer, "LD_LIBRARY_PATH": LIBRARIES, "PRIM_NUM_THREADS": 2}


@functools.cache
def is_installed(layer):
    code = "import numba; numba.get_num_threads()"
    return run("-c", code, check=False, **settings_for(layer)).returncode == 0


@pytest.fixture(params=["default"] + [slow(name) for name in ("omp", "tbb", "workqueue")])
def layer(request):
    if not is_installed(request.param):
        pytest.skip(f"the {request.param} threading layer is not installed")
    return settings_for(request.param)


@pytest.mark.everywhere
def test_many_threads_create_and_execute_at_once(layer):
    script("many_threads", **layer)


@needs_fork
@pytest.mark.everywhere
def test_forks_and_multiprocessing(layer, tmp_path):
    cold = {"PRIM_CACHE_DIR": tmp_path / "cache"} if "default" in layer.values() else {}
    script("forks", **layer, **cold)


def test_no_fork_can_come_in_the_middle_of_an_llvm_call(tmp_path):
    script("llvm_only_under_the_lock", PRIM_CACHE_DIR=tmp_path / "cache")


@needs_torch
@counts_threads
@pytest.mark.parametrize("parent_uses", ["prim", slow("torch prim numba")])
def test_a_child_can_use_pytorch_numba_and_prim(parent_uses):
    script("child_uses_other_libraries", *parent_uses.split())


@needs_torch
@counts_threads
@pytest.mark.slow
def test_a_first_import_in_a_child():
    script("first_import_in_a_child")


@needs_fork
def test_a_first_import_in_the_child_of_a_numba_user(layer):
    script("numba_starts_before_the_fork", **layer, NUMBA_NUM_THREADS=2)


@counts_threads
@pytest.mark.slow
def test_tbb_survives_a_fork_after_prim_has_started_it():
    if not is_installed("tbb"):
        pytest.skip("the tbb threading layer is not installed")
    assert run(SCRIPTS / "prange_after_a_fork.py", **settings_for("tbb")).stderr == ""


@counts_threads
@pytest.mark.slow
def test_openmp_is_left_unloaded_where_it_may_clash():
    script("as_on_macos")


@pytest.mark.slow
def test_prim_beside_a_prange_on_workqueue():
    script("beside_workqueue", **settings_for("workqueue"), NUMBA_NUM_THREADS=2)


@needs_torch
@pytest.mark.parametrize("first", ["torch", "prim"])
@pytest.mark.slow
def test_pytorch_keeps_its_thread_count(layer, first):
    script("pytorch_keeps_its_count", first, **layer, OMP_NUM_THREADS=1)


@counts_threads
@pytest.mark.parametrize(
    ("settings", "count"),
    [({}, 2), ({"NUMBA_NUM_THREADS": 1, "PRIM_NUM_THREADS": 2}, 1), ({"OMP_THREAD_LIMIT": 1}, 1)],
)
def test_the_engine_says_how_many_threads_large_work_uses(settings, count):
    assert script("threads_used", **settings) == f"{count} 1 {count}\n"


@needs_torch
@counts_threads
def test_threads_that_are_bound_to_cores():
    assert script("threads_used", "torch", OMP_PROC_BIND="close", PRIM_NUM_THREADS=2) == "2 1 2\n"


@counts_threads
def test_limits_that_are_set_at_run_time():
    script("run_time_limits", NUMBA_NUM_THREADS=2)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/pod/app", {"pod/cpu.max": "50000 100000", "pod/app/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/host", {"cpu,cpuacct/cpu.cfs_quota_us": "300000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 8),
    ],
)
def test_a_cpu_quota(monkeypatch, tmp_path, membership, files, expected):
    files = files | {"self": membership, "cpu,cpuacct/cpu.cfs_period_us": "100000"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "_MEMBERSHIPS", tmp_path / "self")
    monkeypatch.setattr(threads, "_CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "_quotas", threads._quotas.__wrapped__)
    monkeypatch.setattr(threads, "run_time_limit", lambda: 0)
    monkeypatch.setattr(openmp, "usable_cores", lambda: 8)
    assert prim.Engine().threads == expected


def test_info_says_what_to_install_without_openmp():
    info = run("-m", "prim", "info", "--json", NUMBA_THREADING_LAYER="workqueue").stdout
    assert "2,000,000 elements" in json.loads(info)["threading_advice"]
    assert "libgomp1" in json.loads(info)["threading_advice"]


@counts_threads
def test_late_threads_are_left_alone_for_a_while():
    script("quiet_pool")


def test_kernels_release_the_gil():
    script("releases_the_gil")
