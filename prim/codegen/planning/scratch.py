"""Divides the scratchpad into an area for each worker, and each area into named regions."""

from typing import NamedTuple

from prim.codegen.planning.launch_plan import LaunchPlan
from prim.desc.pd_state import aligned_size


class Region(NamedTuple):
    """Equal slots, each aligned. A kernel finds one with `records.scratch_slot`."""

    slots: int
    slot_bytes: int


def lay_out(launch: LaunchPlan, regions: dict[str, Region], areas: int) -> dict[str, int]:
    """Reserve `areas` areas, one for each worker, that each hold all the regions."""
    values = {}
    area_bytes = 0
    for name, region in regions.items():
        pitch = aligned_size(region.slot_bytes)
        values[f"{name}_start"] = area_bytes
        values[f"{name}_pitch"] = pitch
        area_bytes += region.slots * pitch
    values["area_start"] = launch.reserve(areas * area_bytes)
    values["area_bytes"] = area_bytes
    return values
