"""The Blackwell backward's mask, where a thread holds one key's P for many queries.

Counted from the tile's first key, a query's `start` and `end` each fit a byte. So the loading warp
packs those of four queries into two words, and one subtraction compares a key with all four.
The four are eight queries apart, so that eight such results shift together into a bit for each.
"""

from __future__ import annotations

from cutlass import Int32, Int64

from jax_fa4._kernels.common.bits import WORD_BITS
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.sm100.backward.config import TILE

_EACH_BYTE = 0x01010101
_TOP_BITS = 0x80808080 - 2**32


def read_bounds(intervals: Int64, first_key: Value) -> Fragment:
    """This lane's two words for the query tile whose intervals are at that global address."""
    first_query = (ptx.lane() >> 3) * WORD_BITS + (ptx.lane() & 7)
    addresses = (intervals + 8 * first_query + 8 * query for query in range(0, WORD_BITS, 8))
    keys = [key for address in addresses for key in ptx.load("global.nc", address, Int32, 2)]
    relative = [ptx.clamp(key - first_key, 0, TILE) for key in keys]
    return [sum(x << 8 * i for i, x in enumerate(relative[side::2])) for side in range(2)]


def write_bounds(bounds: Value, words: Fragment) -> None:
    ptx.store("shared", bounds + 8 * ptx.lane(), words)


def visible(key: Value, bounds: Value, first_query: Value) -> Value:
    """A bit for each of 32 queries, set if it sees the tile's `key`th key."""
    # With the top bit set in each byte, subtracting four bounds never borrows between bytes, and a
    # byte keeps that bit exactly if the key is at or past its bound.
    keys, bits = key * _EACH_BYTE | _TOP_BITS, Int32(0)
    mine = bounds + 2 * first_query
    words = [
        x for at in range(0, 2 * WORD_BITS, 16) for x in ptx.load("shared", mine + at, Int32, 4)
    ]
    for starts, ends in zip(words[::2], words[1::2], strict=True):
        seen = (keys - starts) & ~(keys - ends) & _TOP_BITS
        text = "{ .reg .u32 low; shr.u32 low, $1, 1; add.u32 $0, low, $2; }"
        (bits,) = ptx.asm(text, bits, seen, results=[Int32], pure=True)
    return bits
