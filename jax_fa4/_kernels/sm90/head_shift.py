"""Heads of 16 n + 8 dims, of which every other one starts in the middle of a 32-byte sector.

TMA is slow to copy those to the start of a tile. So the tiles of an odd KV head begin 8 columns
before its first, and TMA fills those in with zeros. They change no score, as all operands have the
same shift, and the tiles are wide enough. The results have that shift too.
"""

from __future__ import annotations

from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value

_COLUMNS = 8
_WORDS = 2  # that a thread has of so many columns, in a packed fragment


def first_column(shifts: bool, head: Value, group: Value = 1) -> Value:
    """That of the tiles, for a query head with its `group`, or for a KV head."""
    return -_COLUMNS * (head // group & 1) if shifts else 0


def undone(packed: Fragment, first: Value) -> Fragment:
    """A result whose tile starts at column `first`, from its column 0 on."""
    if isinstance(first, int):
        return packed
    later = packed[_WORDS:]
    return [ptx.where(first < 0, *x) for x in zip(later, packed, strict=False)] + packed[-_WORDS:]
