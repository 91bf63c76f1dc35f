"""The plans for attention."""

import math
from typing import Any

from prim.codegen.compiler.kernel import Kernel
from prim.codegen.compiler.work import count_workers
from prim.codegen.planning.launch_plan import LaunchPlan, Stage
from prim.codegen.planning.scratch import Region, lay_out
from prim.codegen.tiles.matrix import rounded_up
from prim.codegen.tiles.multipliers import MULTIPLIERS, MULTIPLY_ADD, Multiplier, fastest_for_bf16
from prim.codegen.tiles.sharing import yield_address
from prim.codegen.tiles.tensor import TensorType, table
from prim.codegen.vector.widths import vector_lanes
from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.errors import Unimplemented
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import with_rank
from prim.desc.ops.attention.descriptors import (
    AttentionBackward,
    AttentionBackwardPrimitiveDesc,
    AttentionForward,
    AttentionForwardPrimitiveDesc,
    AttentionPrimitiveDesc,
)
from prim.desc.ops.attention.modifiers import MODIFIERS
from prim.desc.ops.attention.options import SCALARS
from prim.desc.primitive_desc import state_of
from prim.desc.sizes import maximum, minimum
from prim.engine.registry import register
from prim.engine.tiers import LINE_BYTES
from prim.impl.simd.attention import backward, bias_gradients, decode, prefill
from prim.impl.simd.attention.call import BLOCK, HEADS, SEQUENCES, Options
from prim.impl.simd.attention.factors import MOST_TRANSPOSES
from prim.impl.simd.attention.plan_functions import FunctionPlanner
from prim.impl.simd.attention.prepare import prepare, work_of_keys
from prim.impl.simd.attention.sequences import Entry, most_decode_rows
from prim.impl.simd.base import (
    BYTE_TYPES,
    FLOAT_TYPES,
    MODERATE,
    WIDE_INTEGER_TYPES,
    Simd,
    require_moderate,
)

_OF_SEQUENCES = "key_lengths", "query_starts", "key_starts"
_SUPPORTS = frozenset(
    {*FLOAT_TYPES, *WIDE_INTEGER_TYPES, *BYTE_TYPES, DataType.bool, "strided", "scratchpad"}
    | {*SCALARS, *_OF_SEQUENCES, *MODIFIERS, "mask", "sinks"}
)
_LARGEST_SCALE = 1e20
_LEAST_ROWS_FOR_TILES = 3
"""In decoding, tile registers cost the same for any number of rows: about what two cost without."""
# A second-level cache has to hold these beside the keys, and in the backward pass their gradients.
_TRANSPOSED_VALUE_BYTES = 1 << 20
_TRANSPOSED_KEY_BYTES = 192 << 10
_MISSING_AXES = {"logsumexp": 1, "sinks": HEADS, "diff_sinks": HEADS, "key_lengths": SEQUENCES}
_LONGEST = 2**31 - 128
"""Keys and queries are counted in 32-bit lanes."""
_BY_ELEMENT = "sinks", "logsumexp", "diff_sinks"
"""The tensors that are read or written an element at a time, whatever their strides."""


