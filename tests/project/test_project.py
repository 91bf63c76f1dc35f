"""The examples, the docs, the benchmark, and the package as it is installed."""

import ast
import importlib.util
import inspect
import re
import shutil
import subprocess

import pytest
from helpers import ROOT, run, slow

import prim

PIP = "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index", "--target"
PLUGINS = ROOT / "examples/plugin", ROOT / "examples/segment_softmax"


@pytest.mark.slow
def test_classifier_learns():
    final = re.findall(
        r"(\w+) +simd:\S+ step 300: .* accuracy (\S+)", run(ROOT / "examples/classifier.py").stdout
    )
    assert [(name, float(accuracy) > 0.9) for name, accuracy in final] == [
        ("f32", True),
        ("bf16", True),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("example", ["norms", "sinkhorn", "hmm", "decode"])
def test_the_examples_that_compare_with_numpy(example):
    if example == "norms":
        pytest.importorskip("torch")
    output = run(ROOT / f"examples/{example}.py").stdout
    differences = [float(each) for each in re.findall(r"difference (\S+)", output)]
    assert differences and max(differences) < 1e-5


@pytest.mark.slow
def test_the_example_learns_its_bias():
    pytest.importorskip("torch")
    output = run(ROOT / "examples/learn_bias.py").stdout
    assert "learnt distances [1, 3, 7, 12]" in output


@pytest.mark.slow
def test_the_example_of_the_switch():
    pytest.importorskip("torch")
    output = run(ROOT / "examples/accelerate_encoder.py").stdout
    theirs, ours = map(float, re.findall(r"loss (\S+)", output))
    assert ours == pytest.approx(theirs, abs=0.05) and ours < 1
    assert "prim served:\n  scaled_dot_product_attention: 22" in output


@pytest.mark.huge
def test_the_generation_example():
    pytest.importorskip("transformers")
    output = run(ROOT / "examples/generate.py", "--tokens", "3").stdout
    assert len(re.findall(r"[\d.]+ tokens/s  ['\"].+", output)) == 4


@pytest.mark.huge
def test_the_dask_example():
    pytest.importorskip("dask.distributed")
    output = run(ROOT / "examples/dask_larger_than_memory.py").stdout
    error, loss, expected = map(float, re.findall(r"(?:sum:|loss|expect) ([\d.e-]+)", output))
    assert error < 1e-6 and abs(loss - expected) < 0.05


@pytest.mark.huge
@pytest.mark.parametrize(
    "command",
    [
        "perplexity.py",
        *(f"{name}.py --steps 2 --batch 1 --length 32" for name in ("finetune", "distill")),
    ],
)
def test_the_gpt2_examples(command):
    pytest.importorskip("transformers")
    lines = run(*command.split(), cwd=ROOT / "examples/gpt2").stdout.splitlines()
    theirs, ours = (list(map(float, re.findall(r"\d\.\d{5}", line))) for line in lines)
    assert ours and ours == pytest.approx(theirs, 1e-4)


@pytest.mark.parametrize("source", ["wheel", slow("git")])
def test_installed_outside_the_checkout(source, tmp_path):
    if source == "wheel":
        run("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
        (requirement,) = tmp_path.glob("prim_dnn-*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
        requirement = f"git+{(tmp_path / 'clone').as_uri()}"
    else:
        pytest.skip("not a git checkout")
    run(*PIP, site := tmp_path / "site", requirement)
    assert (site / "prim/py.typed").exists()
    where = {"cwd": site, "PYTHONPATH": site}
    assert run("-c", "import prim; print(prim.__file__)", **where).stdout.startswith(str(site))
    output = run(ROOT / "examples/quickstart.py", **where).stdout
    assert output.startswith("simd:") and "[0.25 0.75]" in output
    assert "tier:" in run(site / "bin/prim", "info", **where).stdout
    if importlib.util.find_spec("torch"):
        (tmp_path / "program.py").write_text("import torch; torch.randn(512, 1000).softmax(-1)")
        report = run(site / "bin/prim", "run", tmp_path / "program.py", **where).stderr
        assert "prim served:\n  softmax: 1" in report


@pytest.mark.slow
def test_the_example_plugins_are_found_and_right(tmp_path):
    run(*PIP, tmp_path, *PLUGINS)
    code = """
import numpy as np, prim
from prim.testing import check_implementation
desc = prim.SoftmaxForward(prim.MemoryDesc((4, 6), "f32"))
assert prim.Engine().primitive_desc(desc).impl_name == "example:softmax"
from prim_example import NjitSoftmax, rms_norm
from prim_segments import segment_softmax
check_implementation(NjitSoftmax, variants=2)
assert np.allclose(rms_norm([[1.0, 7.0]], [5.0, 10.0], epsilon=0.0), [[1, 14]])
assert np.allclose(segment_softmax([3.0, 3.0, 9.0], [0, 2, 3]), [0.5, 0.5, 1])
"""
    run("-c", code, PYTHONPATH=tmp_path)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)


def test_the_example_plugins_use_public_names_only():
    for path in [path for folder in PLUGINS for path in folder.rglob("*.py")]:
        assert set(re.findall(r"\bprim\.([A-Z]\w+)", path.read_text())) <= set(prim.__all__)
        for module, name in imports(path):
            if module.startswith("prim."):
                assert module in ("prim.kernel", "prim.interop.numba", "prim.interop.torch")
                if module != "prim.interop.torch":  # its own tests import that example
                    assert name in importlib.import_module(module).__all__


PAGES = [
    "README.md",
    slow("docs/guide.md"),
    slow("docs/attention.md"),
    slow("docs/losses.md"),
    slow("docs/quantization.md"),
    slow("docs/interop.md"),
    slow("docs/accelerate.md"),
    slow("docs/recipes.md"),
    slow("docs/plugins.md"),
    slow("docs/api.md"),
    slow("docs/rowwise.md"),
    slow("docs/sampling.md"),
    slow("docs/numba.md"),
]


def run_blocks(page, folder, with_models):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    chosen = [block for block in blocks if ("from_pretrained" in block) == with_models]
    assert chosen
    (folder / "page.py").write_text("\n".join(chosen))
    run(folder / "page.py")


@pytest.mark.parametrize("page", PAGES)
def test_the_code_in_the_docs_runs(page, tmp_path):
    run_blocks(page, tmp_path, with_models=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/attention.md", "docs/losses.md", "docs/sampling.md", "docs/recipes.md"],
)
def test_the_code_that_downloads_a_model_runs(page, tmp_path):
    pytest.importorskip("sentence_transformers" if "recipes" in page else "transformers")
    run_blocks(page, tmp_path, with_models=True)


def test_every_page_with_code_is_run():
    pages = {
        f"docs/{path.name}" for path in ROOT.glob("docs/*.md") if "```python" in path.read_text()
    }
    assert pages <= {getattr(page, "values", [page])[0] for page in PAGES}


def test_the_reference_explains_every_query():
    text = (ROOT / "docs/api.md").read_text().partition("## Queries")[2]
    for cls in prim.implementations():
        for name, member in inspect.getmembers(cls.op.pd_class):
            if isinstance(member, property) and not name.startswith("_"):
                assert f"`{name}`" in text, name


def test_links_between_the_pages():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_reference_lists_every_public_name():
    text = "".join(
        (ROOT / "docs" / page).read_text()
        for page in ("api.md", "plugins.md", "numba.md", "interop.md")
    )
    for module in ("prim", "prim.kernel", "prim.testing", "prim.interop.numba"):
        for name in importlib.import_module(module).__all__:
            assert re.search(rf"`(\w+\.|@)?{name}\b", text), name


@pytest.mark.slow
def test_the_benchmark_runs_and_names_a_missing_peer(tmp_path):
    arguments = (
        "softmax",
        "--match",
        "256x10",
        "--types",
        "f32",
        "--threads",
        "1",
        "--onednn",
        tmp_path,
    )
    (tmp_path / "torch.py").write_text("raise ImportError")
    output = run("-m", "benchmarks", *arguments, cwd=ROOT, PYTHONPATH=tmp_path).stdout
    assert "PyTorch is missing" in output
    assert re.search(r"\| softmax \| 256x10 \| f32 \| 1 \| [\d.]+ \|.* [\d.]+x \|", output)
