"""The first stage: it checks the lengths, resets the counters, and weighs the work."""

from typing import Any

from prim.codegen.compiler.frame import Frame, report_work
from prim.codegen.compiler.kernel import Kernel
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.value import maximum, minimum
from prim.impl.simd.attention.call import Call, Options

_PRODUCTS_PER_UNIT_OF_WORK = 32
_QUERIES_THAT_COST_AS_MUCH_AS_READING = 4


def work_of_keys(keys: Any, rows: Any, sizes: Any) -> Any:
    """Of so many keys in all, each read for so many rows, with the head's and value's `sizes`."""
    return (
        keys * sizes * (rows + _QUERIES_THAT_COST_AS_MUCH_AS_READING) // _PRODUCTS_PER_UNIT_OF_WORK
    )


@Kernel
def prepare(frame: Frame, options: Options) -> None:
    call = Call(frame, options)
    rows = call.queries * call.group
    reach = call.left + call.right + call.queries
    most_visible = Var(0)
    all_visible = Var(0)
    for number in loop(0, call.sequences.volume()):
        length = call.given_length(call.sequence(number))
        with when((length < 0) | (length > call.keys)):
            frame.stop(failed=True)
        visible = minimum(length, reach)
        most_visible.value = maximum(most_visible.value, visible)
        all_visible.value += visible
    call.most_visible.place[0] = most_visible.value
    for number in loop(0, frame.integer("counters")):
        call.counter(number).place[0] = 0
    sizes = call.head_size + call.value_size
    report_work(frame, work_of_keys(all_visible.value * call.kv_heads, rows, sizes))
