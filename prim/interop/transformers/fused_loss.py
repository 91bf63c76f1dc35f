"""Makes a causal language model train through `linear_cross_entropy`.

The model's own `forward` still runs, but on a shallow twin with another head and loss function.
So whatever else it does, such as adding a router's loss, stays.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from prim.desc.errors import InvalidArguments, Unimplemented
from prim.interop.torch.linear import linear_cross_entropy
from prim.interop.torch.losses import causal_lm_loss, next_tokens, per_item

_PROBE_SPREADS = (1.0, 10.0, 100.0, 1.0)
"""Those of the logits at each position of the probe. The last position has no label."""
_USES_LOGITS = "fuse_loss makes no logits, but the model uses them outside its loss_function"


def fuse_loss(model: Any) -> Any:
    """Make a causal language model compute its training loss without the full logits.

    It changes the model and returns it. In training mode, a call with `labels` then gives the same
    loss and gradients, and None as `logits`. Every other call is as before. If prim cannot
    reproduce the model's head and loss, it raises Unimplemented and changes nothing.
    """
    if not isinstance(model, PreTrainedModel):
        raise InvalidArguments(
            f"model: expected a Transformers model, got {type(model).__name__}; "
            "call fuse_loss before wrapping it"
        )
    if isinstance(model.forward, _FusedForward):
        return model
    if "forward" in vars(model):
        _refuse(model, "its forward method has been replaced; call fuse_loss before that")
    _probe(model)
    model.forward = _FusedForward(model)
    return model


def _refuse(model: Any, reason: str) -> NoReturn:
    raise Unimplemented(f"fuse_loss cannot reproduce the loss of {type(model).__name__}: {reason}")


class _Head(NamedTuple):
    """How a model gets from its last hidden states to the logits of its loss."""

    name: str
    linear: nn.Linear
    softcap: float | None
    temperature: float


def _head_of(model: Any) -> _Head:
    """Found anew for each call, since a model can be changed after it was fused."""
    linear = model.get_output_embeddings()
    names = [name for name, child in model.named_children() if child is linear]
    if not names:
        _refuse(model, "it has no language-model head of its own")
    if type(linear) is not nn.Linear:
        _refuse(model, f"its head is a {type(linear).__name__}, not a plain torch.nn.Linear")
    if _has_hooks(linear):
        _refuse(model, "its head has hooks, which would not run")
    if model.loss_function not in (ForCausalLMLoss, causal_lm_loss):
        _refuse(model, "its loss_function is not the plain next-token loss")
    config = model.config.get_text_config()
    divisor = getattr(config, "logits_scaling", None) or 1.0
    factor = getattr(config, "logit_scale", None) or 1.0
    softcap = getattr(config, "final_logit_softcapping", None)
    return _Head(names[0], linear, softcap, divisor / factor)


def _has_hooks(linear: nn.Linear) -> bool:
    kinds = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    own = [getattr(linear, f"_{kind}") for kind in kinds]
    of_every_module = [getattr(nn.modules.module, f"_global_{kind}") for kind in kinds]
    return any(own + of_every_module) or "forward" in vars(linear)


class _NoLogits(Tensor):
    """Logits of no classes. A model may scale or cast them, but must take nothing from them."""

    @classmethod
    def __torch_function__(cls, *call: Any, **keywords: Any) -> Any:  # type: ignore[override]
        try:
            result = super().__torch_function__(*call, **keywords)
        except (IndexError, RuntimeError) as error:
            raise Unimplemented(_USES_LOGITS) from error
        if isinstance(result, Tensor) and result.numel():
            raise Unimplemented(_USES_LOGITS)
        return result


class _StandIn(nn.Module):
    """Takes the head's place, and keeps the hidden states. It gives `logits`, or `_NoLogits`."""

    def __init__(self, linear: nn.Linear, logits: Tensor | None = None) -> None:
        super().__init__()
        self.weight = linear.weight  # models read its type
        self.logits = logits

    def forward(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        if self.logits is not None:
            return self.logits
        return hidden.new_empty(*hidden.shape[:-1], 0).as_subclass(_NoLogits)


def _twin(model: Any, head: _Head, stand_in: _StandIn, loss_function: Callable[..., Tensor]) -> Any:
    twin = copy.copy(model)
    twin._modules = model._modules | {head.name: stand_in}
    twin.loss_function = loss_function
    twin.training = True
    return twin


@torch.inference_mode(False)
def _probe(model: Any) -> None:
    """Give the model known logits, and see that its loss depends on them just as prim's does."""
    head = _head_of(model)
    classes = len(head.linear.weight)
    generator = torch.Generator().manual_seed(0)
    rows = [
        torch.randn(classes, generator=generator, dtype=torch.float32) * spread
        for spread in _PROBE_SPREADS
    ]
    logits = torch.stack(rows).unsqueeze(0).requires_grad_()
    tokens = torch.arange(len(rows)).unsqueeze(0) % classes
    calls = []

    def own_loss(*arguments: Any, **keywords: Any) -> Tensor:
        calls.append(arguments)
        return ForCausalLMLoss(*arguments, **keywords)

    def trial(given: Tensor | None, loss_function: Callable[..., Tensor]) -> Tensor:
        twin = _twin(model, head, _StandIn(head.linear, given), loss_function)
        return type(model).forward(twin, input_ids=tokens, labels=tokens, return_dict=True).loss

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        try:
            (theirs,) = torch.autograd.grad(trial(logits, own_loss), logits)
            trial(None, lambda *_, **__: torch.zeros(()))
        except Exception as error:
            _refuse(model, f"a trial on four tokens raised {error!r}")
        loss = causal_lm_loss(logits, tokens, softcap=head.softcap, temperature=head.temperature)
        (ours,) = torch.autograd.grad(loss, logits)
    if len(calls) != 1:
        _refuse(model, "it does not compute its loss with its loss_function")
    if not torch.allclose(ours, theirs, rtol=1e-3, atol=1e-6 / head.temperature):
        _refuse(model, "it does more to its logits than a softcap or a scale")


class _FusedForward:
    """A model's `forward`. Unlike a closure, it follows the model when that is copied."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @property
    def __wrapped__(self) -> Any:
        """Trainer and `generate` read its signature."""
        return type(self._model).forward.__get__(self._model)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        model = self._model
        if not model.training or self._labels(arguments, keywords) is None:
            return self.__wrapped__(*arguments, **keywords)
        head = _head_of(model)
        stand_in = _StandIn(head.linear)

        def loss_function(
            logits: Tensor,
            labels: Tensor,
            vocab_size: int,
            num_items_in_batch: Tensor | int | None = None,
            ignore_index: int = -100,
            shift_labels: Tensor | None = None,
            **_model_arguments: Any,
        ) -> Tensor:
            targets = next_tokens(labels, ignore_index) if shift_labels is None else shift_labels
            loss = linear_cross_entropy(
                stand_in.hidden.flatten(0, -2),
                head.linear.weight,
                targets.flatten(),
                head.linear.bias,
                reduction="mean" if num_items_in_batch is None else "sum",
                ignore_index=ignore_index,
                softcap=head.softcap,
                temperature=head.temperature,
            )
            return per_item(loss, num_items_in_batch).float()  # as Transformers', even in f64

        twin = _twin(model, head, stand_in, loss_function)
        before = vars(twin).copy()
        output = type(model).forward(twin, *arguments, **keywords)
        for name, value in vars(twin).items():  # such as a count of steps that `forward` keeps
            if name not in before or value is not before[name]:
                vars(model)[name] = value
        if isinstance(output, tuple):
            loss, _logits, *others = output
            return loss, None, *others
        return type(output)(**{name: value for name, value in output.items() if name != "logits"})

    def _labels(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor | None:
        if "labels" in keywords or not arguments:
            return keywords.get("labels")
        return inspect.signature(self.__wrapped__).bind_partial(*arguments).arguments.get("labels")
