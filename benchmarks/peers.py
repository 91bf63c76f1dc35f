"""The libraries to compare with.

ONNX Runtime and XLA have thread pools of their own, which spin while idle. So each is a *guest*,
in a process of its own. The others share prim's OpenMP threads, in the host process.
"""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import prim
from benchmarks.onednn import OneDnn

GUEST_SETTING = "BENCHMARK_GUEST"
GUESTS = ("ONNX Runtime", "XLA")


class Peer(NamedTuple):
    module: str
    advice: str


# PyTorch goes first, so that oneDNN shares its OpenMP library.
PEERS = {
    "PyTorch": Peer("torch", "pip install torch"),
    "torch.compile": Peer("torch", "pip install torch"),
    "SciPy": Peer("scipy", "pip install scipy"),
    "oneDNN": Peer("", "micromamba create -y -p ./.onednn -c conda-forge onednn"),
    "ONNX Runtime": Peer("onnxruntime", "pip install onnxruntime onnx"),
    "XLA": Peer("jax", "pip install jax"),
}
guest = os.environ.get(GUEST_SETTING)
"""The peer that this process is for; None in the host."""


def is_here(name: str) -> bool:
    return name == guest if guest else name not in GUESTS


@functools.cache
def library(name: str) -> Any:
    """None if it is not installed, or belongs in another process."""
    if not is_here(name):
        return None
    try:
        return OneDnn() if name == "oneDNN" else importlib.import_module(PEERS[name].module)
    except (ImportError, OSError):
        return None


def versions() -> dict[str, str]:
    return {name: found.__version__ for name in PEERS if (found := library(name))}


def tensor(array: np.ndarray) -> Any:
    """A PyTorch tensor over the array's memory."""
    torch = library("PyTorch")
    if array.dtype == prim.DataType.bf16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def compiled(
    function: Callable[..., Any], out: np.ndarray, *inputs: np.ndarray
) -> Callable[[], Any]:
    """`function` of tensors under torch.compile, storing into `out` to allocate nothing."""
    torch = library("PyTorch")
    torch.compiler.reset()

    def into(result: Any, *tensors: Any) -> None:
        result.copy_(function(*tensors))

    return functools.partial(torch.compile(into, dynamic=False), *map(tensor, (out, *inputs)))


def jitted(function: Callable[..., Any], out: np.ndarray, *inputs: np.ndarray) -> Callable[[], Any]:
    """`function` of JAX arrays under jax.jit. Each call may reuse the last one's result buffer."""
    jax = library("XLA")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_enable_x64", out.dtype == np.float64)
    arrays = [jax.numpy.array(each) for each in inputs]
    result = jax.numpy.array(out)
    program = jax.jit(
        lambda _, *given: function(*given).astype(out.dtype), donate_argnums=0, keep_unused=True
    )

    def run() -> Any:
        nonlocal result
        result = program(result, *arrays).block_until_ready()
        return result

    return run


def jitted_gradient(
    loss: Callable[..., Any], out: np.ndarray, *inputs: np.ndarray
) -> Callable[[], Any]:
    """As `jitted`, for the loss and its gradient in the first input."""

    def gradient(*arrays: Any) -> Any:
        value, found = library("XLA").value_and_grad(loss)(*arrays)
        return found.at[(0,) * out.ndim].add((value * 0).astype(found.dtype))  # keeps the loss

    return jitted(gradient, out, *inputs)


def onnx_node(
    op: str, out: np.ndarray, *inputs: np.ndarray, **attributes: Any
) -> Callable[[], Any]:
    """One ONNX operator in ONNX Runtime, bound to the arrays."""
    arrays = {f"input{number}": array for number, array in enumerate(inputs)}
    return onnx_session(op, arrays, {"out": out}, **attributes)


def onnx_session(
    op: str, inputs: dict[str, np.ndarray], outputs: dict[str, np.ndarray], **attributes: Any
) -> Callable[[], Any]:
    """As `onnx_node`, for any outputs. `op` may start with its domain."""
    from onnx import helper

    runtime = library("ONNX Runtime")
    if any(array.dtype == prim.DataType.bf16.numpy for array in outputs.values()):
        raise NotImplementedError("its CPU kernels lack bf16")

    def declared(arrays: dict[str, np.ndarray]) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in arrays.items()
        ]

    domain, _, op = op.rpartition(".")
    node = helper.make_node(op, list(inputs), list(outputs), domain=domain, **attributes)
    graph = helper.make_graph([node], op, declared(inputs), declared(outputs))
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = prim.Engine().threads
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, array in arrays.items():
            assert array.flags.c_contiguous, name
            bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def run(_keeps_alive: Any = (inputs, outputs)) -> None:
        session.run_with_iobinding(binding)

    return run
