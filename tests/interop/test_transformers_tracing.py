"""A "prim" model under the compiler and the tracers, whole and in parts."""

import pytest
from helpers import slow

from prim import Unimplemented

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tiny_models import LENGTH, difference, padding, results, tiny, tokens, with_prim  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import prim.interop.transformers  # noqa: E402, F401

pytestmark = pytest.mark.usefixtures("simd")
NO_PADDING = torch.ones(2, LENGTH, dtype=torch.long)


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


class Hidden(torch.nn.Module):
    """Only tensors go in and out, as the tracers need."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(ids, attention_mask=mask, use_cache=False).last_hidden_state


TRACERS = {
    "jit": torch.jit.trace,
    "make_fx": lambda model, inputs: make_fx(model)(*inputs),
    "export": lambda model, inputs: torch.export.export(model, inputs).module(),
    "compile": lambda model, _: torch.compile(model, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["Bert", "Llama", "Mistral"])
@pytest.mark.parametrize("tracer", ["jit", *(slow(each) for each in [*TRACERS][1:])])
def test_a_trace_is_right_for_other_padding(tracer, name):
    model = Hidden(with_prim(tiny(getattr(transformers, f"{name}Model"))))
    traced = TRACERS[tracer](model, (tokens(), NO_PADDING))
    for mask in (NO_PADDING, padding()):
        assert_close(traced(tokens(), mask), model(tokens(), mask), atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["Bert", "Llama"])
def test_a_jit_trace_is_right_for_other_sizes(name):
    model = Hidden(with_prim(tiny(getattr(transformers, f"{name}Model"))))
    traced = torch.jit.trace(model, (tokens(), padding()))
    for length in (9, 30):
        inputs = tokens(length=length), padding(length)
        assert_close(traced(*inputs), model(*inputs), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_the_gradients_of_a_compiled_model():
    eager = tiny(transformers.LlamaForCausalLM)
    ours = with_prim(eager)
    ours.compile(fullgraph=True, backend="aot_eager")
    inputs = {"input_ids": tokens(), "attention_mask": padding()}
    assert difference(results(ours, inputs), results(eager, inputs)) < 1e-4


@pytest.mark.slow
def test_a_compiled_model_refuses_the_attentions_that_its_config_asks_for():
    model = tiny(transformers.LlamaForCausalLM, output_attentions=True)
    model.set_attn_implementation("prim")
    with pytest.raises(Unimplemented, match="output_attentions"):
        torch.compile(model, backend="eager")(tokens())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Llama", "Gemma2"])
@pytest.mark.parametrize("mask", [NO_PADDING, padding()[[0, 0]]], ids=["whole", "padded"])
def test_a_compiled_forward_with_a_static_cache(name, mask):
    """`generate` makes the masks itself, outside the compiled code."""
    eager = tiny(getattr(transformers, f"{name}ForCausalLM"))
    ours = with_prim(eager)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    ours.forward = torch.compile(ours.forward, fullgraph=True, backend=backend)
    options = {"attention_mask": mask, "cache_implementation": "static", "do_sample": False}
    options |= {"min_new_tokens": 6, "max_new_tokens": 6}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    found, expected = (model.generate(tokens(), **options).logits for model in (ours, eager))
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert len(graphs) <= 3  # not one for each step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("Llama", "LlamaDecoderLayer"),
        ("Bert", "BertLayer"),
        ("T5Encoder", "T5Block"),
        ("MPNet", "MPNetLayer"),  # these two read the mask themselves
        ("Bloom", "BloomBlock"),
    ],
)
def test_compiled_layers(name, layer):
    eager = tiny(getattr(transformers, f"{name}Model"))
    ours = with_prim(eager)
    layers = [module for module in ours.modules() if type(module).__name__ == layer]
    assert layers
    for each in layers:
        each.compile(fullgraph=True, backend="aot_eager")
    for mask in (NO_PADDING, padding(), padding(12)):
        inputs = {"input_ids": tokens(length=mask.shape[1]), "attention_mask": mask}
        inputs["use_cache"] = False
        assert difference(results(ours, inputs), results(eager, inputs)) < 1e-4
