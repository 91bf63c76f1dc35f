"""fuse_attention: puts a loaded model's attention on prim, in whichever way the model allows."""

from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from prim.desc.errors import InvalidArguments, Unimplemented
from prim.desc.locks import import_late
from prim.interop.transformers.internals import attention_name, calls_attention_interface

Model = TypeVar("Model", bound=nn.Module)

_ADAPTERS = {
    "deberta-v2": "prim.interop.transformers.deberta",
    "mpnet": "prim.interop.transformers.mpnet",
}
"""By model type. Each imports its model's code, so it is loaded only when it is needed."""


def fuse_attention(model: Model) -> Model:
    """Make the model compute its attention with prim, and return it.

    A model that uses Transformers' AttentionInterface is set to "prim". DeBERTa-v2, DeBERTa-v3 and
    MPNet get their relative biases as score functions. Any other raises Unimplemented. `model` may
    also be a module that holds such models. Weights and state dicts do not change.
    """
    if not isinstance(model, nn.Module):
        raise InvalidArguments(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    parts = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    are_fused = [_fuse(part) for part in parts]
    if not any(are_fused):
        raise Unimplemented(
            f"fuse_attention: {type(model).__name__} has no attention that can be set through "
            "Transformers' AttentionInterface, and is neither DeBERTa-v2/v3 nor MPNet"
        )
    return model


def _fuse(model: Any) -> bool:
    """Whether its attention now runs on prim."""
    adapter = _ADAPTERS.get(model.config.model_type)
    if adapter and model.base_model is model and hasattr(model, "encoder"):
        import_late(adapter).adapt(model)
        return True
    if not calls_attention_interface(model):
        return False
    model.set_attn_implementation("prim")
    return attention_name(model) == "prim"
