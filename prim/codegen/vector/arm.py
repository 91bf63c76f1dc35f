"""Every Arm intrinsic that prim uses. Callers check the tier's capabilities first."""

from llvmlite import ir

from prim.codegen.vector.emitter import I8, I64, VOID, builder, current
from prim.codegen.vector.value import Value

DEFAULT_FLOAT_MODE = 0


def permute_bytes(x: Value, picks: Value) -> Value:
    """The 16 bytes of a vector, in the order that the bytes of `picks` give."""
    as_bytes = ir.VectorType(I8, 16)
    operands = [builder().bitcast(each.ir, as_bytes) for each in (x, picks)]
    permuted = current().call("llvm.aarch64.neon.tbl1.v16i8", as_bytes, *operands)
    return Value(builder().bitcast(permuted, x.ir.type))


def swap_float_mode(mode: Value) -> Value:
    """Set FPCR, and return what it was."""
    old = Value(current().call("llvm.aarch64.get.fpcr", I64))
    with builder().if_then((old != mode).ir):  # writing it stalls the pipeline
        current().call("llvm.aarch64.set.fpcr", VOID, mode.ir)
    return old
