"""What a training recipe adds to the plain loss: a softcap, a temperature and z-loss."""

import math
from typing import NamedTuple

from prim.codegen.rows.base import Rows, Step
from prim.codegen.vector.maths import exp_nonpositive, tanh
from prim.codegen.vector.value import Value, maximum, minimum, muladd, where


class RecipeOptions(NamedTuple):
    is_capped: bool
    has_z_loss: bool


class Recipe:
    """z = capped(x) / temperature. The maximum is subtracted before the division."""

    def __init__(self, rows: Rows, options: RecipeOptions) -> None:
        self.options = options
        self.inverse_temperature = 1.0 / rows.number("temperature")
        self.z_loss = rows.frame.real("z_loss")
        self._cap = rows.frame.real("softcap")
        self._inverse_cap = 1.0 / self._cap

    def capped(self, x: Value) -> Value:
        if not self.options.is_capped:
            return x
        return where(x == -math.inf, x, tanh(x * self._inverse_cap) * self._cap)

    def logits(self, at: Step) -> Value:
        return self.capped(at.load("src"))

    def distance(self, capped: Value, row_max: Value) -> Value:
        """A rounded tanh is not quite monotonic, so a value may lie above the capped maximum."""
        return minimum(0.0, capped - row_max) if self.options.is_capped else capped - row_max

    def exponential(self, distance: Value) -> Value:
        return exp_nonpositive(distance, self.inverse_temperature)

    def through_cap(self, gradient: Value, capped: Value) -> Value:
        """The gradient of a logit, given that of its capped value."""
        if not self.options.is_capped:
            return gradient
        ratio = capped * self._inverse_cap
        return gradient * maximum(0.0, muladd(-ratio, ratio, 1.0))
