"""Formats a pd as one line of the verbose log."""

from typing import Any

from prim.desc.attr import Accumulate, Attr, Binary, Eltwise, Select
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.op_desc import changed_fields
from prim.desc.pd_state import PdState, flatten


def info_line(state: PdState, attr: Attr, prop_kind: str) -> str:
    op = state.op_desc
    tensors = dict(flatten(state.arguments))
    attributes = [f"attr-{name}:{_brief(value)}" for name, value in changed_fields(attr).items()]
    options = [
        f"{name}:{_brief(value)}"
        for name, value in ({"axis": getattr(op, "axis", None)} | op.options()).items()
        if name != "prop_kind" and not isinstance(value, MemoryDesc | None)
    ]
    fields = (
        "cpu",
        op.kind,
        state.impl_name,
        prop_kind,
        " ".join(_tensor(name, md, state.was_any(name)) for name, md in tensors.items()),
        " ".join(attributes),
        " ".join(options),
        next(("x".join(map(str, md.dims)) for md in tensors.values()), ""),
    )
    return ",".join(fields)


def _tensor(name: str, md: MemoryDesc, was_any: bool) -> str:
    facts = {"a": was_any, "p": md.padded_dims != md.dims, "0": md.offset > 0}
    flags = "".join(flag for flag, holds in facts.items() if holds)
    strides = "" if md.same_layout(md.dense()) else "x".join(map(str, md.strides))
    return f"{name}:{md.data_type}:{flags}:blocked:{md.tag}:{strides}"


def _brief(value: Any) -> str:
    if isinstance(value, tuple):
        return "+".join(map(_brief, value))
    if isinstance(value, Binary | Select):
        return f"binary_{value.algorithm}:{value.md.data_type}"
    if isinstance(value, Accumulate):
        return f"sum:{value.scale:g}"
    if isinstance(value, Eltwise):
        return f"eltwise_{value.algorithm}:{value.alpha:g}:{value.beta:g}"
    return str(value).replace(",", ";")
