"""What a kernel author needs: the vector layer, cached compilation, and `parallel`.

Importing this module loads LLVM, so import it in `build()`, or in a module that `build()` imports.
"""

from prim.impl.compiler.frame import Frame
from prim.impl.compiler.kernel import Kernel
from prim.impl.compiler.parallel import parallel
from prim.impl.vector.control import Var, loop, when
from prim.impl.vector.lanes import max_lanes, sum_lanes
from prim.impl.vector.maths import exp, expm1, log, log1p, power, tanh
from prim.impl.vector.pointer import Pointer, VectorType
from prim.impl.vector.sweep import sweep
from prim.impl.vector.value import Value, maximum, minimum, muladd, sqrt, where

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
