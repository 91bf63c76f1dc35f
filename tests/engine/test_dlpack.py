import numpy as np
import oracle
import pytest
from helpers import DTYPES, assert_close, logits, run

import prim
from prim import InvalidArguments


class Exporter:
    """A tensor of some other library: it has nothing but the DLPack protocol."""

    def __init__(self, tensor, device=None):
        self.tensor, self.device = tensor, device

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device or self.tensor.__dlpack_device__()


@pytest.fixture(params=["torch", "torch through DLPack", "jax"])
def make_tensor(request):
    """Gives a tensor of the array's values, and the address of its data."""
    library = pytest.importorskip(request.param.split()[0])

    def make(array):
        if request.param == "jax":
            tensor = library.numpy.asarray(array)
            return tensor, tensor.unsafe_buffer_pointer()
        tensor = library.tensor(array.astype(np.float32)).to(getattr(library, array.dtype.name))
        return Exporter(tensor) if "DLPack" in request.param else tensor, tensor.data_ptr()

    return make


@pytest.mark.parametrize("data_type", ["f32", "bf16"])
def test_tensors_are_shared_and_every_function_takes_them(make_tensor, data_type):
    x, labels = logits((9, 77), data_type), np.arange(9, dtype=np.int32)
    tensor, address = make_tensor(x)
    shared = prim.Memory.wrap(tensor).numpy()
    assert (shared.ctypes.data, shared.dtype) == (address, DTYPES[data_type])
    assert_close(prim.softmax(tensor), oracle.softmax(x))
    for call in (
        prim.log_softmax,
        prim.logsumexp,
        lambda t: prim.softmax_backward(t, t),
        lambda t: prim.cross_entropy_with_grad(t, labels if t is x else make_tensor(labels)[0])[1],
        lambda t: prim.scaled_sum([t, t]),
        lambda t: prim.convert(t, "f16"),
    ):
        np.testing.assert_array_equal(call(tensor), call(x), strict=True)


def test_a_gpu_tensor_says_what_to_do():
    with pytest.raises(InvalidArguments, match=r"CPU tensor.*\.cpu\(\)"):
        prim.softmax(Exporter(logits(4), device=(2, 0)))


def test_jax_arrays_are_not_written():
    array = pytest.importorskip("jax").numpy.ones(4)
    with pytest.raises(InvalidArguments, match="read-only"):
        prim.softmax(array, out=array)


def test_torch_tensors_that_cannot_be_read():
    torch = pytest.importorskip("torch")
    freed = torch.ones(1000)
    freed.untyped_storage().resize_(0)
    for tensor, cause in (
        (torch.ones(3, requires_grad=True), "requires grad.*prim.interop.torch"),
        (torch.ones(3, device="meta"), "CPU tensor"),
        (torch.ones(3).to_sparse(), "dense"),
        (torch.ones(3, dtype=torch.complex64), "real"),
        (torch.ones(3, dtype=torch.complex64).conj().imag, "resolve_neg"),
        (torch.ones(3).to(torch.float8_e4m3fnuz), "float8"),
        (freed, "storage"),
    ):
        with pytest.raises(InvalidArguments, match=cause):
            prim.softmax(tensor)


@pytest.mark.parametrize("move", ["resize_", "share_memory_"])
def test_a_context_notices_that_torch_moved_its_memory(move):
    torch = pytest.importorskip("torch")
    tensor, md = torch.zeros(4, 8), prim.MemoryDesc((4, 8), "f32")
    softmax = prim.Primitive(prim.Engine().primitive_desc(prim.SoftmaxForward(md)))
    context = softmax.bind(src=tensor, dst=tensor)
    context.execute()
    assert (tensor == 0.125).all()
    tensor.resize_(10**6) if move == "resize_" else tensor.share_memory_()
    with pytest.raises(InvalidArguments, match="moved"):
        context.execute()


@pytest.mark.parametrize("extra", ["torch", "dask"])
def test_a_missing_extra_says_what_to_install(extra):
    code = f"import sys; sys.modules['{extra}'] = None; import prim.interop.{extra}"
    assert f"pip install {extra}" in run("-c", code, check=False).stderr.replace("'", "")


class Copier(Exporter):
    """It exports a copy. If it is polite, it refuses when asked not to."""

    def __init__(self, array, is_polite):
        super().__init__(array)
        self.is_polite = is_polite

    def __dlpack__(self, copy=None, **options):
        if copy is False and self.is_polite:
            raise BufferError("cannot export without a copy")
        return self.tensor.copy().__dlpack__(**options)


@pytest.mark.parametrize("is_polite", [True, False])
def test_a_producer_that_copies_can_only_be_read(is_polite):
    x = logits(5)
    assert_close(prim.softmax(Copier(x, is_polite)), oracle.softmax(x))
    if not is_polite and not np.from_dlpack(x).flags.writeable:
        pytest.skip("this NumPy imports every DLPack tensor as read-only")
    for call in (lambda t: prim.softmax(x, out=t), prim.Memory.wrap):
        with pytest.raises(InvalidArguments, match="copy=False"):
            call(Copier(x, is_polite))


def test_a_jax_tracer_is_named():
    jax = pytest.importorskip("jax")
    for transform in (jax.jit, jax.grad, jax.vmap):
        with pytest.raises(InvalidArguments, match="JAX tracer"):
            transform(prim.logsumexp)(jax.numpy.ones(3))
