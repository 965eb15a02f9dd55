"""What each role does in one steady-state iteration, and the cycles that each unit needs for that.

Whatever a kernel's tiles, the figures are for one SM's work on so many scores: 256 queries by 128
keys in the forward, and 128 by 128 in the backward.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.blackwell.loops import Trip, count, steady_trips
from benchmarks.blackwell.traffic import MMA_DEPTH, Tiles, copied_bytes, flops, operand_bytes

# One B200 SM, per cycle.
SCHEDULERS = 4  # each issues one instruction, for every fourth warp
MUFU_OPERATIONS = 16
TENSOR_FLOPS = 8192
SHARED_BYTES = 128

SCORES = {"forward": 256 * 128, "backward": 128 * 128}
_MMA_FLOPS = 2 * 128 * 128 * MMA_DEPTH  # `Work` counts MMAs of this size
_TILE_BYTES = 128 * 128 * 2
_BLOCK_QUERIES = 128  # in the backward
_PANEL_COLUMNS = 64  # that one TMA copy brings, at most


class Role(NamedTuple):
    name: str
    warps: int
    recognises: Callable[[Trip], bool]
    # Of several such loops: `min` for the one without masks, and `max` where that is in doubt.
    choose: Callable[..., Trip] = max
    copied_bytes: int = 0  # by TMA, whose box sizes are not in the code; for one CTA at dim 128
    optional: bool = False


class Work(NamedTuple):
    """Of all a role's warps together."""

    warps: int
    instructions: int
    mufu_operations: int
    mmas: float
    shared_bytes: int


def _has(*prefixes: str, without: tuple[str, ...] = ()) -> Callable[[Trip], bool]:
    return lambda trip: all(count(trip, x) for x in prefixes) and not count(trip, *without)


# Our loop over dV and dK is much the same, but for a division.
_DRAINS_DQ = _has("LDTM", without=("F2FP", "MUFU"))
_LOAD = Role("load", 1, _has("UTMALDG"), copied_bytes=2 * _TILE_BYTES)
_MMA = Role("MMA", 1, _has("UTCHMMA"))
ROLES = {
    "forward": (
        _LOAD,
        _MMA,
        Role("softmax", 8, _has("MUFU.EX2"), min),
        Role("correction", 4, _has("VOTE", "LDS", without=("MUFU", "LDTM"))),
    ),
    "backward": (
        _LOAD,
        _MMA,
        Role("P and dS", 8, _has("MUFU.EX2"), min),
        # All of dQ counts once on its way out, whether TMA reads it or it leaves from registers.
        Role("dQ drain", 4, _DRAINS_DQ, copied_bytes=2 * _TILE_BYTES),
        Role("dQ write", 1, _has("UBLKRED", without=("LDTM",)), optional=True),
        # At head dim 64, flash-attn-4 turns lse and delta into operands of the MMAs.
        Role("statistics", 2, _has("UBLKCP", "F2FP", without=("LDTM",)), optional=True),
    ),
}


def work_by_role(
    sass: str,
    direction: str,
    masked: bool = False,
    dims: tuple[int, int] = (128, 128),
) -> dict[str, Work]:
    """For a block that is wholly visible or, with `masked`, for one that is so in part.

    `dims` are the head dims of Q and of V.
    """
    trips = _trips_by_role(sass, direction, masked, dims)
    tiles = _tiles(trips, direction, dims)
    copied = copied_bytes(direction, tiles, dims)
    scale, found = SCORES[direction] / tiles.scores_per_cta, {}
    for role in ROLES[direction]:
        if role.name in trips:
            warps = tiles.queries // tiles.ctas // 32 if role.name == "softmax" else role.warps
            fitted = role._replace(warps=warps, copied_bytes=copied.get(role.name, 0))
            _, *work = _work(fitted, trips[role.name], tiles, dims)
            found[role.name] = Work(warps, *(round(scale * x) for x in work))
    return found


def tiles_of(sass: str, direction: str, dims: tuple[int, int] = (128, 128)) -> Tiles:
    return _tiles(_trips_by_role(sass, direction, False, dims), direction, dims)


