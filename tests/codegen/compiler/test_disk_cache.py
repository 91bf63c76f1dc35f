import concurrent.futures
import errno
import os
import random
import re
import shutil
import tracemalloc

import numpy as np
import pytest
from helpers import run, run_code

import prim
from prim.codegen.compiler import disk, launcher, target
from prim.engine import isa
from prim.kernel import Kernel, parallel


def write_number(frame, number):
    frame.array(0, "s64", frame.vector())[0] = number


@pytest.fixture
def folder(tmp_path, monkeypatch):
    fetch(0)  # the launcher is loaded once per process; keep it out of the counts
    monkeypatch.setenv("PRIM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(number):
    """Get a kernel as a new process would, check it, and say where it came from."""
    before, out = prim.cache_info().kernels_loaded, np.zeros(1, np.int64)
    compiled = Kernel(write_number).compile("portable", number)
    source = "disk" if prim.cache_info().kernels_loaded > before else "compiler"
    parallel(compiled, 1, threads=1, work=0)(out)
    assert out[0] == number
    return source


@pytest.mark.everywhere
def test_a_kernel_is_compiled_once(folder):
    assert [fetch(n) for n in (1, 2, 1, 2)] == ["compiler", "compiler", "disk", "disk"]
    (folder / "notes.txt").write_text("not ours")
    prim.clear_caches(disk=True)
    assert os.listdir(folder) == ["notes.txt"]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:20], lambda b: b[:-1], lambda b: b[:99] + b"x" + b[100:]]
)
def test_a_damaged_file_is_replaced(folder, damage):
    fetch(1)
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [fetch(1), fetch(1)] == ["compiler", "disk"]


def test_loading_takes_no_more_memory_than_the_file(folder):
    disk.save("0" * 32, b"code")
    tracemalloc.start()
    payload = disk.load("0" * 32)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert payload == b"code"
    assert peak < 2**20


def test_a_file_under_another_name_is_not_loaded(folder):
    fetch(1), fetch(2)
    first, second = folder.iterdir()
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(contents)
    assert [fetch(1), fetch(2)] == ["compiler"] * 2


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("what", ["folder", "file"])
@pytest.mark.parametrize("how", ["group", "world", "owner"])
def test_what_another_user_can_write_is_not_loaded(folder, what, how):
    fetch(1)
    path = folder if what == "folder" else next(folder.iterdir())
    if how != "owner":
        path.chmod(0o770 if how == "group" else 0o707)
    elif os.geteuid() == 0:
        os.chown(path, 12345, -1)
    else:
        pytest.skip("only root can give a file away")
    assert fetch(1) == "compiler"


def test_an_unusable_folder(folder):
    folder.write_text("a file is in the way")
    assert [fetch(1), fetch(1)] == ["compiler"] * 2


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(disk, "_checksum", full)  # it is called with the draft open
    assert fetch(1) == "compiler"
    assert os.listdir(folder) == []


def test_another_cpu_or_compiler_does_not_share_files(folder, monkeypatch):
    fetch(1)
    monkeypatch.setattr(target.llvmlite, "__version__", "99")
    assert fetch(1) == "compiler"
    monkeypatch.setattr(isa, "host", lambda: ("generic", frozenset()))
    assert fetch(1) == "compiler"


def test_another_interpreter_does_not_share_files(folder, monkeypatch):
    fetch(1)
    tag, *sizes = target.interpreter()
    assert sizes == [object.__basicsize__, tuple.__basicsize__]
    monkeypatch.setattr(target, "interpreter", lambda: (tag, 32, 48))  # a free-threaded build's
    assert fetch(1) == "compiler"


def test_the_launcher_has_no_unwind_tables():
    """Their 32-bit relocations can abort the process on Windows."""
    source, _ = launcher.trace("launch")
    assert not re.search(r"\.cfi_|\.seh_", target.assembly(source, "portable"))


def test_the_size_is_bounded(folder, monkeypatch):
    fetch(0)
    monkeypatch.setattr(disk, "MAX_BYTES", int(3.5 * next(folder.iterdir()).stat().st_size))
    for number in range(1, 6):
        for file in folder.iterdir():
            os.utime(file, (0, file.stat().st_mtime - 10))
        assert (fetch(0), fetch(number)) == ("disk", "compiler")
    assert len(os.listdir(folder)) == 3


def test_most_saves_do_not_list_the_folder(folder, monkeypatch):
    trims = []
    monkeypatch.setattr(disk, "trim", trims.append)
    rng = random.Random(0)
    for _ in range(1000):  # 10 MB
        disk.save(rng.randbytes(16).hex(), bytes(10_000))
    assert 3 <= len(trims) <= 30


COUNT = "check(); print(prim.cache_info().kernels_compiled > 0)"


@pytest.mark.slow
def test_racing_cold_processes(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: run_code(COUNT, PRIM_CACHE_DIR=tmp_path), range(4)))
    assert run_code(COUNT, PRIM_CACHE_DIR=tmp_path).stdout == "False\n"


@pytest.mark.slow
def test_an_edit_recompiles_only_the_kernels_that_it_can_change(tmp_path):
    shutil.copytree(os.path.dirname(prim.__file__), tmp_path / "prim")
    # A cache of its own: the shared one may hold these edits' kernels from an earlier run.
    place = {"cwd": tmp_path, "PRIM_CACHE_DIR": tmp_path / "cache"}
    run_code(COUNT, **place)
    assert run_code(COUNT, **place).stdout == "False\n"
    for file, recompiles in {
        "functions/softmax.py": False,
        "impl/simd/loss/kernel.py": False,
        "codegen/vector/x86.py": True,  # imported indirectly, as `from package import module`
        "codegen/rows/layout.py": True,
        "codegen/compiler/target.py": True,
    }.items():
        with (tmp_path / "prim" / file).open("a") as source:
            source.write("# changed\n")
        assert run_code(COUNT, **place).stdout == f"{recompiles}\n", file


def test_an_edit_to_any_file_of_a_plugin_recompiles(tmp_path):
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme/__init__.py").write_text("""
import numpy
from acme.constants import NUMBER
from prim.kernel import Kernel, parallel
@Kernel
def kernel(frame):
    frame.array(0, "s64", frame.vector())[0] = NUMBER
parallel(kernel.compile("portable"), 1, threads=1, work=0)(out := numpy.zeros(1, "int64"))
print(out[0])
""")
    for number in (1, 22):
        (tmp_path / "acme/constants.py").write_text(f"NUMBER = {number}")
        assert run("-c", "import acme", cwd=tmp_path).stdout == f"{number}\n"
