"""Exported graphs run the functions that they were made with."""

import json

import pytest
from helpers import ROOT, run

from prim import InvalidArguments

torch = pytest.importorskip("torch")

from stored_torch_functions import scaling  # noqa: E402
from torch.testing import assert_close  # noqa: E402

pytestmark = pytest.mark.usefixtures("simd")


@pytest.mark.parametrize(
    "released",
    [
        line
        for release in ("0.2.0", "0.3.0")
        for line in (ROOT / f"tests/stored/{release}-schemas.txt").read_text().splitlines()
    ],
    ids=lambda schema: schema.partition("(")[0],
)
def test_released_schemas_have_gained_only_optional_arguments(released):
    name = released.partition("(")[0].removeprefix("prim_dnn::")
    schema = getattr(torch.ops.prim_dnn, name).default._schema
    assert schema.is_backward_compatible_with(torch._C.parse_schema(released))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch 2.13 wrote the file")
def test_a_graph_that_0_3_exported():
    def exact(x, weight):
        y = x / ((x * x).mean(-1, keepdim=True) + 0.5).sqrt() * weight
        return torch.nn.functional.scaled_dot_product_attention(y, x, x, is_causal=True, scale=0.25)

    def result_and_gradients(function, dtype):
        generator = torch.Generator().manual_seed(0)
        tensors = [torch.randn(shape, generator=generator) for shape in ((1, 2, 5, 8), (8,))]
        tensors = [each.to(dtype).requires_grad_() for each in tensors]
        result = function(*tensors)
        return [each.float() for each in (result, *torch.autograd.grad(result.sum(), tensors))]

    stored = torch.export.load(ROOT / "tests/stored/0.3.0-graph.pt2").module()
    assert_close(
        result_and_gradients(stored, torch.float32), result_and_gradients(exact, torch.float64)
    )


X = torch.ones(2, 3)


def exported(function):
    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x)

    return torch.export.export(Model(), (X,))


def run_node(fields):
    numbers = torch.empty(0, dtype=torch.float64)
    return torch.ops.prim_dnn.rowwise([X], numbers, json.dumps(fields))[0]


def test_a_node_finds_its_function_by_what_it_computes():
    doubled, tripled = scaling(2.0, "by_trace"), scaling(3.0, "by_trace")
    (node,) = exported(tripled).graph.find_nodes(
        op="call_function", target=torch.ops.prim_dnn.rowwise.default
    )
    # As a process that made them in the other order would have written it.
    fields = json.loads(node.args[2]) | {"key": "stored_torch_functions.by_trace#0"}
    assert_close(run_node(fields), X * 3)
    with pytest.raises(InvalidArguments, match="no function of that name computes"):
        run_node(fields | {"trace": "0" * 32})
    assert_close(doubled(X), X * 2)


def test_the_hash_of_a_trace_stays_the_same():
    fields = {
        "key": "stored_functions.rms_norm#0",
        "names": ["x", "weight"],
        "options": {"dtype": None, "axis": 1},
        "trace": "289599f07efe1eb76e53b7d17acf1051",
    }
    numbers = torch.tensor([3.0], dtype=torch.float64)
    (result,) = torch.ops.prim_dnn.rowwise([X, X], numbers, json.dumps(fields))
    assert_close(result, X / 2)


@pytest.mark.slow
def test_another_process_makes_the_functions_in_the_other_order(tmp_path):
    functions = scaling(2.0, "reordered"), scaling(3.0, "reordered")
    torch.export.save(exported(lambda x: functions[0](x) - functions[1](x)), tmp_path / "graph.pt2")
    code = """
import sys, torch
from stored_torch_functions import scaling
functions = scaling(3.0, "reordered"), scaling(2.0, "reordered")
x = torch.ones(2, 3, requires_grad=True)
result = torch.export.load(sys.argv[1]).module()(x)
result.sum().backward()
print(result.mean().item(), x.grad.mean().item())
"""
    assert run("-c", code, tmp_path / "graph.pt2", cwd=ROOT / "tests").stdout == "-1.0 -1.0\n"


def test_a_node_of_0_3_runs_if_its_name_fits_one_function():
    def old_node(number, axis):
        key = f"stored_torch_functions.by_name#{number}"
        options = {"dtype": None, "axis": axis}
        return {"key": key, "names": ["x"], "options": options, "per_element": [True]}

    with pytest.raises(InvalidArguments, match="not defined; import it"):
        run_node(old_node(0, 1))
    functions = [scaling(2.0, "by_name")]
    with pytest.raises(InvalidArguments, match="by_name#1, which is not defined"):
        run_node(old_node(1, 1))
    functions.append(scaling(2.0, "by_name"))
    assert_close(run_node(old_node(0, 1)), X * 2)
    functions.append(scaling(3.0, "by_name"))
    with pytest.raises(InvalidArguments, match="2 different functions"):
        run_node(old_node(0, 1))
