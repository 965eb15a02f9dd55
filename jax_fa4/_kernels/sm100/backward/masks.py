"""The Blackwell backward's mask, where a thread holds one key's P for many queries.

Counted from the tile's first key, a query's `start` and `end` each fit a byte. So the loading warp
packs those of four queries into two words, and one subtraction compares a key with all four.
"""

from __future__ import annotations

from cutlass import Int32, Int64

from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.sm100.backward.config import TILE

_EACH_BYTE = 0x01010101
_TOP_BIT = 7


def read_bounds(intervals: Int64, first_key: Value) -> Fragment:
    """This lane's two words for the query tile whose intervals are at that global address."""
    mine = intervals + 32 * ptx.lane()
    keys = ptx.load("global.nc", mine, Int32, 4) + ptx.load("global.nc", mine + 16, Int32, 4)
    relative = [ptx.clamp(key - first_key, 0, TILE) for key in keys]
    return [sum(x << 8 * i for i, x in enumerate(relative[side::2])) for side in range(2)]


def write_bounds(bounds: Value, words: Fragment) -> None:
    ptx.store("shared", bounds + 8 * ptx.lane(), words)


def masked(p: Fragment, key: Value, bounds: Value, first_query: Value) -> Fragment:
    """`p`, but 0 for the queries that do not see the tile's `key`th key."""
    # With the top bit set in each byte, subtracting four bounds never borrows between bytes, and a
    # byte keeps that bit exactly if the key is at or past its bound.
    keys_with_top_bit = (key | 1 << _TOP_BIT) * _EACH_BYTE
    result = []
    for first in range(0, len(p), 8):
        words = ptx.load("shared", bounds + 2 * (first_query + first), Int32, 4)
        visible = [
            (keys_with_top_bit - words[i]) & ~(keys_with_top_bit - words[i + 1]) for i in (0, 2)
        ]
        for i, x in enumerate(p[first : first + 8]):
            result.append(ptx.where_bit(visible[i // 4], i % 4 * 8 + _TOP_BIT, x, 0.0))
    return result
