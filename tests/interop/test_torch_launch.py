"""A planned call, whose launch reads the tensors and has the results allocated."""

import contextlib
import itertools
import sys
import tracemalloc
import weakref

import pytest

import prim

torch = pytest.importorskip("torch")

from torch.testing import assert_close  # noqa: E402

from prim.interop import torch as P  # noqa: E402

F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("simd")


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def bytes_kept(call):
    """After 1000 calls. If each leaks an object, that is at least 28,000."""
    tracemalloc.start()
    for _ in range(1000):
        call()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return kept


@pytest.mark.parametrize("layout", [lambda x: x[1:], lambda x: x.T, lambda x: x[1:, ::2]])
def test_it_makes_no_numpy_views(monkeypatch, layout):
    P.softmax(layout(random(4, 10)), -1, temperature=2.0)
    monkeypatch.delattr("prim.interop.torch.bridge.from_torch")
    x = layout(random(4, 10) + random(10))
    assert_close(P.softmax(x, -1, temperature=3.0), (x.double() / 3).softmax(-1).float())


@pytest.mark.parametrize("bytes_left", [0, 156])
def test_it_refuses_a_storage_that_has_shrunk(bytes_left):
    x = random(4, 10)[1:]
    P.softmax(x, -1)
    x.untyped_storage().resize_(bytes_left)
    with pytest.raises(prim.InvalidArguments, match="storage does not hold"):
        P.softmax(x, -1)


def test_a_gradient_that_is_a_slice_of_a_zero_tensor():
    """PyTorch gives such a tensor no memory, so the slice's address is only its offset."""
    x = random(2, 5).requires_grad_()
    for _ in range(2):
        torch.autograd.grad(P.softmax(x, -1), x, torch.ones(2, 5))
    torch.cat([torch.ones(2, 5), P.softmax(x, -1)]).sgn().sum().backward()
    assert_close(x.grad, torch.zeros(2, 5))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_it_refuses_a_tensor_that_has_no_dims_to_read(capfd):
    P.softmax(random(2, 3, 5), -1)
    with pytest.raises(prim.InvalidArguments, match="dense"):
        P.softmax(torch.nested.nested_tensor([random(3, 5), random(2, 5)]), -1)
    assert not capfd.readouterr().err


QUERIES = {
    "dense": lambda length: random(2, 3, length, 8),
    "heads last": lambda length: random(2, length, 3, 8).transpose(1, 2),
    "tokens first": lambda length: random(length, 2, 3, 8).permute(1, 2, 0, 3),
    "sliced": lambda length: random(2, length, 3, 24)[..., 8:16].transpose(1, 2),
    "broadcast": lambda length: random(length, 3, 8).transpose(0, 1).expand(2, -1, -1, -1),
    "overlapping": lambda length: random(3, length + 7).unfold(1, 8, 1).expand(2, -1, -1, -1),
}


@pytest.mark.parametrize("layout", QUERIES)
def test_a_result_is_laid_out_as_a_compiled_graph_expects(layout):
    for length, value_size in itertools.product((5, 5, 6), (8, 4)):
        tensors = QUERIES[layout](length), random(2, 3, 7, 8), random(2, 3, 7, value_size)
        found = P.scaled_dot_product_attention(*tensors)
        expected = F.scaled_dot_product_attention(*[each.double() for each in tensors])
        assert_close(found, expected.float())
        fakes = [torch.empty_strided(each.shape, each.stride(), device="meta") for each in tensors]
        assert found.stride() == P.scaled_dot_product_attention(*fakes).stride()


def test_a_result_that_cannot_be_allocated(monkeypatch):
    def refuse(*_):
        raise MemoryError

    def fail():
        with contextlib.suppress(MemoryError):
            P.softmax(x, -1)
            pytest.fail("it allocated")

    x = random(300, 400)
    for _ in range(2):
        P.softmax(x, -1)
    monkeypatch.delattr("prim.interop.torch.bridge.from_torch")
    monkeypatch.setattr("prim.interop.torch.eager.empty_strided", refuse)
    assert bytes_kept(fail) < 16_000


def test_it_keeps_nothing():
    x, labels = random(300, 400), torch.arange(300)

    def calls():
        P.cross_entropy(x, labels)
        P.softmax(x, -1)
        prim.softmax(x.numpy().T)

    calls()
    references = sys.getrefcount(x)
    assert bytes_kept(calls) < 16_000
    assert sys.getrefcount(x) == references
    result = weakref.ref(P.softmax(x, -1))
    assert result() is None


@pytest.mark.slow
def test_a_compiled_call_after_one_that_raised():
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    def attend(x, window):
        return P.scaled_dot_product_attention(x, x, x, window=window)

    x = random(2, 3, 5, 8)
    compiled = torch.compile(attend, backend=backend)
    try:
        with pytest.raises(prim.InvalidArguments, match="window"):
            compiled(x, (-1, 1))
        prim.clear_caches()
        assert torch.equal(compiled(x, (2, 1)), attend(x, (2, 1)))
        assert len(graphs) <= 1
    finally:
        torch.compiler.reset()
