"""The mask function. Bounds settle most tiles at little cost, and the others are evaluated."""

from prim.codegen.elements.analysis import Function
from prim.codegen.elements.bounds import KeyBounds, over_queries
from prim.codegen.vector.control import Var, loop
from prim.codegen.vector.emitter import I64
from prim.codegen.vector.lanes import any_lane, lane_bits
from prim.codegen.vector.value import Value, where
from prim.impl.simd.attention.call import BLOCK, Call
from prim.impl.simd.attention.function_sites import FunctionSites, QueryIndices
from prim.impl.simd.attention.mask import Summary

HIDDEN = -1


class MaskFunction:
    """For one block of queries."""

    def __init__(self, call: Call, function: Function, indices: QueryIndices) -> None:
        self._call = call
        self._count = indices.count
        (self._result,) = function.program.results
        sites = self._sites = FunctionSites(call, function, indices, [self._result])
        lanes = call.vector.lanes
        later = map(sites.of_queries, loop(lanes, indices.count, lanes))
        self._of_queries = over_queries(function, sites.of_queries(0), later)
        self.verdicts = call.new_integer_tile()
        """By key of the block, and query: HIDDEN, or else the bits of any bad indices."""
        self.faults = Var(self.verdicts.first.vector.full(0))
        """Those bits of the latest tile, all together."""

    def summary(self, origin: Value) -> Summary:
        """Of the block of keys that starts there."""
        visible, changed = Var(0), Var(0)
        for key in loop(0, BLOCK, self._call.vector.lanes):
            site = self._sites.of_keys(origin + key)
            must, may, is_unsure = KeyBounds(site, self._of_queries)[self._result]
            visible.value |= lane_bits(may | is_unsure).to(I64, signed=False) << key
            changed.value |= lane_bits(~must | is_unsure).to(I64, signed=False) << key
        return Summary(visible.value, changed.value)

    def evaluate(self, origin: Value, start: Value, stop: Value) -> Value:
        """Fill in the verdicts of these keys of a block. Gives a bit for each visible one."""
        visible = Var(0)
        zeros = self.faults.value = self.faults.value.zeros()
        for key, query, site in self._sites.cells(origin + start, stop - start):
            keeps, fault = site[self._result]
            if self._sites.diagonals:  # along those, the padding lanes do not repeat the last query
                is_real = self._call.vector.first(self._count - query)
                keeps &= is_real
                fault = None if fault is None else where(is_real, fault, 0)
            verdict = where(keeps, zeros, HIDDEN)
            if fault is not None:
                verdict = where(fault != 0, fault, verdict)
                self.faults.value |= fault
            self.verdicts.at(start + key, query).store(0, verdict)
            visible.value |= any_lane(verdict >= 0).to(I64) << (start + key)
        return visible.value
