"""entropy, and the divergences alone or with their gradient."""

from typing import Any

import attrs
import numpy as np

from prim.desc import checks
from prim.desc.ops.divergence import ALGORITHMS, Divergence
from prim.desc.ops.entropy import Entropy
from prim.desc.ops.labels import class_axis
from prim.functions.arguments import as_reals, check_shape
from prim.functions.axes import Axis
from prim.functions.calls import call
from prim.functions.signature import LOSS, PER_ROW, Arguments, Input, Result, Signature
from prim.functions.softmax import TEMPERATURE_SCALAR

ENTROPY = Signature(
    Entropy,
    inputs={"logits": Input("src"), "grad": Input("diff_dst", per_row=True, optional=True)},
    results={"dst": PER_ROW},
    options=("axis",),
    scalars=TEMPERATURE_SCALAR,
)
ENTROPY_WITH_GRADIENT = attrs.evolve(ENTROPY, results={"dst": PER_ROW, "diff_src": Result()})


def checked_kind(value: Any) -> str:
    return checks.choice("kind", value, ALGORITHMS)


def _prepare_divergence(arguments: Arguments) -> None:
    logits = arguments["logits"]
    check_shape("target_logits", arguments["target_logits"], logits.shape)
    arguments["axis"] = class_axis(arguments["axis"], logits.ndim)
    arguments["algorithm"] = arguments["kind"] = checked_kind(arguments["kind"])


DIVERGENCE = Signature(
    Divergence,
    inputs={
        "logits": Input("src"),
        "target_logits": Input("target"),
        "row_mask": Input(convert=as_reals, per_row=True, optional=True),
        "grad": Input("diff_loss", per_row=True, optional=True),
    },
    results={"loss": LOSS},
    options=("axis", "kind", "beta", "reduction"),
    scalars=TEMPERATURE_SCALAR,
    prepare=_prepare_divergence,
)
DIVERGENCE_WITH_GRADIENT = attrs.evolve(
    DIVERGENCE, results={"loss": LOSS, "out": Result("diff_src")}
)


def entropy(logits: Any, axis: Axis = -1, *, temperature: float = 1.0) -> np.ndarray:
    """The entropy of softmax(logits / temperature) in nats, for each row along `axis`.

    `axis` is an axis, several, or None for all. The result is f32 (f64 for f64 logits). A logit of
    -inf adds nothing. Bad arguments raise InvalidArguments.
    """
    return call(ENTROPY, locals())


def divergence(
    logits: Any,
    target_logits: Any,
    *,
    kind: str = "kl",
    beta: float = 0.5,
    axis: int | None = None,
    temperature: float = 1.0,
    row_mask: Any = None,
    reduction: str = "mean",
) -> np.ndarray:
    """How far q, the softmax of `logits`, is from p, that of `target_logits`, at `temperature`.

    `kind` is "kl" for KL(p||q), "reverse_kl" for KL(q||p), or "js" for beta KL(p||m) +
    (1 - beta) KL(q||m), where m = beta p + (1 - beta) q. A row that is False in `row_mask` is
    ignored. `axis`, `reduction` and the result's type are as in `cross_entropy`. Bad arguments
    raise InvalidArguments.
    """
    return call(DIVERGENCE, locals())


def divergence_with_grad(
    logits: Any,
    target_logits: Any,
    *,
    kind: str = "kl",
    beta: float = 0.5,
    axis: int | None = None,
    temperature: float = 1.0,
    row_mask: Any = None,
    reduction: str = "mean",
    out: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """`divergence`, and the gradient of its sum with respect to `logits`.

    The gradient is a new array like the logits, or else `out`, which may be either input.

    The result is `(loss, gradient)`. The other arguments and the errors are `divergence`'s.
    """
    return call(DIVERGENCE_WITH_GRADIENT, locals())