def _trips_by_role(
    sass: str, direction: str, masked: bool, dims: tuple[int, int]
) -> dict[str, Trip]:
    steady, found = steady_trips(sass), {}
    for role in ROLES[direction]:
        trips, choose = steady, role.choose
        if masked and role.choose is min:
            trips, choose = steady_trips(sass, masked=True), max
        if candidates := list(filter(role.recognises, trips)):
            found[role.name] = choose(candidates, key=_steadiness if role is _MMA else len)
        elif not role.optional:
            raise ValueError(f"no loop of this {direction} kernel looks like the {role.name} role")
    if direction == "backward":
        wanted = 2 * (3 * dims[0] + 2 * dims[1]) * _tiles(found, direction, dims).scores_per_cta
        found["MMA"] = _unrolled(found["MMA"], wanted)
    return found


def _steadiness(trip: Trip) -> tuple[int, int, int]:
    """Our forward also has loops for short work tiles, and for a work tile's first blocks."""
    return flops(trip), -operand_bytes(trip), len(trip)


def _unrolled(trip: Trip, wanted_flops: int) -> Trip:
    """Repeats the loop of MMAs in `trip`, if it has one, until the five GEMMs are whole."""
    if not (rolled := [x for x in trip if x.is_rolled]):
        return trip
    repeats, left = divmod(wanted_flops - flops(trip), flops(rolled))
    if left or repeats < 0:
        raise ValueError("the MMAs of this backward kernel do not add up to its five GEMMs")
    return trip + repeats * rolled


def _tiles(trips: dict[str, Trip], direction: str, dims: tuple[int, int]) -> Tiles:
    """An `F2FP` rounds two values of P or, in the backward, of dS."""
    ctas = 2 if count(trips["MMA"], "UTCHMMA.2CTA") else 1
    if direction == "forward":
        keys = 2 * count(trips["softmax"], "F2FP")
        return Tiles(ctas * flops(trips["MMA"]) // (2 * sum(dims) * keys), keys, ctas)
    scores = 8 * 32 * count(trips["P and dS"], "F2FP")
    return Tiles(_BLOCK_QUERIES, ctas * scores // _BLOCK_QUERIES, ctas)


def _work(role: Role, trip: Trip, tiles: Tiles, dims: tuple[int, int]) -> Work:
    # The loads of both kernels are broadcasts or one word a lane: one cycle each.
    words_per_lane = count(trip, "LDS")
    if role.name != "P and dS" or tiles.ctas == 1:
        words_per_lane += count(trip, "STS") + count(trip, "STS.64") + 3 * count(trip, "STS.128")
    box_columns = math.gcd(_PANEL_COLUMNS, *dims)
    unrolled = count(trip, "UTMALDG") * box_columns // sum(dims) if tiles.ctas == 1 else 1
    return Work(
        role.warps,
        instructions=role.warps * len(trip) // max(1, unrolled),
        mufu_operations=role.warps * 32 * count(trip, "MUFU"),
        mmas=flops(trip) / _MMA_FLOPS,
        shared_bytes=operand_bytes(trip) + role.warps * 32 * 4 * words_per_lane + role.copied_bytes,
    )


def cycles_by_unit(roles: dict[str, Work]) -> dict[str, float]:
    """In both kernels, each role of one warp has a scheduler that the others of one warp do not."""
    total = Work(*map(sum, zip(*roles.values(), strict=True)))
    spread = sum(x.instructions for x in roles.values() if x.warps > 1) / SCHEDULERS
    return {
        "tensor cores": total.mmas * _MMA_FLOPS / TENSOR_FLOPS,
        "MUFU": total.mufu_operations / MUFU_OPERATIONS,
        "shared memory": total.shared_bytes / SHARED_BYTES,
        "issue, busiest scheduler": spread
        + max(x.instructions for x in roles.values() if x.warps == 1),
        "issue, mean scheduler": total.instructions / SCHEDULERS,
    }
