"""Where a work tile's float32 contribution to dQ, dK or dV lies, in shared and global memory.

It is cut into parts of 32 columns of tensor memory. A part has each warp's floats side by side, so
those of a block's real queries come first, and one bulk copy can leave out the others.
"""

from __future__ import annotations

from typing import NamedTuple

from cutlass import Int64, cute

from jax_fa4._core.tiles import Contributor
from jax_fa4._kernels.common import semaphore
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.query_blocks import QueryBlock
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.hardware import cta_pair, ptx, tmem
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.sm100.backward.config import TILE
from jax_fa4._kernels.sm100.backward.storage import WARPS

# The first two are the stages of `dkv_pipeline`, and the blocks of `dkv_accum`.
DV, DK, DQ = range(3)
PART_COLUMNS = 32
_WARP_ROWS = 32
_VECTOR_STRIDE = 16 * _WARP_ROWS  # a warp interleaves its threads, four floats from each at a time
_WARP_BYTES = 4 * PART_COLUMNS * _WARP_ROWS
PART_BYTES = WARPS * _WARP_BYTES


class CtaShare:
    """The rows that a CTA has of a block of each gradient: all, or in a pair half of them.

    An accumulator of 64 rows is folded: lanes 64 to 127 have the same rows, and other columns.
    """

    def __init__(self, keys: int, key_width: int, value_width: int, ctas: int = 1) -> None:
        self.ctas = ctas
        self.rows = {DV: keys // ctas, DK: keys // ctas, DQ: TILE // ctas}
        self.widths = {DV: value_width, DK: key_width, DQ: key_width}

    @property
    def rank(self) -> Value:
        return cta_pair.rank() if self.ctas > 1 else 0

    def folds(self, gradient: int) -> int:
        return tmem.LANES // self.rows[gradient]

    def key_of(self, lane: Value) -> Value:
        return self.rank * self.rows[DK] + lane % self.rows[DK] if self.ctas > 1 else lane

    def offset_in_part(self, gradient: int, lane: Value) -> Value:
        """Of a thread's first floats. Warps lie in the order of their rows."""
        warp = lane >> 5
        if self.folds(gradient) > 1:
            warp = (warp & 1) << 1 | warp >> 1
        return warp * _WARP_BYTES + 16 * (lane & _WARP_ROWS - 1)

    def real_dq_bytes(self, queries: Value) -> Value:
        """Of a part: those of the warps with a real query, or of the first, as no copy is empty."""
        rows = ptx.clamp(queries - self.rank * self.rows[DQ], 1, self.rows[DQ])
        return (rows + _WARP_ROWS - 1 >> 5) * (self.folds(DQ) * _WARP_BYTES)


class Contribution(NamedTuple):
    """A work tile's part in one block of a gradient, and that block's addresses."""

    contributor: Contributor
    accum: Int64  # the float32 sum of the contributors so far
    semaphore: Int64
    size: Value = PART_BYTES  # the bytes that are summed, from the start of each part

    @classmethod
    def to_dq(cls, arguments: Arguments, share: CtaShare, block: QueryBlock) -> Contribution:
        return cls(
            block.contributor,
            ptx.address_of(arguments.dq_accum, block.index, block.head, share.rank),
            ptx.address_of(
                arguments.dq_semaphores, block.index, block.head * share.ctas + share.rank
            ),
            share.real_dq_bytes(block.queries.rows),
        )

    @classmethod
    def to_dkv(
        cls, arguments: Arguments, share: CtaShare, work: WorkTile, which: Value
    ) -> Contribution:
        blocks, arrays = arguments.blocks(TILE), (arguments.dkv_accum, arguments.dkv_semaphores)
        place = work.index, blocks.kv_head(work), 2 * share.rank + which
        return cls(blocks.dkv_contributor(work), *(ptx.address_of(x, *place) for x in arrays))


class Piece(NamedTuple):
    """A thread's floats in each part of a contribution."""

    offset: Value
    is_summed: Value

    def stage(self, values: Fragment, part: Value) -> None:
        """Stores them in the part at that address of shared memory."""
        text = f"@$1 st.shared.v4.f32 [$0], {ptx.operands(2, 4)};"
        for i in range(len(values) // 4):
            address = part + self.offset + i * _VECTOR_STRIDE
            ptx.asm(text, address, self.is_summed, *values[4 * i : 4 * i + 4])

    @cute.jit
    def send(self, values: Fragment, to: Contribution) -> None:
        """Puts those of the first part into the sum, straight from the registers."""
        if self.is_summed:
            semaphore.contribute(values, to.contributor, self._address(to, 0))

    def load(self, of: Contribution, first: int, columns: int) -> Fragment:
        """What the earlier contributors have summed in those columns."""
        values: Fragment = []
        for column in range(first, first + columns, PART_COLUMNS):
            mine = self._address(of, column)
            values += semaphore.load_vectors("global.cg", mine, _VECTOR_STRIDE, PART_COLUMNS)
        return values

    def _address(self, of: Contribution, column: int) -> Int64:
        return of.accum + self.offset + column // PART_COLUMNS * PART_BYTES
