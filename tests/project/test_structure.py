"""Imports point one way, and no package reaches into another."""

import ast
import collections
import graphlib
import re

from helpers import ROOT

SOURCES = {
    path: ast.parse(path.read_text())
    for folder in ("prim", "benchmarks")
    for path in (ROOT / folder).rglob("*.py")
}
OTHERS_PRIVATE_API = {  # each library's is confined to one file
    "prim/engine/pool.py",
    "prim/interop/torch/eager.py",
    "prim/interop/transformers/fused_loss.py",
    "prim/interop/transformers/internals.py",
}
OTHER_LIBRARIES = {"_softmax_backward_data", "_asdict", "_fields", "_getvalue", "_replace"}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): tree for path, tree in SOURCES.items()}


def imported_modules(tree):
    """Wherever the import stands: at the top, in a function, or for the type checker."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


def test_there_is_no_import_cycle():
    graph = {name: set(imported_modules(tree)) & MODULES.keys() for name, tree in MODULES.items()}
    assert graph["prim.engine.engine"] > {"prim.engine.dispatch"}
    graphlib.TopologicalSorter(graph).prepare()


def test_imports_point_one_way():
    layers = ["prim.desc", "prim.engine", "prim.codegen", "prim.impl"]
    for count, layer in enumerate(layers, 1):
        for name in filter(lambda name: name.startswith(layer), MODULES):
            if name.startswith("prim.impl.njit"):  # it is written as a plugin is
                continue
            for module in imported_modules(MODULES[name]):
                assert not module.startswith("prim") or module.startswith(tuple(layers[:count])), (
                    name
                )
                assert not module.startswith("numba"), name


def test_the_shared_machinery_names_no_op():
    machinery = ("prim.engine", "prim.codegen.rows", "prim.codegen.planning", "prim.codegen.tiles")
    for name in filter(lambda name: name.startswith(machinery), MODULES):
        for module in imported_modules(MODULES[name]):
            assert not re.match(r"prim\.impl\.(simd|ref)|prim\.desc\.(ops|problems)", module), name


def is_private(name):
    return name.startswith("_") and not name.endswith("_") and name not in OTHER_LIBRARIES


def package_of(path):
    """prim/codegen/rows, prim/interop/torch and their like are packages of their own."""
    parts = path.relative_to(ROOT).parts[:-1]
    return parts[:3] if parts[1:2] in (("codegen",), ("impl",), ("interop",)) else parts[:2]


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield from [node.attr] if isinstance(node.ctx, ast.Store) else []


def used_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names)


def test_no_package_touches_anothers_private_names():
    defined = collections.defaultdict(set)
    for path, tree in SOURCES.items():
        defined[package_of(path)].update(defined_names(tree))
    trespasses = {
        f"{path.relative_to(ROOT)}: {name}"
        for path, tree in SOURCES.items()
        if path.relative_to(ROOT).as_posix() not in OTHERS_PRIVATE_API
        for name in filter(is_private, used_names(tree))
        if name not in defined[package_of(path)]
    }
    assert not trespasses
