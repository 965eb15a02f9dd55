"""Heads of 16 n + 8 dims, of which every other one starts in the middle of a 32-byte sector.

TMA is slow to copy those to the start of a tile. So the tiles of an odd KV head begin 8 columns
before its first, and TMA fills those in with zeros. They change no score, as all operands have the
same shift, and the tiles are wide enough. The results have that shift too.

All this is for an even number of KV heads. With others, the rows of one head would differ.
"""

from __future__ import annotations

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32

from jax_fa4._core.tiles import PANEL_COLUMNS
from jax_fa4._kernels.hardware import ptx, tma
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile

_COLUMNS = 8
_WORDS = 2  # that a thread has of so many columns, in a packed fragment


def first_column(shifts: bool, head: Value, group: Value = 1) -> Value:
    """That of the tiles, for a query head with its `group`, or for a KV head."""
    return -_COLUMNS * (head // group & 1) if shifts else 0


def undone(packed: Fragment, first: Value) -> Fragment:
    """A result whose tile starts at column `first`. If that is negative, from its column 0 on."""
    if isinstance(first, int):
        return packed
    later = packed[_WORDS:]
    return [ptx.where(first < 0, *x) for x in zip(later, packed, strict=False)] + packed[-_WORDS:]


def undone_in_first_panel(packed: Fragment, first: Value) -> Fragment:
    """As `Result.store` needs it."""
    words = PANEL_COLUMNS // _COLUMNS * _WORDS
    return undone(packed[:words], first) + packed[words:]


def chunks_skipped(first: Value) -> Value:
    """By how many 16-byte chunks `undone` moves a result."""
    return 0 if isinstance(first, int) else ptx.where(first < 0, 1, 0)


class WholeSectors(NamedTuple):
    """The forward's V, with a neighbouring head's 8 columns where other operands have zeros.

    TMA is faster on whole sectors. Those columns reach only the columns of O that are dropped. In
    an operand of the scores they would bring in the neighbour's NaNs.
    """

    array: cute.CopyAtom  # whose "heads" start every 8 columns
    head_dim: Int32

    @classmethod
    def describe(cls, v: cute.Tensor, box_rows: int) -> WholeSectors:
        rows, heads, dim = v.shape
        shape = rows, (heads - 1) * dim // _COLUMNS, dim + _COLUMNS
        layout = cute.make_layout(shape, stride=(v.stride[0], _COLUMNS, 1))
        return cls(tma.describe(cute.make_tensor(v.iterator, layout), box_rows), dim)

    def head(self, kv_head: Value) -> Value:
        return kv_head * self.head_dim // _COLUMNS - (kv_head & 1)


class Result(NamedTuple):
    """An array that TMA stores shifted tiles to, though a store cannot start before column 0.

    Such a tile's first panel is staged without the shift, and its last 8 columns are clipped.
    """

    whole: cute.CopyAtom
    clipped: cute.CopyAtom | None

    @classmethod
    def describe(cls, array: cute.Tensor, box_rows: int, shifts: bool) -> Result:
        if not shifts:
            return cls(tma.describe(array, box_rows), None)
        (rows, heads, dim), columns = array.shape, PANEL_COLUMNS - _COLUMNS
        shape = rows, heads, ptx.where(dim < columns, dim, columns)
        start = cute.make_tensor(array.iterator, cute.make_layout(shape, stride=array.stride))
        return cls(tma.describe(array, box_rows), tma.describe(start, box_rows))

    def store(self, tile: SharedTile, row: Value, count: Value, head: Value, first: Value) -> None:
        """As `tma.Rows.store`, for a tile that starts at column `first`."""
        whole = tma.Rows.of(self.whole)
        if self.clipped is None:
            return whole.store(tile, row, count, head, first)
        descriptor = ptx.where(first < 0, tma.Rows.of(self.clipped).descriptor, whole.descriptor)
        column = ptx.where(first < 0, 0, first)
        tma.Rows(descriptor).store(tile.panel_slice(0, 1), row, count, head, column)
        whole.store(tile.from_panel(1), row, count, head, first + PANEL_COLUMNS)
