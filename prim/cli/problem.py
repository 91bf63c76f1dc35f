"""A problem as the command line gives it: op, shape, type and axis."""

import argparse
import re
from typing import Any

from prim.desc import checks
from prim.desc.data_type import arithmetic_type, data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.logsumexp import LogSumExp
from prim.desc.loss import SoftmaxLossBackward, SoftmaxLossForward
from prim.desc.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.desc.reorder import Reorder
from prim.desc.softmax import ALGORITHMS, SoftmaxBackward, SoftmaxForward
from prim.desc.sum import Sum

OPS = (*ALGORITHMS, "softmax_backward", "logsumexp", "loss", "loss_backward", "sum", "reorder")
_MAX_SOURCES = 4096


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,19}([x,][0-9]{1,19})*", text.lower()):
        raise argparse.ArgumentTypeError(f"expected sizes such as 128x1000, got {text!r}")
    return tuple(map(int, re.split("[x,]", text.lower())))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", type=str.lower, choices=OPS, metavar="op", help=", ".join(OPS))
    parser.add_argument("shape", type=_shape, help="such as 128x1000")
    parser.add_argument("--type", "--dtype", default="f32", help="the data type (default: f32)")
    parser.add_argument("--axis", type=int, help="default: the last")
    parser.add_argument("--layout", help="the input's format tag (default: row-major)")
    parser.add_argument("--dst-type", help="the output's data type (default: the op's own)")
    parser.add_argument("--dst-layout", help="the output's format tag (default: the input's)")
    parser.add_argument("--sources", type=int, help="for sum: how many (default: 2)")


def describe(arguments: argparse.Namespace) -> OpDesc[Any]:
    op = arguments.op
    dims = arguments.shape
    if arguments.axis is not None and op in ("sum", "reorder"):
        raise InvalidArguments(f"--axis: {op} has no axis")
    if arguments.sources is not None and (op != "sum" or not 0 < arguments.sources <= _MAX_SOURCES):
        raise InvalidArguments(f"--sources: expected 1 to {_MAX_SOURCES}, and only for sum")
    src = MemoryDesc(dims, data_type_of(arguments.type, "--type"), arguments.layout)
    axis = checks.axis(-1 if arguments.axis is None else arguments.axis, len(dims), "--axis")
    own_type = arithmetic_type(src.data_type) if op == "logsumexp" else src.data_type
    dst_type = data_type_of(arguments.dst_type or own_type, "--dst-type")
    dst = MemoryDesc(dims, dst_type, arguments.dst_layout or "any")
    labels = MemoryDesc(dims[:axis] + dims[axis + 1 :], "s64")
    match op:
        case "softmax" | "log_softmax":
            return SoftmaxForward(src, dst, axis=axis, algorithm=op)
        case "softmax_backward":
            return SoftmaxBackward(src, None, dst, axis=axis)
        case "logsumexp":
            reduced = (*dims[:axis], 1, *dims[axis + 1 :])
            return LogSumExp(
                src, MemoryDesc(reduced, dst_type, arguments.dst_layout or "any"), axis=axis
            )
        case "loss":
            return SoftmaxLossForward(src, labels, diff_src=dst, axis=axis)
        case "loss_backward":
            return SoftmaxLossBackward(labels, dst=src, diff_src=dst, axis=axis)
        case "sum":
            return Sum([src] * (arguments.sources or 2), dst)
    return Reorder(src, src.dense(dst_type) if dst.is_any else dst)
