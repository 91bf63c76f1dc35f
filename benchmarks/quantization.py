"""Problems for `quantize` and `dequantize`, which prim runs through its functions."""

import numpy as np

import prim
from benchmarks.peers import onnx_node
from benchmarks.problem import Problem, Shape, empty, filled, normal


def quantization(data_types: str, shape: Shape, axis: int | None = None) -> Problem:
    """u8 has a zero point, and s8 has none."""
    source, target = data_types.split(">")
    quantizes = source == "f32"
    integer_type = target if quantizes else source
    channels = () if axis is None else (shape[axis],)
    scale = filled(np.random.default_rng(1).uniform(0.05, 0.1, channels), "f32")
    zero_point = filled(np.full(channels, 120 if integer_type == "u8" else 0), integer_type)
    spread = [-1 if dim == axis else 1 for dim in range(len(shape))]
    real = normal(shape, "f32")
    limits = np.iinfo(zero_point.dtype)
    rounded = np.rint(real / scale.reshape(spread)) + zero_point.reshape(spread)
    integers = np.clip(rounded, limits.min, limits.max)
    out = empty(shape, target)
    given_scale = float(scale) if axis is None else scale
    given_zero_point = (
        int(zero_point.flat[0]) if axis is None or integer_type == "s8" else zero_point
    )
    arguments = given_scale, given_zero_point
    if quantizes:
        x = real
        problem = Problem(integers, out, x)
        problem.add_function(lambda: prim.quantize(x, target, *arguments, axis=axis, out=out))
    else:
        x = filled(integers, source)
        problem = Problem((integers - zero_point.reshape(spread)) * scale.reshape(spread), out, x)
        problem.add_function(lambda: prim.dequantize(x, *arguments, axis=axis, out=out))

    wide_zero_point = filled(zero_point.reshape(-1), "s32") if zero_point.any() else None
    vectors = scale.reshape(-1), wide_zero_point
    problem.inputs += scale, zero_point, wide_zero_point  # the peers hold only their addresses
    problem.add("oneDNN", lambda onednn: onednn.quantizing_reorder(x, out, *vectors, axis))
    op = "QuantizeLinear" if quantizes else "DequantizeLinear"
    problem.add("ONNX Runtime", lambda _: onnx_node(op, out, x, scale, zero_point, axis=axis or 0))
    return problem
