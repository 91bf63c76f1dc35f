"""`prim run` behaves as `python` does, and then reports."""

import pytest
from helpers import run, slow

from prim.cli import main

PROGRAM = """
import sys, torch, neighbour
print(__name__, sys.argv[1:], torch.ones(2).softmax(0).tolist())
if "--fail" in sys.argv:
    raise KeyError("its own")
sys.exit(3)
"""
REPORT = "prim served no calls\nleft to PyTorch:\n  softmax: 1 (too small to gain)\n"


@pytest.mark.parametrize(
    "command",
    [
        "folder/program.py --help -m -- --threads x",
        slow("-m program --version"),
        slow("folder/program.py --fail"),
    ],
)
def test_it_keeps_arguments_output_and_status(command, tmp_path):
    pytest.importorskip("torch")
    (folder := tmp_path / "folder").mkdir()
    (folder / "program.py").write_text(PROGRAM)
    (folder / "neighbour.py").touch()
    words = command.split()
    is_module = words[0] == "-m"
    found = run("-m", "prim", "run", *words, cwd=folder if is_module else tmp_path, check=False)
    assert found.stdout == f"__main__ {words[1 + is_module :]} [0.5, 0.5]\n"
    if "--fail" in words:
        assert found.returncode == 1 and "runpy" not in found.stderr
        assert found.stderr.endswith(f"KeyError: 'its own'\n{REPORT}")
    else:
        assert (found.returncode, found.stderr) == (3, REPORT)


@pytest.mark.parametrize(("words", "cause"), [([], "expected a script"), (["no.py"], "'no.py'")])
def test_a_missing_program(words, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *words])
    assert cause in capsys.readouterr().err
