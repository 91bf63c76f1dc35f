"""Compiling ahead of the first calls.

It plans a grid of problems that lies on both sides of every planner's thresholds, which needs no
data, and builds those that bring a new kernel.
"""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any

from tqdm import tqdm

from prim.desc import checks
from prim.desc.data_type import DataType, arithmetic_type, data_type_of
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.ops.loss import SoftmaxLossBackward
from prim.desc.primitive_desc import PrimitiveDesc, Problem, state_of
from prim.engine.primitive import Primitive
from prim.functions import engines
from prim.impl.simd.base import Simd
from prim.testing.problems import COMMANDS
from prim.testing.problems.base import AXIS, Request
from prim.testing.problems.rowwise import RowwiseProblems

_OPS = tuple(sorted(COMMANDS.keys() - set(RowwiseProblems.commands)))
_GRADIENTS: dict[str, tuple[str, dict[str, Any]]] = {
    "attention": ("attention_backward", {}),
    "softmax": ("softmax_backward", {}),
    "log_softmax": ("log_softmax_backward", {}),
    "logsumexp": ("softmax", {"masked_rows": "zero"}),
    "cross_entropy": ("cross_entropy_with_grad", {}),
    "divergence": ("divergence_with_grad", {}),
}
"""The command, and its options, that gives each op's gradient."""
_ROWS = 1, 2, 100, 100_000
_LENGTHS = 1, 4, 16, 50, 100, 500, 1000, 5000, 20_000, 100_000, 1_000_000, 10_000_000
_COLUMNS = 2, 4, 8, 12, 16, 24, 32, 64, 100, 256, 512, 1024, 4096
_QUERIES = 1, 4, 100
_HEAD_SIZES = 64, 80, 72, 66


def compile_ahead(op: str, dtype: Any, training: bool) -> None:
    op = checks.choice("op", op, _OPS)
    data_type = data_type_of(dtype, "dtype")
    engine = engines.current().engine
    seen: set[Hashable] = set()
    with_new_kernels = []
    for problem in _problems(op, data_type, checks.flag("training", training)):
        pd = engine.primitive_desc(*problem)
        if new := _kernels(pd) - seen:
            seen |= new
            with_new_kernels.append(pd)
    for pd in tqdm(with_new_kernels, desc=f"{op} {data_type}", unit="variant"):
        Primitive(pd)


def _kernels(pd: PrimitiveDesc[Any]) -> set[Hashable]:
    impl = state_of(pd).impl
    if isinstance(impl, Simd):
        return {(stage.kernel, stage.options) for stage in impl.launch.stages}
    return {(type(pd), pd.impl_name)}


def _problems(op: str, data_type: DataType, training: bool) -> Iterator[Problem]:
    commands: list[tuple[str, dict[str, Any]]] = [(op, {})]
    if training and op in _GRADIENTS:
        commands.append(_GRADIENTS[op])
    for command, options in commands:
        problems = COMMANDS[command]
        if command.startswith("attention"):
            requests = _attention_requests(command, data_type, training)
        else:
            requests = _row_requests(command, data_type, options)
        for request in requests:
            desc = problems.from_command(request)
            yield Problem(desc, problems.attr_from_command(request))
            if command == "cross_entropy_with_grad":
                yield Problem(_as_autograd_asks(desc))


def _as_autograd_asks(forward: Any) -> SoftmaxLossBackward:
    src = forward.src
    diff_loss = MemoryDesc((), arithmetic_type(src.data_type))
    return SoftmaxLossBackward(forward.labels, src=src, diff_src=src, diff_loss=diff_loss, axis=1)


def _attention_requests(command: str, data_type: DataType, training: bool) -> Iterator[Request]:
    # A float mask takes the same kernels as a bool one.
    masks: list[dict[str, Any]] = [{}, {"mask": MemoryDesc((), DataType.bool)}]
    dropouts = [{}, {"dropout": 0.5}] if training else [{}]
    for queries, size, mask, dropout in itertools.product(_QUERIES, _HEAD_SIZES, masks, dropouts):
        query = MemoryDesc((1, 2, queries, size), data_type)
        options = {"keys": 100, **mask, **dropout}
        yield Request(command, query, 3, None, "any", options)
        if command == "attention":  # on AMX, the logsumexp takes a more exact exponential
            yield Request(command, query, 3, None, "any", options | {"return_logsumexp": True})


def _row_requests(command: str, data_type: DataType, options: dict[str, Any]) -> Iterator[Request]:
    shapes: list[tuple[int, ...]] = list(itertools.product(_ROWS, _LENGTHS))
    if AXIS in COMMANDS[command].command_options:
        shapes += itertools.product((1, 100), _LENGTHS, _COLUMNS)
    for dims in shapes:
        yield Request(command, MemoryDesc(dims, data_type), 1, None, "any", options)
