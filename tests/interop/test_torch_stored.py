"""Exported graphs run the functions that they were made with."""

import pytest
from helpers import ROOT

torch = pytest.importorskip("torch")

import stored_torch_functions  # noqa: E402, F401
from torch.testing import assert_close  # noqa: E402

pytestmark = pytest.mark.usefixtures("simd")


@pytest.mark.parametrize(
    "released",
    (ROOT / "tests/stored/0.3.0-schemas.txt").read_text().splitlines(),
    ids=lambda schema: schema.partition("(")[0],
)
def test_the_schemas_of_0_3(released):
    name = released.partition("(")[0].removeprefix("prim_dnn::")
    assert str(getattr(torch.ops.prim_dnn, name).default._schema) == released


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
