import inspect
import io
import json
import sys

import pytest
from helpers import run, slow

import prim
from prim.cli import main
from prim.engine import isa
from prim.engine.tiers import TIERS
from prim.testing.problems import COMMANDS


def test_info(capsys):
    data = json.loads(run("-m", "prim", "info", "--json", "--threads", "5").stdout)
    assert (data["tier"], data["threads"]) == (prim.Engine().isa, 5)
    assert data["threading_layer"] in ("omp", "tbb", "workqueue")
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in (data["cpu"], data["cache_folder"], "Reorder", "ref:any"))


def test_explain(capsys):
    main(["explain", "sum", "4x5", "--type", "s32"])
    assert "declines: does not support s32\nref:any: accepts" in capsys.readouterr().out


def test_each_function_names_an_op():
    functions = {name for name in prim.__all__ if inspect.isfunction(getattr(prim, name))}
    others = {"cache_info", "clear_caches", "implementations", "register", "unregister", "using"}
    assert functions - COMMANDS.keys() <= others | {"rowwise", "function", "warm_up"}


OPTION_VALUES = {
    "mask": "bool",
    "masked_rows": "zero",
    "reduction": "sum",
    "kind": "js",
    "axis": "0",
    "sources": "3",
    "top_k": "3",
    "ignore_index": "3",
    "keys": "7",
    "kv_heads": "2",
    "window": "2",
}


@pytest.mark.parametrize("op", COMMANDS)
def test_each_option_changes_the_problem(op, capsys):
    shape = "4x3x5" if op.startswith("attention") else "4x5"

    def explained(*options):
        main(["explain", op, shape, "--json", *options])
        data = json.loads(capsys.readouterr().out)
        assert data["implementations"][-1]["accepted"]
        return data["problem"]

    plain = explained()
    for option in COMMANDS[op].command_options:
        value = [] if option.kind is bool else [OPTION_VALUES.get(option.name, "0.25")]
        changed = explained(f"--{option.name.replace('_', '-')}", *value)
        assert changed != plain or value == [op]


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("softmax 4x5 --causal --temperature 2", "temperature=2.0, causal=True"),
        ("cross_entropy 4x5 --softcap 30", "does not support softcap"),
        ("quantize 4x5", "'s8')), Attr(runtime_scales=('dst',)"),
        ("dequantize 4x5", "src=MemoryDesc((4, 5), 's8')"),
    ],
)
def test_explain_with_options(line, shown, capsys):
    main(["explain", *line.split()])
    assert shown in capsys.readouterr().out


QUICK = "softmax", "sum", "sample"
SAME_AS_ANOTHER = "scaled_sum", "convert", "cross_entropy_with_grad", "divergence_with_grad"


@pytest.mark.parametrize(
    "op", [op if op in QUICK else slow(op) for op in COMMANDS if op not in SAME_AS_ANOTHER]
)
def test_bench(op, capsys):
    options = "--type", "bf16", "--layout", "ba", "--seconds", "0.001", "--json"
    main(["bench", op, "9x77", *options])
    simd, reference = json.loads(capsys.readouterr().out)["results"]
    assert (simd["name"][:4], reference["name"]) == ("simd", "ref:any")
    assert simd["seconds"] > 0 < simd["gb_per_second"]
    assert reference["error"] == 0 <= simd["error"] < 0.01


def test_bench_times_every_implementation_that_accepts(capsys):
    main(["bench", "softmax", "9x77", "--seconds", "0.001"])
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [row.partition(":")[0] for row in rows] == ["simd", "numba", "ref"]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_run_on_a_terminal_shows_progress(monkeypatch, is_terminal):
    stderr = type("Stream", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr(sys, "stderr", stderr)
    main(["bench", "softmax", "9x77", "--seconds", "0.5"])
    assert ("/33" in stderr.getvalue()) == is_terminal


@pytest.mark.parametrize(
    "line",
    [
        *("", "frobnicate", "bench softmax", "bench max 4x5", "bench softmax 4xfive"),
        *("explain softmax 4x5 --axis 2", "explain softmax 4x5 --type f8", "info --threads 0"),
        *("explain sum 4 --axis 0", "bench softmax 4x5 --seconds 0", "explain loss 4x5 --type s8"),
        *(
            "explain sum 4 --causal",
            "explain softmax 4x5 --temperature 0",
            "explain kl 4 --kind l2",
        ),
        *("explain softmax 4 --mask f7", "explain cross_entropy 4x5 --dst-type f16"),
        *("bench softmax 9999999999x9999999999", "bench softmax 999999999x999999999"),
    ],
)
def test_bad_arguments(line, capsys):
    with pytest.raises(SystemExit) as raised:
        main(line.split())
    out, err = capsys.readouterr()
    assert (raised.value.code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("prim: error: ")


def test_info_says_why_the_system_withholds_amx(monkeypatch, capsys):
    features = frozenset(TIERS["avx512_core_amx"].features)
    monkeypatch.setattr(isa, "_target_features", lambda: features)
    monkeypatch.setattr(isa, "request_tiles", lambda: "Linux refused")
    assert isa.best_tier("avx512_core_amx") == "avx512_core_bf16"
    main(["info"])
    assert "not avx512_core_amx: Linux refused" in capsys.readouterr().out