class _Stages:
    """What the plans of both passes share."""

    def __init__(self, pd: AttentionPrimitiveDesc[Any], launch: LaunchPlan) -> None:
        op = pd.op_desc
        self._pd = pd
        self._launch = launch
        self.group = pd.heads // pd.kv_heads
        if pd.keys >= _LONGEST or pd.queries * self.group >= _LONGEST:
            raise Unimplemented("the lengths do not fit the 32-bit lanes that index them")
        self._add_scalars()
        # The first stage finds how much of this the position rules leave.
        self._work = work_of_keys(
            math.prod(op.query.dims[:-3]) * pd.kv_heads * pd.keys,
            pd.queries * self.group,
            pd.head_size + pd.value_size,
        )
        self.workers = count_workers(launch.threads, launch.threads, self._work)
        arguments = state_of(pd).arguments.items()
        self._mds = {name: md for name, md in arguments if isinstance(md, MemoryDesc)}
        real = arithmetic_type(op.query.data_type)
        self.functions = FunctionPlanner(pd, launch, real)
        rank = max(op.query.ndims, SEQUENCES)
        launch.values.update(workers=self.workers, rank=rank)
        self.is_ragged = op.query_starts is not None
        for name, md in self._mds.items():
            missing = 0 if self.is_ragged and name in _OF_SEQUENCES else _MISSING_AXES.get(name, 0)
            launch.values[name] = table(launch.slots[name], md, rank, missing)
        self.itemsize = real.itemsize
        self.lanes = vector_lanes(pd.engine.isa, real)
        multiplier = self._fastest_multiplier()
        has_only_bf16_results = all(
            md.data_type is DataType.bf16 for name, md in self._mds.items() if name in pd.outputs
        )
        self.options = Options(
            tensors=tuple(map(self._tensor_type, self._mds)),
            is_ragged=self.is_ragged,
            real=real,
            has_softcap=op.softcap is not None,
            has_dropout=op.dropout > 0,
            multiplier=multiplier.name,
            has_rough_exp=multiplier.uses_tile_registers
            and has_only_bf16_results
            and not op.tables,
        )
        if op.mask is not None:
            self._add_mask(self._mds["mask"], rank)

    def _add_mask(self, md: MemoryDesc, rank: int) -> None:
        usual = DataType.bool, DataType.f32, DataType.f64, self._pd.op_desc.query.data_type
        types = tuple(dict.fromkeys((*usual, md.data_type)))
        self.options = self.options._replace(mask_types=types)
        self._launch.values["mask_type"] = types.index(md.data_type)
        self._launch.values["mask"] = table(self._launch.slots["mask"], md, rank, in_bytes=True)

    def make_logsumexp_optional(self) -> None:
        """So that one forward kernel serves with it and without."""
        values = self._launch.values
        values["has_logsumexp"] = int("logsumexp" in self._mds)
        values.setdefault("logsumexp", values["dst"])
        others = _without(self.options, "logsumexp").tensors
        logsumexp = TensorType("logsumexp", self.options.real, has_contiguous_rows=True)
        self.options = self.options._replace(tensors=(*others, logsumexp))

    def _add_scalars(self) -> None:
        op = self._pd.op_desc
        launch = self._launch
        for name, as_floats in SCALARS.items():
            launch.add_scalars(name, *as_floats(getattr(op, name)))
        if abs(op.scale or 0) > _LARGEST_SCALE:
            raise Unimplemented(f"the scale is beyond {_LARGEST_SCALE:g}")
        launch.restrict("scale", -_LARGEST_SCALE, _LARGEST_SCALE)
        # The kernels are compiled for whether there is a softcap, and dropout.
        if op.softcap:
            require_moderate("the softcap", op.softcap)
        launch.restrict("softcap", *(MODERATE if op.softcap else (0.0, 0.0)))
        launch.restrict("dropout", *((math.ulp(0.0), 1.0) if op.dropout else (0.0, 0.0)))
        if op.dropout:
            launch.restrict("seed", 0.0, math.inf)

    def _tensor_type(self, name: str) -> TensorType:
        md = self._mds[name]
        if name in _OF_SEQUENCES:
            return TensorType(name, md.data_type, has_contiguous_rows=False)
        if name == "mask":
            return TensorType(name, DataType.u8, has_contiguous_rows=False)
        is_contiguous = name in _BY_ELEMENT or md.dims[-1:] in ((), (1,)) or md.strides[-1] == 1
        return TensorType(name, md.data_type, is_contiguous)

    def _fastest_multiplier(self) -> Multiplier:
        factors = [md for name, md in self._mds.items() if name in ("query", "diff_dst")]
        is_bf16 = all(md.data_type is DataType.bf16 for md in factors)
        return fastest_for_bf16(self._pd.engine.isa) if is_bf16 else MULTIPLY_ADD

    def reserve_transposes(self, size: int, most_bytes: int) -> dict[str, Region]:
        """Each worker's cache of transposed blocks of keys or values, if the products use one."""
        if not MULTIPLIERS[self.options.multiplier].uses_tile_registers:
            return {}
        slot_bytes = rounded_up(size, self.lanes) * BLOCK * DataType.bf16.itemsize
        slots = minimum(maximum(most_bytes // slot_bytes, 1), MOST_TRANSPOSES)
        self._launch.values["transposes"] = slots
        return {"transposes": Region(self.workers * slots, slot_bytes)}

    def row_bytes(self, columns: int) -> int:
        return rounded_up(columns, self.lanes) * self.itemsize

    def begin(self, tiles: int, counters: int, **regions: Region) -> None:
        """Reserve the scratch, and add the first stage."""
        widest = maximum(self._pd.head_size, self._pd.value_size, BLOCK)
        regions["tiles"] = Region(self.workers * tiles, BLOCK * self.row_bytes(widest))
        regions["counters"] = Region(1, counters * LINE_BYTES)
        regions["most_visible"] = Region(1, 8)
        if self.is_ragged:
            self._launch.values["sequences"] = self._pd.sequences
            regions["sequences"] = Region(1, (self._pd.sequences + 1) * len(Entry._fields) * 8)
        self._launch.values |= lay_out(self._launch, regions, areas=1) | {"counters": counters}
        # It reads only sizes and lengths, so all data types share it.
        tensors = [TensorType(name, DataType.f32, True) for name in ("query", "key", "value")]
        tensors += [each for each in self.options.tensors if each.name in _OF_SEQUENCES]
        options = Options(tuple(tensors), DataType.f32, is_ragged=self.is_ragged)
        self._launch.stages.append(Stage(prepare, (options,), {}))

    def add(self, kernel: Kernel, options: Options, **values: int) -> None:
        """A stage whose workers find their tasks themselves."""
        if self.is_ragged:  # it reads what the first stage has noted instead
            options = _without(options, *_OF_SEQUENCES)
        uses_tiles = MULTIPLIERS[options.multiplier].uses_tile_registers
        tier = self._pd.engine.isa if uses_tiles else None
        stage = Stage(kernel, (options,), values, self.workers, self.workers, self._work, tier)
        self._launch.stages.append(stage)


@register
class SimdAttentionForward(Simd[AttentionForwardPrimitiveDesc]):
    op = AttentionForward
    supports = _SUPPORTS | {"return_logsumexp"}

    def plan(self) -> None:
        pd = self.pd
        stages = _Stages(pd, self.launch)
        stages.make_logsumexp_optional()
        all_rows = pd.queries * stages.group
        # Each ragged sequence takes the walk that it would take alone.
        decodes = stages.is_ragged or all_rows <= most_decode_rows(stages.group, maximum)
        prefills = stages.is_ragged or not decodes
        rows = minimum(all_rows, BLOCK)
        regions: dict[str, Region] = {}
        if prefills:
            regions |= stages.reserve_transposes(pd.value_size, _TRANSPOSED_VALUE_BYTES)
        if decodes:
            regions["piece_sums"] = Region(
                decode.MOST_PIECES, rows * stages.row_bytes(pd.value_size)
            )
            regions["piece_maxima"] = Region(decode.MOST_PIECES, rows * stages.itemsize)
            regions["piece_totals"] = regions["piece_maxima"]
        options = stages.functions.with_functions(stages.options, mixes_heads=not prefills)
        tiles = max(prefill.TILES, decode.TILES) + options.function_tiles
        stages.begin(tiles, decode.count_counters(stages.workers), **regions)
        if prefills:
            stages.add(prefill.attend, options)
        if decodes:
            stages.add(decode.attend, self._for_decoding(stages, options, rows))

    def _for_decoding(self, stages: _Stages, options: Options, rows: int) -> Options:
        pd = self.pd
        multiplier = MULTIPLIERS[options.multiplier]
        are_whole = pd.head_size % stages.lanes == pd.value_size % stages.lanes == 0
        if multiplier.uses_tile_registers:
            pays = rows >= _LEAST_ROWS_FOR_TILES
        else:  # pairs pay only if the keys can be read in place
            pays = are_whole and pd.head_size % (2 * stages.lanes) == 0
        name = multiplier.name if pays else MULTIPLY_ADD.name
        return options._replace(has_whole_vectors=are_whole, multiplier=name, has_rough_exp=False)


@register
class SimdAttentionBackward(Simd[AttentionBackwardPrimitiveDesc]):
    op = AttentionBackward
    supports = _SUPPORTS | {"diff_mask", "diff_sinks", "diff_tables"}

    def plan(self) -> None:
        pd = self.pd
        op = pd.op_desc
        key_sequences, value_sequences = (
            with_rank(md.dims, op.query.ndims)[:-3] for md in (op.key, op.value)
        )
        if key_sequences != value_sequences:
            raise Unimplemented("key and value are broadcast along different dims")
        stages = _Stages(pd, self.launch)
        sequences = pd.sequences if stages.is_ragged else math.prod(key_sequences)
        slots = minimum(sequences * pd.kv_heads, stages.workers)
        keys = pd.keys
        regions = {
            "key_sums": Region(slots, keys * stages.row_bytes(pd.head_size)),
            "value_sums": Region(slots, keys * stages.row_bytes(pd.value_size)),
            "turns": Region(slots, (stages.workers + 1) * 8),
        }
        regions |= stages.reserve_transposes(pd.head_size, _TRANSPOSED_KEY_BYTES)
        if op.diff_mask:
            regions["mask_sums"] = Region(stages.workers, (keys + BLOCK) * stages.row_bytes(BLOCK))
        mask_counter = backward.FIRST_TICKETS + slots
        sinks_counter = mask_counter + 1
        options, of_tables = stages.functions.with_derivatives(stages.options, stages.workers)
        self.launch.values["yield"] = yield_address()
        tiles = backward.TILES + options.function_tiles
        stages.begin(tiles, sinks_counter + 1, **regions, **of_tables)
        stages.add(backward.differentiate, _without(options, "diff_mask", "diff_sinks"))
        if op.diff_mask:
            stages.add(
                bias_gradients.differentiate_mask,
                _without(stages.functions.with_functions(stages.options), "diff_sinks"),
                mask_counter=mask_counter,
            )
        if op.diff_sinks:
            # Ragged or not, it just adds up all the queries.
            plain = Options(stages.options.tensors, stages.options.real)
            stages.add(
                bias_gradients.differentiate_sinks,
                _without(plain, "mask", "diff_mask"),
                sinks_counter=sinks_counter,
            )


def _without(options: Options, *names: str) -> Options:
    """So that a stage's kernel is the same whether or not these tensors are there."""
    return options._replace(
        tensors=tuple(each for each in options.tensors if each.name not in names)
    )
