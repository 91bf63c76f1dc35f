"""How: the built-in implementations. Importing one registers it, through a plugin's own door."""

import prim.impl.ref.distributions
import prim.impl.ref.elementwise
import prim.impl.ref.logsumexp
import prim.impl.ref.loss
import prim.impl.ref.rowwise
import prim.impl.ref.sampling
import prim.impl.ref.softmax
import prim.impl.simd.divergence.plan
import prim.impl.simd.entropy.plan
import prim.impl.simd.logsumexp.plan
import prim.impl.simd.loss.plan
import prim.impl.simd.reorder.plan
import prim.impl.simd.rowwise.plan
import prim.impl.simd.sampling.plan
import prim.impl.simd.softmax.plan
import prim.impl.simd.sum.plan  # noqa: F401
