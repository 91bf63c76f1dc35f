"""What each of attention's kernels knows of the call: its tensors, sizes, scalars and scratch."""

import itertools
from typing import NamedTuple

import numpy as np

from prim.codegen.compiler.frame import Frame, number
from prim.codegen.compiler.native import WORD
from prim.codegen.elements.analysis import Function
from prim.codegen.planning.records import scratch_slot
from prim.codegen.programs.elements import Partial
from prim.codegen.tiles.matrix import Matrix, rounded_up
from prim.codegen.tiles.multipliers import MULTIPLIERS, MULTIPLY_ADD
from prim.codegen.tiles.sharing import Counter
from prim.codegen.tiles.tensor import COLUMNS, ROWS, Axes, Index, Tensor, TensorType
from prim.codegen.vector.emitter import I32, I64
from prim.codegen.vector.lanes import constants
from prim.codegen.vector.pointer import Pointer, VectorType
from prim.codegen.vector.value import Value, ValueLike, as_value, sqrt, where
from prim.desc.data_type import DataType
from prim.engine.tiers import LINE_BYTES

BLOCK = 64
"""The most queries, and the most keys, in a tile. A block of keys has one bit each in an s64."""
HEADS, SEQUENCES = ROWS + 1, ROWS + 2
"""The axis of the heads, and the first of the leading axes."""
_PER_KEY = "key", "value", "diff_key", "diff_value"


class Options(NamedTuple):
    tensors: tuple[TensorType, ...]
    real: DataType
    has_softcap: bool = False
    has_dropout: bool = False
    is_ragged: bool = False
    multiplier: str = MULTIPLY_ADD.name
    has_rough_exp: bool = False
    """Beside tile registers, if all results are rounded to bf16, which hides its error."""
    mask_types: tuple[DataType, ...] = ()
    """Those that the launch's value "mask_type" chooses from. The mask's table counts bytes."""
    has_whole_vectors: bool = False
    """Whether keys and values fill whole vectors. Only decoding asks."""
    mixes_heads: bool = True
    """Whether a block of queries holds those of all the heads that share a key head."""
    score_mod: Function | None = None
    mask_mod: Function | None = None
    partials: tuple[Partial, ...] = ()
    diff_tables: tuple[int, ...] = ()

    @property
    def function_tiles(self) -> int:
        """How many tiles the functions take beside a pass's own."""
        return (4 if self.score_mod or self.mask_mod else 0) + 2 * len(self.partials)


class Sequence(NamedTuple):
    index: Index  # type: ignore[assignment]
    """Along the leading axes."""
    first_query: Value
    queries: Value
    first_key: Value
    keys: Value
    length: Value
    """How many of its keys exist."""


class Call:
    def __init__(self, frame: Frame, options: Options, tiles: int = 0) -> None:
        """The plan has given each worker so many `tiles`."""
        frame.flush_subnormals()  # subnormal probabilities would slow the products down
        self.frame = frame
        self.options = options
        self.vector = frame.vector(options.real)
        self.lane_numbers = constants(I32, range(self.vector.lanes))
        self.multiplier = MULTIPLIERS[options.multiplier]
        self.packing = self.multiplier.packing
        self.tensors = {each.name: Tensor(frame, each, self.vector) for each in options.tensors}
        query, key, value = (self.tensors[name] for name in ("query", "key", "value"))
        self.heads = query.extent(HEADS)
        self.kv_heads = key.extent(HEADS)
        self.group = self.heads // self.kv_heads
        self.block_heads = self.group if options.mixes_heads else as_value(1)
        self.queries = query.extent(ROWS)
        self.keys = key.extent(ROWS)
        self.head_size = query.extent(COLUMNS)
        self.value_size = value.extent(COLUMNS)
        self.leading = Axes(SEQUENCES, frame.integer("rank"), query.extent)
        self.workers = frame.integer("workers")
        self.scale = self._optional("scale", 1.0 / sqrt(self.head_size.to(self.vector.element)))
        self.left = self.number("window").to(I64)
        self.right = where(self.number("causal") != 0.0, 0, self.number("window", 1).to(I64))
        self.lowest = float(np.finfo(options.real.numpy).min)
        """Where a row's maximum starts. Unlike -inf, it makes a hidden score's exponential 0."""
        self._tiles = tiles + options.function_tiles
        self._tile_numbers = itertools.count()

    def number(self, name: str, index: int = 0) -> Value:
        return number(self.frame, name, as_value(index))

    def _optional(self, name: str, default: Value) -> Value:
        return where(self.number(name, 1) != 0.0, self.number(name).to(default.element), default)

    def first_index(self) -> Index:
        return Index(self.leading.end)

    def query_offset(self, sequence: Sequence) -> Value:
        return self._optional("query_offset", sequence.length - sequence.queries)

    def matrix(self, name: str, sequence: Sequence, head: ValueLike = 0) -> Matrix:
        tensor = self.tensors[name]
        first_row = sequence.first_key if name in _PER_KEY else sequence.first_query
        matrix = tensor.matrix(sequence.index).starting_at(first_row)
        return matrix.moved(head * tensor.stride(HEADS))

    def scratch(self, region: str, slot: ValueLike, vector: VectorType | None = None) -> Pointer:
        vector = vector or self.vector
        return scratch_slot(self.frame, as_value(0), region, slot, vector.data_type, vector)

    def scratch_tile(self, region: str, slot: ValueLike, columns: ValueLike) -> Matrix:
        return Matrix.dense(self.scratch(region, slot), rounded_up(columns, self.vector.lanes))

    def new_tile(self, columns: ValueLike = BLOCK) -> Matrix:
        """This worker's own. It has room for a block by a head, or by a block, either way round."""
        number = next(self._tile_numbers)
        assert number < self._tiles, "the plan reserves too few tiles"
        return self.scratch_tile("tiles", self.frame.worker * self._tiles + number, columns)

    def new_integer_tile(self) -> Matrix:
        return self.new_tile().cast(DataType.s32, self.vector.of(DataType.s32))

    def new_table(self, data_type: DataType | None = None) -> Pointer:
        """Room for one value for each query of a block."""
        return Pointer.stack(self.vector.of(data_type or self.options.real), BLOCK)

    def counter(self, number: ValueLike) -> Counter:
        """One of those that the first stage has set to 0, each in its own cache line."""
        return Counter(self.scratch("counters", 0, WORD) + number * (LINE_BYTES // 8))

    @property
    def most_visible(self) -> Counter:
        """The most keys that the queries of a decoded sequence see. The first stage finds it."""
        return Counter(self.scratch("most_visible", 0, WORD))
