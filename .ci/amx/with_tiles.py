"""A pytest plugin: prim sees the tier avx512_core_amx, whose tile instructions are emulated.

All other instructions run on this CPU, with real threads and forks. If it lacks AVX-512, LLVM makes
each of the tier's vectors from two of AVX2's.
"""

from collections.abc import Iterator

import pytest
import tile_emulator

from prim.engine import isa
from prim.engine.tiers import TIERS, Can

_TIER = "avx512_core_amx"
_AMX = "amx-tile", "amx-bf16"
_model, _features = isa.host()
if "avx512bf16" not in _features:
    TIERS[_TIER] = TIERS[_TIER]._replace(
        features=(*TIERS["avx2"].features, *_AMX),
        can=TIERS["avx2"].can & ~(Can.PERMUTE_WORDS | Can.PACK_BYTES) | Can.MULTIPLY_BF16_TILES,
        without_tiles="avx2",
    )
isa.host = lambda: (_model, _features.union(_AMX))
isa.request_tiles = lambda: None


def pytest_sessionstart() -> None:
    tile_emulator.library.amx_catch_signals()  # after pytest's faulthandler has taken SIGILL


@pytest.fixture(autouse=True)
def _tiles_are_released() -> Iterator[None]:
    yield
    assert tile_emulator.configured_threads.value == 0
