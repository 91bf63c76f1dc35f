"""A kernel that strays from its declaration fails when traced, before it can run."""

import numpy as np
import pytest
from helpers import assert_close, logits, wide

import prim
from prim.codegen.compiler.parallel import link
from prim.codegen.planning.geometry import operand
from prim.codegen.planning.launch_plan import LaunchPlan
from prim.codegen.planning.tensors import Role
from prim.codegen.rows.contract import BrokenContract
from prim.codegen.rows.kernel import row_kernel
from prim.codegen.rows.layout import Passes
from prim.codegen.rows.plan import plan_rows
from prim.codegen.rows.problem import RowProblem
from prim.codegen.rows.reductions import SUM


def six_sums(rows, _):
    top = rows.max(lambda at: at.load("src"))
    kept = rows.cached(lambda at: at.load("src") - at[top])
    sums = rows.reduce(lambda at: [kept(at) * float(n) for n in range(1, 7)], [SUM] * 6)
    rows.each(lambda at: at.store("dst", kept(at) / at[sums[5]] + at.load("src")))


RIGHT = Passes(reductions=(1, 6), kept=1)


def run_kernel(passes, x, axis=1):
    md = prim.MemoryDesc.of(x)
    pd = prim.Engine(threads=3).primitive_desc(prim.SoftmaxForward(md, axis=axis), impl="ref")
    launch = LaunchPlan(pd)
    operands = [operand("src", md, 0, md.dims), operand("dst", md, 1, md.dims, Role.OUT)]
    problem = RowProblem(row_kernel(lambda own: own)(six_sums), passes, operands, md.data_type)
    plan_rows(launch, problem, md.dims, axis)
    stages = launch.compiled_stages()
    result = np.zeros_like(x)
    scratch = np.zeros(pd.scratch_bytes + 4096, np.uint8)
    assert link(stages, 3)([x, result, scratch]) == 0
    assert not scratch[pd.scratch_bytes :].any()
    return result


@pytest.mark.parametrize(("shape", "axis"), [((1, 200003), 1), ((20011, 16), 0)])
def test_any_number_of_sums_on_shared_rows(shape, axis):
    x = logits(shape)
    below = wide(x) - x.max(axis, keepdims=True)
    exact = below / (6 * below.sum(axis, keepdims=True)) + x
    assert_close(run_kernel(RIGHT, x, axis), exact, cancelling=1e-5)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"reductions": (1,)}, "reductions"),
        ({"reductions": (1, 4)}, "reductions"),
        ({"reductions": (1, 6, 1)}, "reductions"),
        ({"writes": False}, "writes"),
        ({"kept": 2}, "kept"),
        ({"picks": 1}, "picks"),
        ({"limits": True}, "limits"),
        ({"keep_in": "dst"}, "src is read after values are kept in dst"),
    ],
)
def test_a_wrong_declaration(wrong, cause):
    for shape in ((1, 200003), (9, 5)):
        with pytest.raises(BrokenContract, match=cause):
            run_kernel(RIGHT._replace(**wrong), logits(shape))
