"""The ways of multiplying tiles, each as one record of its shape, packing and micro-kernel."""

import contextlib
import functools
from collections.abc import Callable

import attrs

from prim.codegen.tiles import amx_product, vector_product
from prim.codegen.tiles.matrix import Matrix, pieces
from prim.codegen.tiles.packing import AmxPacking, Packing, PairPacking
from prim.codegen.tiles.prefetch import Prefetcher
from prim.codegen.tiles.product import Size, Target
from prim.codegen.vector import amx, x86
from prim.codegen.vector.value import Value, muladd
from prim.engine import isa
from prim.engine.tiers import TIERS, Can


@attrs.frozen
class Multiplier:
    name: str
    packing: Packing
    few_rows: int
    """The rows that it takes at once from a first factor that has few."""
    product: Callable[[Matrix, Matrix, Size, Target, Prefetcher, bool], None]
    dot_products: Callable[[Matrix, Matrix, Size, Target, Prefetcher], None] | None = None
    """a @ b.T with the depth across the lanes, if it works in vector registers."""
    session: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """Its products must be emitted within this."""

    @property
    def uses_tile_registers(self) -> bool:
        """Such products cannot scale their sums, and cost little beside transposing a factor."""
        return self.dot_products is None

    def multiply(
        self,
        a: Matrix,
        b: Matrix,
        size: Size,
        target: Target,
        prefetcher: Prefetcher,
        has_few_rows: bool = False,
    ) -> None:
        """a @ b, of factors in its packing. The rows of b have room for whole vectors."""
        self.product(a, b, self._in_words(size), target, prefetcher, has_few_rows)

    def multiply_by_transpose(
        self, a: Matrix, b: Matrix, size: Size, target: Target, prefetcher: Prefetcher
    ) -> None:
        assert self.dot_products
        self.dot_products(a, b, self._in_words(size), target, prefetcher)

    def passes(self, few_rows: Value) -> Value:
        """About how often a product with so few rows reads its second factor."""
        return pieces(few_rows, self.few_rows)

    def _in_words(self, size: Size) -> Size:
        return size._replace(depth=self.packing.depth(size.depth))


def _on_vectors(name: str, packing: Packing, instruction: vector_product.Instruction) -> Multiplier:
    return Multiplier(
        name,
        packing,
        few_rows=vector_product.FEW_HEIGHTS[0],
        product=functools.partial(vector_product.multiply, instruction),
        dot_products=functools.partial(vector_product.multiply_by_transpose, instruction),
    )


MULTIPLY_ADD = _on_vectors("multiply-add", Packing(), muladd)
BF16_PAIRS = _on_vectors("bf16 pairs", PairPacking(), x86.add_pair_products)
AMX_TILES = Multiplier(
    "AMX tiles",
    AmxPacking(),
    few_rows=amx.ROWS,
    product=amx_product.multiply,
    session=amx.configured,
)
MULTIPLIERS = {each.name: each for each in (MULTIPLY_ADD, BF16_PAIRS, AMX_TILES)}


def fastest_for_bf16(tier: str) -> Multiplier:
    if Can.MULTIPLY_BF16_TILES in TIERS[tier].can:
        return AMX_TILES
    if Can.MULTIPLY_BF16_PAIRS in TIERS[tier].can and isa.has_fast_bf16_pairs():
        return BF16_PAIRS
    return MULTIPLY_ADD
