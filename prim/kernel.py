"""What a kernel author needs: the vector layer, cached compilation, and `parallel`.

Importing this module loads LLVM, so import it in `build()`, or in a module that `build()` imports.
"""

from prim.codegen.compiler.frame import Frame
from prim.codegen.compiler.kernel import Kernel
from prim.codegen.compiler.parallel import parallel
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.lanes import max_lanes, sum_lanes
from prim.codegen.vector.maths import exp, expm1, log, log1p, power, tanh
from prim.codegen.vector.pointer import Pointer, VectorType
from prim.codegen.vector.sweep import sweep
from prim.codegen.vector.value import Value, maximum, minimum, muladd, sqrt, where

__all__ = [
    "Frame",
    "Kernel",
    "Pointer",
    "Value",
    "Var",
    "VectorType",
    "exp",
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
