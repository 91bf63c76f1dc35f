"""What prim's attention must know of a model, and Transformers has no public way to tell."""

import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils import output_capturing


def records_attentions(module: Any, keywords: dict[str, Any]) -> bool:
    """Whether the running model collects the probabilities, by an argument or by its config."""
    collector = output_capturing._active_collector
    if not torch.compiler.is_dynamo_compiling():
        if _is_asked_for_attentions(module):
            return True
    elif not collector.compiling:
        # Only a layer is compiled, and the compiler cannot read what its model has set.
        in_config = getattr(getattr(module, "config", None), "output_attentions", False)
        return bool(keywords.get("output_attentions", in_config))
    return any([name.endswith("attentions") for name in collector.get() or ()])


def _is_asked_for_attentions(module: Any) -> bool:
    """An older model, such as Falcon, takes `output_attentions` and drops it on the way."""
    forwards = _forwards_with_output_attentions(type(module).__module__)
    frame = inspect.currentframe() if forwards else None
    while frame and id(frame.f_code) not in forwards:
        frame = frame.f_back
    return bool(frame and frame.f_locals.get("output_attentions"))


@functools.cache
def _forwards_with_output_attentions(file: str) -> dict[int, CodeType]:
    """The code of each `forward` there that has such an argument, by its id: hashing it is slow."""
    classes = [cls for cls in _subclasses(torch.nn.Module) if cls.__module__ == file]
    codes = [getattr(inspect.unwrap(cls.forward), "__code__", None) for cls in classes]
    return {id(code): code for code in codes if code and "output_attentions" in code.co_varnames}


def supports_sdpa(module: Any) -> bool:
    """Whether the model that an attention module belongs to does. True if it belongs to none."""
    return _supports_sdpa(type(module), type(getattr(module, "config", None)))


@torch.compiler.assume_constant_result  # the compiler cannot trace the search
def _supports_sdpa(module_class: type, config_class: type) -> bool:
    return all(model._supports_sdpa for model in _owners(module_class, config_class))


@functools.cache
def _owners(module_class: type, config_class: type) -> list[Any]:
    """A module does not know its model. These are from its file, with its config if any has it."""
    files = {base.__module__ for base in module_class.__mro__}
    models = [model for model in _subclasses(PreTrainedModel) if model.__module__ in files]
    return [model for model in models if model.config_class is config_class] or models


def attention_name(model: Any) -> str | None:
    """What the model's config has for `attn_implementation`."""
    return model.config._attn_implementation


def calls_attention_interface(model: torch.nn.Module) -> bool:
    """Whether a method of one of its layers looks its attention function up by that name."""
    # Every model's base class names the interface, to check a name against it.
    layers = [module for module in model.modules() if not isinstance(module, PreTrainedModel)]
    classes = {base for layer in layers for base in type(layer).__mro__}
    methods = [each for cls in classes for each in vars(cls).values() if inspect.isfunction(each)]
    codes = [getattr(inspect.unwrap(method), "__code__", None) for method in methods]
    return any(code and "ALL_ATTENTION_FUNCTIONS" in code.co_names for code in codes)


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
