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


IMPORTERS = {"__import__", "import_module", "import_late", "register_late"}


def imports_by_string(tree):
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [call for call in calls if ast.unparse(call.func).rpartition(".")[2] in IMPORTERS]


def imported_modules(tree):
    """Wherever the import stands: at the top, in a function, for the type checker, or in a string.

    In a module that imports by string, every string that names one of ours counts.
    """
    reads_strings = bool(imports_by_string(tree))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module
        elif reads_strings and isinstance(node, ast.Constant) and node.value in MODULES:
            yield node.value


IMPORTS = {name: set(imported_modules(tree)) for name, tree in MODULES.items()}


def test_imports_by_string_are_seen():
    assert "prim.impl.njit.kernels" in IMPORTS["prim.impl.njit.implementations"]
    assert "prim.impl.simd.softmax.plan" in IMPORTS["prim.impl"]


def test_prim_pieces_no_imported_name_together():
    """The other tests could not follow it."""
    for name in filter(lambda name: name.startswith("prim"), MODULES):
        for call in imports_by_string(MODULES[name]):
            parts = [node for argument in call.args for node in ast.walk(argument)]
            assert not any(isinstance(part, ast.JoinedStr | ast.BinOp) for part in parts), name


def test_no_modules_import_each_other():
    assert IMPORTS["prim.engine.engine"] > {"prim.engine.dispatch"}
    graphlib.TopologicalSorter(IMPORTS).prepare()


def siblings_that_hold(first, second):
    """The two members of one package that these modules lie in. Its __init__ is a member too."""
    left = [*first.split("."), "__init__"]
    right = [*second.split("."), "__init__"]
    depth = 1
    while depth < len(left) and left[:depth] == right[:depth]:
        depth += 1
    return ".".join(left[:depth]), ".".join(right[:depth])


def test_no_packages_import_each_other():
    graph = collections.defaultdict(set)
    for name, imports in IMPORTS.items():
        for module in imports & MODULES.keys():
            importer, imported = siblings_that_hold(name, module)
            graph[importer].add(imported)
    assert "prim.codegen.vector" in graph["prim.codegen.rows"]
    graphlib.TopologicalSorter(graph).prepare()


def test_imports_point_one_way():
    layers = ("prim.desc", "prim.engine", "prim.codegen", "prim.impl", "prim.functions")
    for count, layer in enumerate(layers, 1):
        for name in filter(lambda name: name.startswith(layer), MODULES):
            for module in filter(lambda module: module.startswith("prim"), IMPORTS[name]):
                assert module.startswith(layers[:count]), f"{name} imports {module}"


def test_only_the_packages_for_numba_import_it():
    """It takes a second to load. The pool loads it late, for its threads."""
    importers = {
        ".".join(name.split(".")[:3])
        for name, imports in IMPORTS.items()
        if name.startswith("prim") and any(module.startswith("numba") for module in imports)
    }
    assert importers == {"prim.codegen.numba", "prim.impl.njit", "prim.interop.numba"}


def test_the_shared_machinery_names_no_op():
    machinery = ("prim.engine", "prim.codegen.rows", "prim.codegen.planning", "prim.codegen.tiles")
    for name in filter(lambda name: name.startswith(machinery), MODULES):
        for module in IMPORTS[name]:
            assert not re.match(r"prim\.impl\.(simd|ref)|prim\.desc\.ops", module), name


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
