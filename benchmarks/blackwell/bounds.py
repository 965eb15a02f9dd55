"""What each role does in one steady-state iteration, and the cycles that each unit needs for that.

At head dim 128, a forward iteration is 256 queries by 128 keys, and a backward one 128 by 128.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.blackwell.loops import Trip, count, steady_trips

# One B200 SM, per cycle.
SCHEDULERS = 4  # each issues one instruction, for every fourth warp
MUFU_OPERATIONS = 16
TENSOR_FLOPS = 8192
SHARED_BYTES = 128

_MMA_FLOPS = 2 * 128 * 128 * 16
_OPERAND_BYTES = 128 * 16 * 2
_TILE_BYTES = 128 * 128 * 2
_COPIES_PER_ITERATION = 4  # at most: two tiles, in halves of 64 columns
# An MMA's descriptor for 16-bit operands and a float32 accumulator. The group: N / 8 and M / 16.
_DESCRIPTOR = re.compile(r"\b0x([48][0-9a-f]{2})[08]490\b")


class Role(NamedTuple):
    name: str
    warps: int
    recognises: Callable[[Trip], bool]
    # Of several such loops: `min` for the one without masks, and `max` where that is in doubt.
    choose: Callable[..., Trip] = max
    copied_bytes: int = 0  # by TMA, whose box sizes are not in the code
    optional: bool = False


class Work(NamedTuple):
    """Of all a role's warps together."""

    warps: int
    instructions: int
    mufu_operations: int
    mmas: int
    shared_bytes: int


def _has(*prefixes: str, without: tuple[str, ...] = ()) -> Callable[[Trip], bool]:
    return lambda trip: all(count(trip, x) for x in prefixes) and not count(trip, *without)


# Our loop over dV and dK is much the same, but for a division.
_DRAINS_DQ = _has("LDTM", "STS", without=("F2FP", "MUFU"))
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
        # TMA reads what this role stages, whichever warp asks it to.
        Role("dQ drain", 4, _DRAINS_DQ, copied_bytes=2 * _TILE_BYTES),
        Role("dQ write", 1, _has("UBLKRED", without=("LDTM",)), optional=True),
    ),
}


def work_by_role(sass: str, direction: str, masked: bool = False) -> dict[str, Work]:
    """For a block that is wholly visible or, with `masked`, for one that is so in part."""
    shapes = {int(bits, 16) >> 1 for bits in _DESCRIPTOR.findall(sass)}
    if shapes != {128 // 16 << 7 | 128 // 8}:
        raise ValueError("the counts assume that every MMA is 128 x 128 x 16")
    steady, found = steady_trips(sass), {}
    for role in ROLES[direction]:
        trips, choose = steady, role.choose
        if masked and role.choose is min:
            trips, choose = steady_trips(sass, masked=True), max
        if candidates := list(filter(role.recognises, trips)):
            found[role.name] = _work(role, choose(candidates, key=len))
        elif not role.optional:
            raise ValueError(f"no loop of this {direction} kernel looks like the {role.name} role")
    return found


def _work(role: Role, trip: Trip) -> Work:
    operands = sum(x.operands.count("gdesc") for x in trip if x.opcode.startswith("UTCHMMA"))
    # The loads of both kernels are broadcasts or one word a lane: one cycle each.
    words_per_lane = count(trip, "LDS", "STS") + count(trip, "STS.64") + 3 * count(trip, "STS.128")
    unrolled = max(1, count(trip, "UTMALDG") // _COPIES_PER_ITERATION)
    return Work(
        role.warps,
        instructions=role.warps * len(trip) // unrolled,
        mufu_operations=role.warps * 32 * count(trip, "MUFU"),
        mmas=role.warps * count(trip, "UTCHMMA"),
        shared_bytes=role.warps * (operands * _OPERAND_BYTES + 32 * 4 * words_per_lane)
        + role.copied_bytes,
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
