"""Makes the function of a plugin's op an operator, with autograd."""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from prim.desc import checks
from prim.desc.errors import InvalidArguments, Unimplemented
from prim.functions.for_new_ops import OpFunction
from prim.functions.signature import Arguments
from prim.interop.torch import derived
from prim.interop.torch.bridge import Run, check_tensor
from prim.interop.torch.operator import Operator


def function(
    function: OpFunction,
    *,
    backward: "TorchFunction | None" = None,
    formula: Callable[..., Any] | None = None,
) -> "TorchFunction":
    """A result of `prim.function`, as a custom op on tensors.

    `backward` is another result of this function. It takes, by name, any of the op's inputs,
    outputs and options, and `diff_<output>`; it gives `diff_<input>`. `formula` is the op in plain
    PyTorch, for all the derivatives that `backward` does not give. Arguments that do not fit
    together raise InvalidArguments.
    """
    if not isinstance(function, OpFunction):
        raise InvalidArguments(f"function: expected a result of prim.function, got {function!r}")
    if not isinstance(backward, TorchFunction | None):
        raise InvalidArguments(
            f"backward: expected a result of prim.interop.torch.function, got {backward!r}"
        )
    if not (formula is None or callable(formula)):
        raise InvalidArguments(f"formula: expected a function, got {formula!r}")
    return TorchFunction(function, backward, formula)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidArguments(f"{name}: expected a string, got {value!r}")
    return value


class _OptionType(NamedTuple):
    in_schema: str
    check: Callable[[str, Any], Any]


_OPTION_TYPES = {
    "float": _OptionType("float", checks.real),
    "int": _OptionType("SymInt", checks.integer),
    "bool": _OptionType("bool", checks.flag),
    "str": _OptionType("str", _text),
}


def _option_type(field: Any) -> _OptionType:
    if field.name in ("dtype", "numbers"):  # the bridge and the operator give them a meaning
        raise InvalidArguments(f"{field.name}: an option for PyTorch needs another name")
    annotation = getattr(field.type, "__name__", field.type)
    if annotation not in _OPTION_TYPES:
        raise InvalidArguments(
            f"{field.name}: expected one of the annotations {', '.join(_OPTION_TYPES)}; "
            f"got {field.type!r}"
        )
    return _OPTION_TYPES[annotation]


class TorchFunction:
    """What `function` gives. It takes the same arguments as the function of arrays."""

    def __init__(
        self,
        on_arrays: OpFunction,
        backward: "TorchFunction | None",
        formula: Callable[..., Any] | None,
    ) -> None:
        signature = on_arrays.signature
        fields = attrs.fields_dict(signature.op)
        self.__name__ = on_arrays.__name__
        self.__doc__ = on_arrays.__doc__
        self._on_arrays = on_arrays
        self._backward = backward
        self._formula = formula
        self._is_optional = {name: role.optional for name, role in signature.inputs.items()}
        self._options = {
            n: _option_type(fields[n]) for n in (*signature.options, *signature.scalars)
        }
        self._parameters = [*signature.inputs, *self._options]
        self._outputs = list(signature.results)
        self._detached: list[str] = []
        if backward:
            self._check_backward(backward)
        if backward and not formula:
            self._detached = [n for n in self._outputs if f"diff_{n}" not in backward._parameters]
        self._operator = self._new_operator()

    def _check_backward(self, backward: "TorchFunction") -> None:
        known = [*self._parameters, *self._outputs, *(f"diff_{name}" for name in self._outputs)]
        gradients = [f"diff_{name}" for name in self._is_optional]
        for verb, names, allowed in (
            ("takes", backward._parameters, known),
            ("gives", backward._outputs, gradients),
        ):
            if unknown := [name for name in names if name not in allowed]:
                raise InvalidArguments(
                    f"backward: {verb} {unknown[0]}, which is not among {', '.join(allowed)}"
                )

    def _new_operator(self) -> Any:
        op = self._on_arrays.signature.op
        schema = [f"Tensor{'?' * optional} {name}" for name, optional in self._is_optional.items()]
        schema += [f"{kind.in_schema} {name}" for name, kind in self._options.items()]
        returns = "Tensor" if len(self._outputs) == 1 else "Tensor[]"
        # An op's `kind` may be another op's too.
        name = re.sub(r"\W", "_", f"plugin.{op.__module__}.{op.__qualname__}")
        parameters = ", ".join(schema)
        made = Operator(self._compute, parameters, returns, formula=self._by_formula, name=name)
        made.differentiate(self._gradients, self._save)
        return made

    def __call__(self, /, *tensors: Any, **named: Any) -> Any:
        arguments = self._on_arrays.bind(tensors, named)
        for name, optional in self._is_optional.items():
            if not (optional and arguments[name] is None):
                check_tensor(name, arguments[name], floating=False)
        for name, kind in self._options.items():
            arguments[name] = kind.check(name, arguments[name])
        return self._apply(arguments)

    def _apply(self, arguments: Arguments) -> Any:
        """They are not checked: in a compiled backward pass, a float is a tensor."""
        found = self._operator.apply(arguments)
        if len(self._outputs) == 1:
            return found
        pairs = zip(self._outputs, found, strict=True)
        return tuple([each.detach() if name in self._detached else each for name, each in pairs])

    def _compute(self, run: Run, arguments: Arguments) -> Any:
        """The results are contiguous, and a pd may lay its outputs out as its inputs are."""
        signature = self._on_arrays.signature
        tensors = {name: each.contiguous() for name, each in signature.present(arguments).items()}
        found = run(signature, arguments | tensors)
        return found if len(self._outputs) == 1 else list(found)

    def _by_formula(self, arguments: Arguments) -> Any:
        if self._formula is None:
            raise Unimplemented(
                f"{self.__name__}: this derivative or transform needs the op's `formula`"
            )
        found = self._formula(**{name: arguments[name] for name in self._parameters})
        return found if len(self._outputs) == 1 else list(found)

    def _save(self, _arguments: Arguments, *outputs: Tensor) -> Arguments:
        """Of several outputs any may go unused, and then gives its shape to a gradient of zeros."""
        taken = self._backward._parameters if self._backward else []
        return {
            name: output
            for name, output in zip(self._outputs, outputs, strict=True)
            if name in taken or (len(outputs) > 1 and f"diff_{name}" in taken)
        }

    def _gradients(self, saved: Arguments, needed: Collection[str], grad: Any) -> Arguments:
        grads = [grad] if len(self._outputs) == 1 else grad
        pairs = zip(self._outputs, grads, strict=True)
        incoming = {n: each for n, each in pairs if each is not None and n not in self._detached}
        backward = self._backward
        if not (
            backward
            and all(f"diff_{name}" in backward._parameters for name in incoming)
            and all(f"diff_{name}" in backward._outputs for name in needed)
        ):
            found = derived.gradients(self._by_formula, saved, list(needed), grads)
            return dict(zip(needed, found, strict=True))
        known = saved | {f"diff_{name}": each for name, each in incoming.items()}
        for name in set(self._outputs) - incoming.keys():
            if f"diff_{name}" in backward._parameters:
                known[f"diff_{name}"] = torch.zeros_like(saved[name])
        found = backward._apply({name: known.get(name) for name in backward._parameters})
        results = [found] if len(backward._outputs) == 1 else found
        by_name = dict(zip(backward._outputs, results, strict=True))
        return {name: by_name[f"diff_{name}"] for name in needed}

    def __repr__(self) -> str:
        return f"<prim function of {self._on_arrays.signature.op.__name__}, for PyTorch>"
