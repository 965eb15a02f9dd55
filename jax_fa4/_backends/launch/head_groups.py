"""How the backward divides a KV head's query heads among work tiles.

More work tiles let the SMs finish together, but they then sum dK and dV through global memory. The
costs here are fitted to timings on an H100 and an H200.
"""

from __future__ import annotations

import math

import numpy as np

from jax_fa4._backends.launch import tile_costs
from jax_fa4._backends.launch.backward_tiling import Tiling
from jax_fa4._core.split_kv import ceil_div
from jax_fa4._plan.batch import Batch
from jax_fa4._plan.order import Tuning

# What a work tile takes beside its blocks, as a number of queries. That is for one contributor, for
# two, which store and load, and for more, which need slow atomic additions.
_OVERHEADS = 96, 200, 380
# Few causal work tiles need sections whose dQ outgrows L2. That costs this share of the time for
# each further head in a work tile, until nearly every addition misses.
_L2_COST, _MOST_L2_COST = 0.02, 0.08
# A GPU may have fewer SMs, or lend some to a collective, so a choice must suit this share too.
_FEWER_SMS = 7 / 8
# Of `enough_work_tiles`. Unlike a mask, lengths cannot make a tile far heavier than its neighbours.
_SHARE_FOR_ANY_LENGTHS = 1 / 3
# A narrow window has a sweep for each head (`order.heads_take_turns`). Under a wide one they take
# turns, and with more than `_MOST_TURNS`, L2 loses the queries and their dQ between key tiles.
_NARROW_WINDOW, _WIDE_WINDOW = 3 / 8, 7 / 8  # shares of a sequence's keys
_MOST_TURNS = 2


def heads_per_work_tile(batch: Batch, tiling: Tiling, tuning: Tuning) -> int:
    if batch.mods is not None and batch.mods.mask_varies_by_head:
        return 1  # each head has its own blocks
    divisors = [n for n in range(1, batch.group + 1) if batch.group % n == 0]

    def those_that_leave(work_tiles: float) -> list[int]:
        return [n for n in divisors if n == 1 or _work_tiles(batch, tiling, n) >= work_tiles]

    if batch.group == 1 or not (tuning.knows_sms and batch.masks_only_by_window):
        return max(those_that_leave(tuning.enough_work_tiles))
    fewest_tiles = 0 if batch.is_full else tuning.enough_work_tiles * _SHARE_FOR_ANY_LENGTHS
    choices = those_that_leave(fewest_tiles)
    return min(choices, key=lambda heads: _relative_time(batch, tiling, tuning, heads))


def starts_from_zeros(batch: Batch, contributors: int, accum_bytes: int, tuning: Tuning) -> bool:
    """Whether `backward_preprocess` zeroes the accumulator of dK and dV.

    The contributors finish at about the same time, and would all wait for the first one's store.
    """
    return contributors > 2 and not batch.deterministic and accum_bytes <= tuning.backward_l2_bytes


def _work_tiles(batch: Batch, tiling: Tiling, heads: int) -> int:
    return ceil_div(len(batch.k), tiling.keys) * batch.q.shape[1] // heads


def _relative_time(batch: Batch, tiling: Tiling, tuning: Tuning, heads: int) -> float:
    """Of the backward with that many heads in a work tile."""
    overhead = _OVERHEADS[min(batch.group // heads, len(_OVERHEADS)) - 1]
    durations = tile_costs.visiting_queries(batch, tiling.queries, tiling.keys) * heads + overhead
    slowdown = 1 + (_dq_cost(batch, tiling, tuning, heads) if tiling.dq_config is None else 0)
    if not batch.is_full:  # only the device knows how evenly the SMs would finish
        return slowdown * durations.sum() / heads
    durations = np.sort(durations)[::-1].repeat(batch.keys.count * batch.q.shape[1] // heads)
    return slowdown * sum(_finish(durations, round(tuning.sms * x)) for x in (1, _FEWER_SMS))


def _dq_cost(batch: Batch, tiling: Tiling, tuning: Tuning, heads: int) -> float:
    """The share of time that summing dQ takes more than with one head."""
    share = tile_costs.window_share(batch)
    if share <= _NARROW_WINDOW:
        # A sequence's last key tiles are shorter, but between heads they wait for the others.
        return share / 2 * (1 - 1 / heads)
    if share <= _WIDE_WINDOW and heads > _MOST_TURNS:
        return math.inf
    if batch.window[1] is None:
        return 0
    scarcity = min(tuning.enough_work_tiles / _work_tiles(batch, tiling, heads), 1)
    return scarcity * min(_L2_COST * (heads - 1), _MOST_L2_COST)


def _finish(durations: np.ndarray, sms: int) -> int:
    """When the last SM is done. `durations` fall, so the SM that starts last is the first free."""
    waves = np.pad(durations, (0, -len(durations) % sms)).reshape(-1, sms)
    return int((waves[::2].sum(axis=0) + waves[1::2, ::-1].sum(axis=0)).max())
