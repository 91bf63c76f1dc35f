"""entropy, and the divergences alone or with their gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import without_axis
from prim.desc.ops.divergence import ALGORITHMS, Divergence, checked_beta
from prim.desc.ops.entropy import Entropy
from prim.desc.ops.labels import checked_reduction, class_axis
from prim.desc.ops.softmax import checked_temperature
from prim.functions import shortcuts
from prim.functions.arguments import Destination, floats, numbers, real_type
from prim.functions.axes import Axis, fold_if_several, run_reducing
from prim.functions.plans import Numbers, Ran, run
from prim.functions.shortcuts import Vetted


def entropy(logits: Any, axis: Axis = -1, *, temperature: float = 1.0) -> np.ndarray:
    """The entropy of softmax(logits / temperature) in nats, for each row along `axis`.

    `axis` is an axis, several, or None for all. The result is f32 (f64 for f64 logits). A logit of
    -inf adds nothing. Bad arguments raise InvalidArguments.
    """
    given_numbers = (checked_temperature(temperature),)

    def vet_and_run() -> Vetted:
        folded = fold_if_several([floats("logits", logits)], axis)
        (rows,) = folded.arrays
        result = np.empty(without_axis(rows.shape, folded.axis), real_type(rows))
        ran = run_reducing(EntropyCall(), folded.axis, [rows], [result], given_numbers)
        return Vetted([result], ran)

    if type(axis) is not int:
        return vet_and_run().results[0]
    return shortcuts.run((EntropyCall, axis), (logits,), None, given_numbers, axis, vet_and_run)[0]


class EntropyCall(NamedTuple):
    """On src and dst; or, for the gradient, on src, diff_dst, dst and diff_src."""

    axis: int = -1

    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> Entropy:
        (temperature,) = numbers
        names = ("src", "dst") if len(mds) == 2 else ("src", "diff_dst", "dst", "diff_src")
        fields: dict[str, Any] = dict(zip(names, mds, strict=True))
        return Entropy(axis=self.axis, temperature=temperature, **fields)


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
    call = DivergenceCall.checked(kind, beta, axis, reduction)
    temperature = checked_temperature(temperature)

    def vet_and_run() -> Vetted:
        pair = LogitPair(call, logits, target_logits, row_mask)
        loss = pair.new_result()
        return Vetted([loss], pair.run(temperature, loss))

    given = (logits, target_logits) if row_mask is None else (logits, target_logits, row_mask)
    return shortcuts.run((divergence, call), given, None, (temperature,), None, vet_and_run)[0]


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
    call = DivergenceCall.checked(kind, beta, axis, reduction)
    temperature = checked_temperature(temperature)

    def vet_and_run() -> Vetted:
        pair = LogitPair(call, logits, target_logits, row_mask)
        loss = pair.new_result()
        gradient = Destination(out, None, pair.inputs)
        ran = pair.run(temperature, loss, gradient.array)
        return Vetted([loss, gradient.finish()], ran)

    given = (logits, target_logits) if row_mask is None else (logits, target_logits, row_mask)
    options = divergence_with_grad, call
    loss, gradient = shortcuts.run(options, given, out, (temperature,), None, vet_and_run)
    return loss, gradient


class DivergenceCall(NamedTuple):
    algorithm: str
    beta: float
    axis: int | None
    reduction: str
    tensors: tuple[str, ...] = ()
    """The arguments that the arrays stand for."""

    @classmethod
    def checked(cls, kind: Any, beta: Any, axis: Any, reduction: Any) -> "DivergenceCall":
        return cls(
            checks.choice("kind", kind, ALGORITHMS),
            checked_beta(beta),
            None if axis is None else checks.integer("axis", axis),
            checked_reduction(reduction),
        )

    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> Divergence:
        (temperature,) = numbers
        fields = self._asdict()
        fields.update(zip(fields.pop("tensors"), mds, strict=True))
        del fields["loss"]
        return Divergence(temperature=temperature, **fields)


class LogitPair:
    """The vetted arguments of a divergence."""

    def __init__(self, call: DivergenceCall, logits: Any, target: Any, row_mask: Any) -> None:
        self._call = call
        self._logits = floats("logits", logits)
        self._arrays = {"src": self._logits, "target": floats("target_logits", target)}
        shape = self._logits.shape
        if self._arrays["target"].shape != shape:
            raise InvalidArguments(
                f"target_logits: expected shape {shape}, got {self._arrays['target'].shape}"
            )
        row_dims = without_axis(shape, class_axis(call.axis, len(shape)))
        self.result_shape = row_dims if call.reduction == "none" else ()
        if row_mask is not None:
            self._arrays["row_mask"] = numbers("row_mask", row_mask)
        self.inputs = list(self._arrays.values())

    def new_result(self) -> np.ndarray:
        return np.empty(self.result_shape, real_type(self._logits))

    def run(
        self,
        temperature: float,
        loss: np.ndarray,
        gradient: np.ndarray | None = None,
        diff_loss: np.ndarray | None = None,
    ) -> Ran | None:
        others = {"diff_loss": diff_loss, "loss": loss, "diff_src": gradient}
        arrays = self._arrays | {name: each for name, each in others.items() if each is not None}
        call = self._call._replace(tensors=tuple(arrays))
        return run(call, tuple(arrays.values()), (temperature,))
