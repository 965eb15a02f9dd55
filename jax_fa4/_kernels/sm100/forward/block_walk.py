"""A work tile's blocks of keys, one after another, for the roles that have no time to search."""

from __future__ import annotations

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32, const_expr

from jax_fa4._core.tiles import WORD_BLOCKS, KeyBlock, KeyBlocks
from jax_fa4._kernels.common.block_list import BlockList, NumberedBlocks
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Value, Variable


def in_order(blocks: KeyBlocks) -> KeyBlocks | ListWalk:
    """The same blocks, for a caller of `nth(0)`, `nth(1)` and so on."""
    if isinstance(blocks, NumberedBlocks) and blocks.listed is not None:
        return ListWalk(blocks, blocks.listed, *(Variable(Int32) for _ in range(3)))
    return blocks


@dataclass(frozen=True)
class ListWalk:
    """Keeps a word of the block list in registers, and searches only when that is used up."""

    blocks: NumberedBlocks
    listed: BlockList
    first_key: Variable  # of the word
    unvisited: Variable
    partial: Variable

    @cute.jit
    def nth(self, index: Value) -> KeyBlock:
        if self.unvisited.get() == 0:
            self.take_word_of(self.blocks.nth(index))
        unvisited = self.unvisited.get()
        among = unvisited if const_expr(self.blocks.is_reversed) else unvisited & -unvisited
        (bit,) = ptx.asm("bfind.u32 $0, $1;", among, results=[Int32], pure=True)
        flag = Int32(1) << bit
        self.unvisited.set(unvisited ^ flag)
        first_key = self.first_key.get() + bit * self.blocks.size
        return KeyBlock(first_key, self.partial.get() & flag != 0)

    def take_word_of(self, block: KeyBlock) -> None:
        """The list lacks `block` if that is the one block of a tile that sees no key."""
        number = block.first_key // self.blocks.size
        flag = Int32(1) << number % WORD_BLOCKS
        word = self.listed.word(self.blocks.tile, number // WORD_BLOCKS)
        self.first_key.set(number // WORD_BLOCKS * WORD_BLOCKS * self.blocks.size)
        self.unvisited.set(word.seen | flag)
        self.partial.set(word.partial | ptx.where(block.is_partial, flag, 0))
