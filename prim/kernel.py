"""What a kernel author needs: the vector layer, the row engine, and `parallel`.

Importing this module loads LLVM, which prim itself puts off until the first dispatch.
"""

from prim.codegen.compiler.frame import Frame
from prim.codegen.compiler.kernel import Kernel
from prim.codegen.compiler.parallel import parallel
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.lanes import max_lanes, sum_lanes
from prim.codegen.vector.maths import exp, exp_nonpositive, expm1, log, log1p, power, tanh
from prim.codegen.vector.pointer import Pointer, VectorType
from prim.codegen.vector.sweep import sweep
from prim.codegen.vector.value import Value, maximum, minimum, muladd, sqrt, where
from prim.impl.simd.plugins.body import Rows, Step
from prim.impl.simd.plugins.implementation import RowImplementation

__all__ = [
    "Frame",
    "Kernel",
    "Pointer",
    "RowImplementation",
    "Rows",
    "Step",
    "Value",
    "Var",
    "VectorType",
    "exp",
    "exp_nonpositive",
    "expm1",
    "log",
    "log1p",
    "loop",
    "max_lanes",
    "maximum",
    "minimum",
    "muladd",
    "parallel",
    "power",
    "sqrt",
    "sum_lanes",
    "sweep",
    "tanh",
    "when",
    "where",
]
