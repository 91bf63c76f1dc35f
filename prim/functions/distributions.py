"""entropy, and the divergences alone or with their gradient."""

from typing import Any

import attrs
import numpy as np

from prim.desc import checks
from prim.desc.ops.divergence import ALGORITHMS, Divergence, checked_beta
from prim.desc.ops.entropy import Entropy
from prim.desc.ops.labels import checked_reduction, class_axis
from prim.functions.arguments import as_reals, check_shape
from prim.functions.axes import Axis
from prim.functions.calls import call
from prim.functions.signature import (
    LOSS,
    PER_ROW,
    Fields,
    Input,
    Result,
    Signature,
    Tensors,
    unchecked,
)
from prim.functions.softmax import TEMPERATURE_NUMBER

ENTROPY = Signature(
    Entropy,
    inputs={"src": Input("logits"), "diff_dst": Input("grad", per_row=True, optional=True)},
    results={"dst": PER_ROW},
    options={"axis": unchecked},
    numbers=TEMPERATURE_NUMBER,
    varying="last axis",
)
ENTROPY_WITH_GRADIENT = attrs.evolve(ENTROPY, results={"dst": PER_ROW, "diff_src": Result()})


def checked_kind(value: Any) -> str:
    return checks.choice("kind", value, ALGORITHMS)


def _prepare_divergence(inputs: Tensors, fields: Fields) -> None:
    check_shape("target_logits", inputs["target"], inputs["src"].shape)
    fields["axis"] = class_axis(fields["axis"], inputs["src"].ndim)


DIVERGENCE = Signature(
    Divergence,
    inputs={
        "src": Input("logits"),
        "target": Input("target_logits"),
        "row_mask": Input("row_mask", as_reals, per_row=True, optional=True),
        "diff_loss": Input("grad", per_row=True, optional=True),
    },
    results={"loss": LOSS},
    options={
        "axis": unchecked,
        "algorithm": checked_kind,
        "beta": checked_beta,
        "reduction": checked_reduction,
    },
    numbers=TEMPERATURE_NUMBER,
    prepare=_prepare_divergence,
)
DIVERGENCE_WITH_GRADIENT = attrs.evolve(DIVERGENCE, results={"loss": LOSS, "diff_src": Result()})


def entropy(logits: Any, axis: Axis = -1, *, temperature: float = 1.0) -> np.ndarray:
    """The entropy of softmax(logits / temperature) in nats, for each row along `axis`.

    `axis` is an axis, several, or None for all. The result is f32 (f64 for f64 logits). A logit of
    -inf adds nothing. Bad arguments raise InvalidArguments.
    """
    return call(ENTROPY, {"src": logits}, {"axis": axis, "temperature": temperature})["dst"]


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
    tensors = {"src": logits, "target": target_logits, "row_mask": row_mask}
    fields = {
        "algorithm": kind,
        "beta": beta,
        "axis": axis,
        "temperature": temperature,
        "reduction": reduction,
    }
    return call(DIVERGENCE, tensors, fields)["loss"]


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
    tensors = {"src": logits, "target": target_logits, "row_mask": row_mask, "diff_src": out}
    fields = {
        "algorithm": kind,
        "beta": beta,
        "axis": axis,
        "temperature": temperature,
        "reduction": reduction,
    }
    results = call(DIVERGENCE_WITH_GRADIENT, tensors, fields)
    return results["loss"], results["diff_src"]
