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
from prim.interop.torch.losses import causal_lm_loss, next_tokens, per_item
from prim.interop.transformers.pending_logits import PendingLogits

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


class _StandIn(nn.Module):
    """Takes the head's place, and gives `PendingLogits`."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear
        self.weight = linear.weight  # models read its type
        self.bias = linear.bias

    def forward(self, hidden: Tensor) -> PendingLogits:
        is_cast = torch.is_autocast_enabled("cpu") and hidden.dtype != torch.float64
        dtype = torch.get_autocast_dtype("cpu") if is_cast else hidden.dtype
        return PendingLogits(hidden, self.linear, dtype)


def _twin(model: Any, loss_function: Callable[..., Tensor]) -> Any:
    twin = object.__new__(type(model))
    twin.__dict__.update(model.__dict__)
    twin._modules = {**model._modules, _head_name(model): _StandIn(model.get_output_embeddings())}
    twin.loss_function = loss_function
    twin.training = True
    return twin


@torch.inference_mode(False)
def _probe(model: Any) -> None:
    """Refuse at once a model whose every call would fail, or would fuse nothing."""
    tokens = torch.arange(4).unsqueeze(0) % len(model.get_output_embeddings().weight)
    given = []

    def loss_function(logits: Any, *_: Any, **__: Any) -> Tensor:
        given.append(logits)
        return torch.zeros(())

    twin = _twin(model, loss_function)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        try:
            type(model).forward(twin, input_ids=tokens, labels=tokens, return_dict=True)
        except Exception as error:
            _refuse(model, f"a trial on four tokens raised {error!r}")
    if not any(isinstance(logits, PendingLogits) for logits in given):
        _refuse(model, "it does not give its head's logits to its loss_function")


def _fused_loss(
    own_loss: Callable[..., Tensor],
    logits: Any,
    labels: Tensor,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """What the model's loss function `own_loss` would give."""
    if not isinstance(logits, PendingLogits):  # those of a second head
        return own_loss(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **others
        )
    options = others if own_loss is causal_lm_loss else {}  # Transformers' own loss takes none
    loss = logits.cross_entropy(
        next_tokens(labels, ignore_index) if shift_labels is None else shift_labels,
        softcap=options.get("softcap"),
        temperature=options.get("temperature", 1.0),
        z_loss=options.get("z_loss", 0.0),
        reduction="mean" if num_items_in_batch is None else "sum",
        ignore_index=ignore_index,
    )
    return per_item(loss, num_items_in_batch).float()  # as Transformers', even in f64


def _fused_forward(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    twin = _twin(model, functools.partial(_fused_loss, model.loss_function))
    before = dict(twin.__dict__)
    output = model._unfused_class.forward(twin, *args, **kwargs)
    for name, value in twin.__dict__.items():  # such as a count of steps that `forward` keeps
        if name not in before or value is not before[name]:
            setattr(model, name, value)
    if isinstance(output, tuple):
        return tuple(None if isinstance(each, PendingLogits) else each for each in output)
    kept = {name: each for name, each in output.items() if not isinstance(each, PendingLogits)}
    return type(output)(**kept)
