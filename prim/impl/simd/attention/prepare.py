"""The first stage: it checks the lengths, resets the counters, and weighs the work."""

from prim.codegen.compiler.frame import Frame, report_work
from prim.codegen.compiler.kernel import Kernel
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.emitter import F64, I64
from prim.codegen.vector.value import maximum, minimum
from prim.impl.simd.attention.call import Call, Options

LONGEST = 2**31 - 128
"""Keys and queries are counted in 32-bit lanes."""
_PRODUCTS_PER_UNIT_OF_WORK = 32
_QUERIES_THAT_COST_AS_MUCH_AS_READING = 4


@Kernel
def prepare(frame: Frame, options: Options) -> None:
    call = Call(frame, options)
    rows = call.queries * call.group
    with when(maximum(call.keys, rows) >= LONGEST):
        frame.stop(failed=True)
    reach = call.left + call.right + call.queries
    most_visible = Var(0)
    all_visible = Var(0.0)
    for number in loop(0, call.sequences.volume()):
        length = call.given_length(call.sequence(number))
        with when((length < 0) | (length > call.keys)):
            frame.stop(failed=True)
        visible = minimum(length, reach)
        most_visible.value = maximum(most_visible.value, visible)
        all_visible.value += (visible + 1).to(F64)
    call.most_visible.place[0] = most_visible.value
    for number in loop(0, frame.integer("counters")):
        call.counter(number).place[0] = 0
    per_key = (call.head_size + call.value_size) * call.kv_heads
    products = all_visible.value * per_key * (rows + _QUERIES_THAT_COST_AS_MUCH_AS_READING)
    report_work(frame, minimum(products / _PRODUCTS_PER_UNIT_OF_WORK, 1e18).to(I64))
