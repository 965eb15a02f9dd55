"""How the host has laid out an array that mods read, so that a kernel can access it cheaply."""

from __future__ import annotations

from typing import NamedTuple

from jax_fa4._core.tiles import Int

MARGIN = 256  # elements: more than a thread's indices span, and whole groups
LARGEST_GROUP = 32
WARP_ROWS = 16  # of a wgmma fragment
WIDEST_BLOCK = 128


class ArrayLayout(NamedTuple):
    vector: int = 1  # elements of the last axis that one access may take
    # Whether `MARGIN` zeros lie at both ends of that axis. A thread then checks one index for all
    # its accesses.
    has_margins: bool = False
    # Whether the last two axes are in the order of wgmma fragments, so that a warp's access is one
    # run of memory. Each row then holds `WARP_ROWS` of the matrix, and `WIDEST_BLOCK` more columns.
    is_interleaved: bool = False

    @property
    def group(self) -> int:
        """The columns of which each of a row's four lanes has one vector."""
        return 4 * self.vector

    def place(self, row: Int, column: Int) -> Int:
        """Where an element lies in its interleaved row. Each bit of the two moves on its own."""
        within = (column & 6) * (self.vector // 2) | column >> 2 & self.vector - 2 | column & 1
        return (column & -self.group) * WARP_ROWS | (row & WARP_ROWS - 1) * self.group | within

    def element_at(self, place: Int) -> tuple[Int, Int]:
        """The inverse of `place`."""
        lane, within = place // self.vector & 3, place & self.vector - 1
        first = place // (WARP_ROWS * self.group) * self.group
        return place // self.group % WARP_ROWS, first + (within & -2) * 4 + 2 * lane + (within & 1)
