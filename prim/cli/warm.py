"""`prim warm`: fills the kernel cache."""

import argparse

from prim.caches import warm_up
from prim.codegen.compiler.disk import cache_folder
from prim.desc.data_type import data_type_of

PURPOSE = "compile the kernels that some ops can reach, whatever their sizes"


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("ops", nargs="+", type=str.lower, metavar="op", help="such as attention")
    command.add_argument("--type", "--dtype", default="f32", help="the data type (default: f32)")
    command.add_argument("--training", action="store_true", help="also gradients and dropout")


def run(arguments: argparse.Namespace) -> int:
    data_type = data_type_of(arguments.type, "--type")
    for op in arguments.ops:
        warm_up(op, data_type, arguments.training)
    print(f"kernel cache: {cache_folder()}")
    return 0
