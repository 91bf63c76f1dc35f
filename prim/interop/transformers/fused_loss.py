"""Makes a causal language model train through `linear_cross_entropy`.

The model's class is changed to a subclass that overrides `forward`. An ordinary method keeps
working in copies and wrappers, where one stored on the instance would run the original model.

The model's own `forward` still runs, but on a shallow copy, the *twin*, whose head and loss
function are replaced. So whatever else it does, such as adding a router's loss, still happens.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from prim.desc.errors import InvalidArguments, Unimplemented
from prim.interop.torch.linear import linear_cross_entropy
from prim.interop.torch.losses import causal_lm_loss, next_tokens, per_item
from prim.interop.transformers.logit_transform import logit_transform

_PROBE_SPREADS = (1.0, 10.0, 100.0, 1.0)
"""Those of the logits at each position of the probe. The last position has no label."""
_USES_LOGITS = "fuse_loss makes no logits, but the model uses them outside its loss_function"
_UNPICKLING = "unpickling"
"""A pickle calls `fuse_loss((_UNPICKLING, cls))` for an empty model, to name nothing private."""


def fuse_loss(model: Any) -> Any:
    """Make a causal language model compute its training loss without the full logits.

    It changes the model and returns it. In training mode, a call with `labels` then gives the same
    loss and gradients, and None as `logits`. Every other call is as before. If prim cannot
    reproduce the model's head and loss, it raises Unimplemented and changes nothing. If the head or
    the loss is replaced later, as by LoRA, the model warns once and computes the unfused loss.
    """
    match model:
        case (str() as tag, type() as cls) if tag == _UNPICKLING:
            return object.__new__(_fused_class(cls))
    if not isinstance(model, PreTrainedModel):
        raise InvalidArguments(
            f"model: expected a Transformers model, got {type(model).__name__}; "
            "call fuse_loss before wrapping it"
        )
    if hasattr(model, "_unfused_class"):
        return model
    if "forward" in vars(model):
        _refuse(model, "its forward method has been replaced; call fuse_loss before that")
    if reason := _obstacle(model):
        _refuse(model, reason)
    _probe(model)
    model.__class__ = _fused_class(model.__class__)
    return model


@functools.cache
def _fused_class(unfused: Any) -> Any:
    class Fused(unfused):
        # Transformers saves these names, and looks up a class's source and settings by them.
        __module__ = unfused.__module__
        __qualname__ = unfused.__qualname__
        __doc__ = unfused.__doc__
        _unfused_class = unfused
        _warned_of_unfused_loss = False

        @functools.wraps(unfused.__init__)  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            if type(self) is Fused:  # `type(model)(config)` is a new model, which had no probe
                self.__class__ = unfused
            unfused.__init__(self, *args, **kwargs)

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            labels = kwargs.get("labels", dict(zip(positional, args, strict=False)).get("labels"))
            if self.training and labels is not None:
                reason = _obstacle(self)
                if reason is None:
                    return _fused_forward(self, args, kwargs)
                if not self._warned_of_unfused_loss:
                    _warn_of_unfused_loss(unfused.__name__, reason)
                    self._warned_of_unfused_loss = True
            return unfused.forward(self, *args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> Any:
            if type(self) is not Fused:  # another library has made a subclass in turn
                return super().__reduce_ex__(protocol)
            return fuse_loss, ((_UNPICKLING, unfused),), self.__getstate__()

        def __setstate__(self, state: dict[str, Any]) -> None:
            super().__setstate__(state)
            if isinstance(vars(self).get("forward"), _FusedForward):
                del self.__dict__["forward"]

    # Trainer and `generate` read the signature. With `functools.wraps`, accelerate's
    # `unwrap_model` would follow `__wrapped__` and take the fusion off.
    signature = inspect.signature(unfused.forward)
    positional = tuple(signature.parameters)[1:]
    vars(Fused.forward)["__signature__"] = signature
    Fused.forward.__doc__ = unfused.forward.__doc__
    Fused.__name__ = unfused.__name__
    return Fused


class _FusedForward:
    """The `forward` in a model that 0.2.0 pickled. Loading it gives the model its fused class."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._model = state["_model"]
        self._model.__class__ = _fused_class(self._model.__class__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A wrapper that was pickled with the model, such as accelerate's hook, still calls it."""
        return type(self._model).forward(self._model, *args, **kwargs)

    def __reduce__(self) -> Any:
        return getattr, (self._model, "forward")


def _refuse(model: Any, reason: str) -> NoReturn:
    raise Unimplemented(f"fuse_loss cannot reproduce the loss of {type(model).__name__}: {reason}")


@torch.compiler.assume_constant_result  # so it runs while compiling, and breaks no graph
def _warn_of_unfused_loss(name: str, reason: str) -> None:
    warnings.warn(f"fuse_loss: {name} computes the unfused loss, because {reason}", stacklevel=2)


def _head_name(model: Any) -> str | None:
    head = model.get_output_embeddings()
    for name, child in model._modules.items():
        if child is not None and child is head:
            return name
    return None


def _obstacle(model: Any) -> str | None:
    """Why the loss cannot be fused. Each call asks again, since a fused model can be changed."""
    head = model.get_output_embeddings()
    kind = type(head)
    if head is None:
        return "it has no language-model head"
    if kind is not nn.Linear:
        return f"its head is a {kind.__module__}.{kind.__name__}, not a plain torch.nn.Linear"
    if _head_name(model) is None:
        return "its head is inside another module"
    if _has_hooks(head):
        return "its head has hooks, which would not run"
    if "forward" in vars(head):
        return "its head's forward method has been replaced"
    if model.loss_function not in (ForCausalLMLoss, causal_lm_loss):
        return "its loss_function is not the plain next-token loss"
    return None


def _has_hooks(linear: nn.Linear) -> bool:
    kinds = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    own = [getattr(linear, f"_{kind}") for kind in kinds]
    of_every_module = [getattr(nn.modules.module, f"_global_{kind}") for kind in kinds]
    return any(own + of_every_module)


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
        self.bias = linear.bias
        self.logits = logits

    def forward(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        if self.logits is not None:
            return self.logits
        if torch.compiler.is_exporting():  # export takes no subclass; lowering drops unused logits
            return nn.functional.linear(hidden, self.weight, self.bias)
        return hidden.new_empty(*hidden.shape[:-1], 0).as_subclass(_NoLogits)


def _twin(model: Any, stand_in: _StandIn, loss_function: Callable[..., Tensor]) -> Any:
    twin = object.__new__(type(model))
    twin.__dict__.update(model.__dict__)
    twin._modules = {**model._modules, _head_name(model): stand_in}
    twin.loss_function = loss_function
    twin.training = True
    return twin


@torch.inference_mode(False)
def _probe(model: Any) -> None:
    """Give the model known logits, and see that its loss depends on them just as prim's does."""
    head = model.get_output_embeddings()
    softcap, temperature = logit_transform(model)
    classes = len(head.weight)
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
        twin = _twin(model, _StandIn(head, given), loss_function)
        return type(model).forward(twin, input_ids=tokens, labels=tokens, return_dict=True).loss

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        try:
            (theirs,) = torch.autograd.grad(trial(logits, own_loss), logits)
            trial(None, lambda *_, **__: torch.zeros(()))
        except Exception as error:
            _refuse(model, f"a trial on four tokens raised {error!r}")
        loss = causal_lm_loss(logits, tokens, softcap=softcap, temperature=temperature)
        (ours,) = torch.autograd.grad(loss, logits)
    if len(calls) != 1:
        _refuse(model, "it does not compute its loss with its loss_function")
    if not torch.allclose(ours, theirs, rtol=1e-3, atol=1e-6 / temperature):
        _refuse(
            model,
            f"its loss is not the cross entropy with {softcap=} and {temperature=}, "
            "which is what prim reads from its config",
        )


def _fused_forward(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    head = model.get_output_embeddings()
    softcap, temperature = logit_transform(model)
    stand_in = _StandIn(head)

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
            head.weight,
            targets.flatten(),
            head.bias,
            reduction="mean" if num_items_in_batch is None else "sum",
            ignore_index=ignore_index,
            softcap=softcap,
            temperature=temperature,
        )
        return per_item(loss, num_items_in_batch).float()  # as Transformers', even in f64

    twin = _twin(model, stand_in, loss_function)
    before = dict(twin.__dict__)
    output = model._unfused_class.forward(twin, *args, **kwargs)
    for name, value in twin.__dict__.items():  # such as a count of steps that `forward` keeps
        if name not in before or value is not before[name]:
            setattr(model, name, value)
    if isinstance(output, tuple):
        loss, _logits, *others = output
        return loss, None, *others
    return type(output)(**{name: value for name, value in output.items() if name != "logits"})
