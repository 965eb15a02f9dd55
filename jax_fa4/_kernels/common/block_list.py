"""The blocks of keys that a query tile visits under mods: those in its list, perhaps last first."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32

from jax_fa4._core.tiles import WORD_BLOCKS, BlockWord, KeyBlock, KeyBlocks, QueryTile
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Value


class BlockList(NamedTuple):
    """Those of all query tiles, for one head."""

    words: cute.Tensor  # [query tiles, heads or 1, words, 4]
    head: Value

    @classmethod
    def of(cls, words: cute.Tensor, head: Value) -> BlockList:
        return cls(words, ptx.clamp(head, 0, words.shape[1] - 1))

    def word(self, tile: Value, number: Value) -> BlockWord:
        address = ptx.address_of(self.words, tile, self.head, number)
        return BlockWord(*ptx.load("global.nc", address, Int32, 4))

    def count_through(self, tile: Value, block: Value) -> Value:
        """How many of a tile's blocks are that one or earlier. `block` may be -1."""
        word = self.word(tile, ptx.clamp(block // WORD_BLOCKS, 0, self.words.shape[2] - 1))
        count = word.before + cute.arch.popc(word.seen << 31 - (block & 31))
        return ptx.where(block < 0, 0, count)

    @cute.jit
    def nth(self, tile: Value, first_block: Value, n: Value) -> tuple[Int32, Boolean]:
        """A tile's nth block, and whether it is partial. A warp searches 32 words at a time."""
        last, lane = self.words.shape[2] - 1, ptx.lane()
        number, passed = first_block // WORD_BLOCKS, Int32(32)
        seen, partial, before = Int32(0), Int32(0), Int32(0)
        while passed == 32:
            seen, partial, before, count = self.word(tile, ptx.clamp(number + lane, 0, last))
            passed = _lanes_with((before + count <= n) & (number + lane < last))
            number += passed
        seen, partial, before = [cute.arch.shuffle_sync(x, passed) for x in (seen, partial, before)]
        bit = _lanes_with(cute.arch.popc(seen << 31 - lane) <= n - before)
        return number * WORD_BLOCKS + bit, partial >> (bit & 31) & 1 != 0

    @cute.jit
    def latest_visitor(self, block: Value, first_tile: Value, last_tile: Value) -> Int32:
        """The last of those query tiles that lists `block`. The first one does."""
        tile, passed = Int32(last_tile), Int32(32)
        while passed == 32:
            mine = ptx.clamp(tile - ptx.lane(), first_tile, last_tile)
            seen = self.word(mine, block // WORD_BLOCKS).seen >> block % WORD_BLOCKS & 1
            visitors = cute.arch.vote_ballot_sync(seen != 0)
            passed = cute.arch.popc(~visitors & visitors - 1)
            tile -= passed
        return tile


def _lanes_with(condition: Value) -> Int32:
    return cute.arch.popc(cute.arch.vote_ballot_sync(condition))


@dataclass(frozen=True)
class NumberedBlocks(KeyBlocks):
    """Its cursor, `start` and `end` count the blocks that the tile visits. Whole warps use it."""

    tile: Value  # its row in the table
    listed: BlockList | None
    is_reversed: bool

    @property
    def count(self) -> Value:
        return self.end - self.start

    @property
    def has_several(self) -> Value:
        return self.count > 1

    def nth(self, index: Value) -> KeyBlock:
        return self.at(self.start + index)

    def after(self, cursor: Value) -> Value:
        return cursor + 1

    def at(self, cursor: Value) -> KeyBlock:
        n = self.end - 1 - cursor if self.is_reversed else cursor
        if self.listed is None:
            return KeyBlock(self.queries.start + n * self.size)
        block, is_partial = self.listed.nth(self.tile, self.queries.start // self.size, n)
        is_empty = self.queries.end == 0
        return KeyBlock(ptx.where(is_empty, 0, block * self.size), is_partial | is_empty)


@dataclass(frozen=True)
class BlockOrder:
    """How a general forward kernel goes through a tile's keys."""

    words: cute.Tensor | None = None
    # Position biases favour recent keys. With those first, the running maximum seldom has to rise.
    is_reversed: bool = False

    def blocks(self, index: Value, head: Value, queries: QueryTile, size: int) -> KeyBlocks:
        interval = KeyBlocks.of(queries, size)
        listed = None if self.words is None else BlockList.of(self.words, head)
        if listed is None and not self.is_reversed:
            return interval
        count = interval.count if listed is None else queries.listed_blocks + 1 * (queries.end == 0)
        return NumberedBlocks(queries, size, Int32(0), count, index, listed, self.is_reversed)
