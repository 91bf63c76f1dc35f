"""Another implementation of a built-in op, on the row engine."""

import prim
from prim.kernel import RowImplementation, Rows, Step, Value, exp_nonpositive


class RowSoftmax(RowImplementation):
    name = "example:softmax"
    op = prim.SoftmaxForward
    supports = {"f32", "bf16", "f16", "f64", "strided", "blocked", "temperature"}
    scalars = {"temperature": (1e-9, 1e9)}  # what exp_nonpositive can scale by

    @staticmethod
    def body(rows: Rows) -> None:
        inverse_temperature = 1.0 / rows.scalar("temperature")
        row_max = rows.max(lambda at: at.load("src"))

        @rows.keep
        def exponential(at: Step) -> Value:
            distance = at.load("src") - at[row_max]
            return exp_nonpositive(distance, inverse_temperature, rows.type_of("dst"))

        scale = 1.0 / rows.sum(exponential)
        rows.write(dst=lambda at: exponential(at) * at[scale])
