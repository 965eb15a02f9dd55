"""The mask of a block of the Hopper backward, as two bytes for each query.

Running MMAs leave little of shared memory's bandwidth, so a thread must read few bytes. With a
query's `[start, end)` of keys clamped to the tile, its bytes are `127 + start` and `128 - end`.
Subtract a key from the first and add it to the second: both top bits are then clear if and only if
`start <= key < end`. A word holds both starts and then both ends of two neighbouring queries. No
byte overflows into the next, so one 32-bit addition does all four.
"""

from __future__ import annotations

import struct

from cutlass import Float32, Int32

from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.sm90.backward.column_vectors import WARP_COLUMNS, padded

_MOST_KEYS = 128
_BIASES = 0x80807F7F - 2**32
_PER_KEY = 0x01010000 - 0x00000101  # adds 1 to both ends, and takes 1 from both starts
_TOP_BITS = 0x00800080, 0x80008000  # of a word's two queries


def size(queries: int) -> int:
    """In bytes. Each of the four lanes that hold a row of S reads a quarter."""
    return 2 * padded(queries)


def _lane_quarter(mask: Value, queries: int) -> Value:
    return mask + (ptx.lane() & 3) * (size(queries) // 4)


def write(mask: Value, intervals: Value, first_key: Value, queries: int) -> None:
    """A warp makes the mask from a query tile's `intervals` in global memory."""
    for first in range(0, queries, WARP_COLUMNS):
        query = ptx.clamp(first + 2 * ptx.lane(), 0, queries - 2)
        bounds = ptx.load("global.nc", intervals + 8 * query, Int32, 4)
        start, end, next_start, next_end = (ptx.clamp(x - first_key, 0, _MOST_KEYS) for x in bounds)
        word = start + (next_start << 8) - (end << 16) - (next_end << 24) + _BIASES
        ptx.store("shared", _lane_quarter(mask, queries) + first // 2 + (ptx.lane() & ~3), [word])


def read(mask: Value, queries: int, wanted: Value = True) -> Fragment:
    """This thread's words. Unless `wanted`, they are arbitrary."""
    text = f"@$5 ld.shared.v4.b32 {ptx.operands(0, 4)}, [$4];"
    addresses = [
        _lane_quarter(mask, queries) + offset for offset in range(0, size(queries) // 4, 16)
    ]
    return [word for x in addresses for word in ptx.asm(text, x, wanted, results=[Int32] * 4)]


def apply(scores: Fragment, words: Fragment, keys: list[Value], fill: float) -> Fragment:
    """`scores` with `fill` where masked. `keys` are this thread's two rows of the tile."""
    return [
        _keep_if_clear(
            score, words[i // 4] + keys[wgmma.row_of(i)] * _PER_KEY, _TOP_BITS[i % 2], fill
        )
        for i, score in enumerate(scores)
    ]


def _keep_if_clear(score: Value, word: Value, bits: int, fill: float) -> Float32:
    text = (
        f"{{ .reg .b32 set; .reg .pred keep; and.b32 set, $2, {bits:#x};"
        f" setp.eq.b32 keep, set, 0; selp.f32 $0, $1, 0f{struct.pack('>f', fill).hex()}, keep; }}"
    )
    return ptx.asm(text, score, word, results=[Float32], pure=True)[0]
