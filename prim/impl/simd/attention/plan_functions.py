"""Plans the score and mask functions, and the gradients of their tables."""

import math
from collections.abc import Sequence
from typing import Any

from prim.codegen.elements.analysis import Function, Table, analyse
from prim.codegen.planning.launch_plan import LaunchPlan
from prim.codegen.planning.scratch import Region
from prim.codegen.programs.elements import Derived, derive
from prim.codegen.tiles.tensor import table
from prim.desc.data_type import DataType
from prim.desc.errors import Unimplemented
from prim.desc.layout.strides import dense_strides
from prim.desc.ops.attention.descriptors import AttentionPrimitiveDesc
from prim.desc.ops.rowwise.program import Program
from prim.impl.simd.attention.call import Options
from prim.impl.simd.attention.table_gradients import GradientLayout

_USUAL_INDEX = 2**24
"""Below this, sums and small multiples of indices fit in 32-bit lanes."""
_LAST_FAULT = 28


class FunctionPlanner:
    def __init__(self, pd: AttentionPrimitiveDesc[Any], launch: LaunchPlan, real: DataType) -> None:
        self._pd = pd
        self._launch = launch
        self._real = real
        self._tables = []
        for number, md in enumerate(pd.op_desc.tables):
            name = f"table {number}"
            launch.values[name] = table(launch.slots["tables"] + number, md, md.ndims)
            fault = 2 << min(number, _LAST_FAULT)
            is_large = md.nbytes >= 2**31 or any(extent >= 2**31 for extent in md.dims)
            self._tables.append(Table(name, md.data_type, is_large, fault))
            launch.failures.setdefault(fault, pd.op_desc.describe_bad_index(number))

    def with_functions(self, options: Options, *, mixes_heads: bool = False) -> Options:
        """For a forward pass. Tiles also mix heads if no function gains from a single one."""
        op = self._pd.op_desc
        score_mod = op.score_mod and self._analyse("score_mod", op.score_mod.program, mixes_heads)
        mask_mod = op.mask_mod and self._analyse("mask_mod", op.mask_mod.program, mixes_heads)
        # A mask gains only by computing once for each diagonal.
        has_diagonals = mask_mod and any(facts.is_diagonal for facts in mask_mod.facts)
        if not (mixes_heads or score_mod or has_diagonals):
            return self.with_functions(options, mixes_heads=True)
        return options._replace(mixes_heads=mixes_heads, score_mod=score_mod, mask_mod=mask_mod)

    def with_derivatives(self, options: Options, workers: int) -> tuple[Options, dict[str, Region]]:
        """For the backward pass, with the scratch that the tables' gradients need."""
        op = self._pd.op_desc
        options = self.with_functions(options)
        if not op.score_mod:
            return options, {}
        derived = derive(op.score_mod.program, op.diff_tables)
        function = self._analyse("score_mod", derived.program, mixes_heads=False)
        regions = {}
        for output, number in enumerate(op.diff_tables):
            layout = self._gradient_layout(derived, number, output)
            self._launch.values[f"gradient {number}"] = layout
            regions[f"table_sums {number}"] = Region(workers, (layout.part + 16) * 8)
        changes = {"partials": derived.partials, "diff_tables": op.diff_tables}
        return options._replace(score_mod=function, **changes), regions

    def _analyse(self, name: str, program: Program, mixes_heads: bool) -> Function:
        op = self._pd.op_desc
        tables = self._tables[op.tables_of(name)]
        are_usual = all(extent < _USUAL_INDEX for extent in (*op.query.dims[:-1], self._pd.keys))
        largest = _USUAL_INDEX if are_usual else 2**31 - 1
        is_mask = name == "mask_mod"
        # Each program of a launch names its own numbers.
        label = f"{name} {len(program.results)}"
        function, numbers = analyse(
            label, program, tables, self._real, largest, is_mask=is_mask, mixes_heads=mixes_heads
        )
        self._launch.values |= numbers
        return function

    def _gradient_layout(self, derived: Derived, number: int, output: int) -> GradientLayout:
        pd = self._pd
        dims = pd.op_desc.tables[number].dims
        strides = dense_strides(dims, range(len(dims)))
        has_own_keys = pd.op_desc.key.dims[:-3] == pd.op_desc.query.dims[:-3]
        picking = _leading_indices(derived, number, ["batch", "head"][not has_own_keys :])
        steps = dict(zip(picking, strides, strict=False))
        part = math.prod(dims[len(picking) :])
        if part >= 2**31:
            raise Unimplemented("a table that gets a gradient has 2^31 elements for one head")
        within_part = [0] * len(picking) + list(strides[len(picking) :])
        self._launch.values[f"table {number} steps"] = within_part[::-1]
        return GradientLayout(
            slot=self._launch.slots["diff_tables"] + output,
            size=math.prod(dims),
            batch_step=steps.get("batch", 0),
            head_step=steps.get("head", 0),
            part=part * (pd.heads // pd.kv_heads if "head" in steps else 1),
        )


def _leading_indices(derived: Derived, number: int, candidates: Sequence[str]) -> list[str]:
    """Those of the candidates, in their order, with which every gather from a table starts."""
    nodes = derived.program.nodes
    gathers = [nodes[each.gather].arguments for each in derived.partials if each.table == number]
    found: list[str] = []
    for name in candidates:
        axis = len(found)
        firsts = [nodes[indices[axis]] for indices in gathers if axis < len(indices)]
        if firsts and all((node.op, node.label) == ("int_index", name) for node in firsts):
            found.append(name)
    return found
