"""The benchmark's driver, on parts that measure nothing."""

import importlib
import shutil
from types import SimpleNamespace

import pytest
from helpers import ROOT


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """`measured` lists the parts that ran; `fails_at` names one that is interrupted half-way."""
    monkeypatch.syspath_prepend(ROOT)
    command = importlib.import_module("benchmarks.__main__")
    machine = {"cpu": "a CPU", "isa": "avx2", "peers": {"PyTorch": "2.13"}}
    fake = SimpleNamespace(main=command.main, machine=machine, measured=[], fails_at=None)

    def measure(_, part):
        if part.name == command.MACHINE:
            yield machine
            return
        fake.measured.append(part)
        if part.name not in command.report.TABLES:
            labels = {"group": part.name, "case": "2x4x8", "type": "f32", "threads": part.threads}
            rates = {"flops": 1000, "sgemm_rate": 1e11}
            yield labels | rates | {"seconds": {"prim": 1e-6, "PyTorch": 3e-6}, "copy": 1e-6}
        elif part.name != "tasks":  # as if it lacked a library
            yield {"table": part.name, "line": ["a line of", part.name]}
        if part.name == fake.fails_at:
            raise KeyboardInterrupt

    monkeypatch.setattr(command, "measure", measure)
    monkeypatch.setattr(command, "_ROOT", tmp_path)
    return fake


@pytest.fixture
def publish(driver, tmp_path):
    """Publishes into copies of the pages, and gives the parts that it had to measure."""
    pytest.importorskip("matplotlib")
    for page in ("performance.md", "cases.md"):
        shutil.copy(ROOT / "docs" / page, tmp_path)

    def run():
        driver.measured.clear()
        driver.main(["--publish", str(tmp_path), "--threads", "1", "2"])
        return driver.measured.copy()

    return run


def test_an_interrupted_publish_goes_on(driver, publish, tmp_path, capsys):
    driver.fails_at = "backward"
    with pytest.raises(KeyboardInterrupt):
        publish()
    assert [part.name for part in driver.measured[-3:]] == ["softmax", "log_softmax", "backward"]
    assert (tmp_path / "cases.md").read_text() == (ROOT / "docs/cases.md").read_text()
    driver.fails_at = None
    measured = publish()
    assert measured[0] == ("backward", 1) and ("softmax", 2) in measured
    assert len(set(measured)) == len(measured)
    assert "log_softmax, threads 1: saved earlier" in capsys.readouterr().err
    cases = (tmp_path / "cases.md").read_text()
    assert cases.count("| log_softmax |") == cases.count("| backward |") == 1
    page = (tmp_path / "performance.md").read_text()
    assert "| softmax | 2 | 3.00x |" in page and "| a line of | scale |" in cases
    assert "<!-- tasks -->\n\nNot measured" in page


def test_saved_parts_serve_only_the_same_code_and_machine(driver, publish, tmp_path):
    everything = publish()
    assert publish() == []
    driver.machine["peers"]["PyTorch"] = "2.14"
    assert publish() == everything
    (tmp_path / "prim").mkdir()
    (tmp_path / "prim/new.py").write_text("x = 1")
    assert publish() == everything


def test_the_headline_is_a_few_parts_on_one_thread(driver, tmp_path, capsys):
    driver.main(["--headline"])
    assert {("softmax", 1), ("sampling", 1)} <= set(driver.measured)
    assert {part.threads for part in driver.measured} == {1}
    assert "| softmax | 1 | 3.00x |" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("seconds", "calls"), [(0.02, 2 + 13 * 2), (0.2, 2 + 7), (3.0, 2 + 3)])
def test_long_calls_are_repeated_less(monkeypatch, seconds, calls):
    monkeypatch.syspath_prepend(ROOT)
    timing = importlib.import_module("benchmarks.timing")
    made = []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(made)))
    found = timing.take_turns({"slow": lambda: made.append(seconds)})
    assert found == {"slow": pytest.approx(seconds)}
    assert len(made) == calls
