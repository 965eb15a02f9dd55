"""What consumer warpgroups do whose rows are keys, in the backward and in the dK and dV kernel.

They turn a block's S and dP into P and dS. Both are transposed, so that they feed dV and dK
straight from registers.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import cutlass.cute as cute
from cutlass import Int32, const_expr

from jax_fa4._core.mods import KEY, POSITION
from jax_fa4._kernels.common import semaphore
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.float16_range import Rescaling
from jax_fa4._kernels.common.learned import Lanes
from jax_fa4._kernels.common.query_blocks import QueryBlocks
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.common.score_hook import Corner, Factors, ScalarMath
from jax_fa4._kernels.common.terms import indices, low_bits
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile
from jax_fa4._kernels.hardware.wgmma import Pending
from jax_fa4._kernels.sm90.backward import column_vectors, masks
from jax_fa4._kernels.sm90.backward.operands import IS_PARTIAL, NEEDS_MASK, Operands
from jax_fa4._kernels.sm90.gradient_math import masked_score, times
from jax_fa4._kernels.sm90.row_bits import where_set, where_set_again

# A thread's spare registers hold the prefetched lse, or mask, of this many queries.
_EARLY_QUERIES = 64
_LANES = Lanes(query_bits=2)


class TileState(NamedTuple):
    """What a consumer thread keeps in registers about a work tile."""

    stage: Value  # of K
    kv_head: Value
    rescaling: Rescaling
    # With an fp8 cache: the factors that K and V still lack, in the thread's two rows.
    key_factors: list[Value] | None
    value_factors: list[Value] | None


class BlockState(NamedTuple):
    """What a consumer thread keeps in registers about a block of queries."""

    stage: Value  # of Q and dO
    flags: Value
    early_mask: Fragment
    early_lse_log2: Fragment
    early_deltas: Fragment  # under dropout, if lse needs no registers
    corner: Corner | None  # if the mods need it in every block
    shown: Fragment  # for each row, a bit for each score: by the mods' mask
    kept: Fragment  # and by dropout


@dataclass(frozen=True)
class KeyRowsConsumer:
    warpgroup: ClassVar[int]
    most_floats: ClassVar[int] = semaphore.MOST_FLOATS
    storage: Operands
    arguments: Arguments
    blocks: QueryBlocks
    warp: Value  # within the warpgroup
    q_consumer: PipelineState

    def key_rows(self) -> list[Value]:
        """This thread's two rows of the tile of keys."""
        first_warp = 0 if self.storage.config.shares_keys else self.warpgroup * wgmma.WARPS
        return wgmma.thread_rows(first_warp + self.warp)

    def open(self, work: WorkTile, stage: Value) -> TileState:
        rows, factors = self.key_rows(), self.arguments.kv_factors
        rescaling, head = self.arguments.rescaling(work), self.blocks.kv_head(work)
        if factors is None:
            return TileState(stage, head, rescaling, None, None)
        pairs = []
        for row in rows:
            address = ptx.address_of(factors, work.tile.row + row, head)
            text = "@$3 ld.global.v2.f32 {$0, $1}, [$2];"
            pairs.append(ptx.asm(text, address, row < work.tile.rows, updated=[1.0, 1.0]))
        return TileState(stage, head, rescaling, *map(list, zip(*pairs, strict=True)))

    def next_block(self) -> BlockState:
        stage = self.q_consumer.wait()
        (flags,) = ptx.load("shared", self.storage.metadata(stage).flags, Int32)
        block, mods = BlockState(stage, flags, [], [], [], None, [], []), self.arguments.hook.mods
        return self.with_corner(block) if mods.score or mods.kept else block

    def with_corner(self, block: BlockState) -> BlockState:
        return block._replace(
            corner=block.corner or Corner.receive(self.storage.corner(block.stage))
        )

    def prefetch_metadata(self, block: BlockState) -> BlockState:
        """Reads the mask and lse before they are needed.

        Running MMAs take most of shared memory's bandwidth, so a load from there can take long.
        """
        config, metadata = self.storage.config, self.storage.metadata(block.stage)
        mask, lse_log2 = [], []
        if config.queries <= _EARLY_QUERIES:
            mask = masks.read(metadata.mask, config.queries, block.flags & NEEDS_MASK != 0)
        if not config.adds_statistics:
            lse_log2 = wgmma.read_columns(metadata.lse_log2, min(config.queries, _EARLY_QUERIES))
        deltas = self.deltas(block) if config.adds_statistics and config.drops else []
        return block._replace(early_mask=mask, early_lse_log2=lse_log2, early_deltas=deltas)

    def addend(self, block: BlockState, which: int) -> tuple[Fragment, SharedTile] | None:
        """The operands that make an MMA apply lse (`which` is 0) or delta (1), or None."""
        if not (self.storage.config.adds_statistics, self.storage.config.adds_delta)[which]:
            return None
        return column_vectors.mma_operands(self.storage.statistic_addends(block.stage)[which])

    def issue_qk(self, tile: TileState, block: BlockState) -> Pending:
        k = self.storage.warpgroup_keys(self.storage.k[tile.stage], self.warpgroup)
        q = self.storage.q[block.stage].first_columns(self.storage.config.narrow_width)
        return wgmma.multiply(k, q.T, plus=self.addend(block, 0))

    def deltas(self, block: BlockState) -> Fragment:
        vector = self.storage.metadata(block.stage).deltas
        return wgmma.on_both_rows(wgmma.read_columns(vector, self.storage.config.queries))

    def probabilities(
        self, qk: Fragment, tile: TileState, block: BlockState
    ) -> tuple[Fragment, Factors]:
        """P, packed and after dropout, and what turns `dP - delta` into the gradients."""
        config, hook, place = self.storage.config, self.arguments.hook, self.place(block)
        qk = times_by_row(qk, tile.key_factors)
        scores = self.masked(hook.apply(ScalarMath(), qk, place), block)
        if config.adds_statistics:
            p = [ptx.exp2(x if hook.unit is not None else x * hook.outer) for x in scores]
        else:
            late = self.storage.metadata(block.stage).lse_log2 + 4 * _EARLY_QUERIES
            rest = wgmma.read_columns(late, config.queries - _EARLY_QUERIES)
            terms = zip(scores, wgmma.on_both_rows(block.early_lse_log2 + rest), strict=True)
            p = [ptx.exp2(ptx.fma(x, hook.outer, -lse)) for x, lse in terms]
        factors = hook.pull_back(ScalarMath(), p, qk, scores, place)
        if hook.mods.kept is not None:
            p = where_set(block.kept, p, 0.0)
        return ptx.pack(p, self.storage.q.dtype), factors

    def place(self, block: BlockState) -> Any:
        """That of this thread's scores, or None without the block's corner."""
        if block.corner is None:
            return None
        corner, size = block.corner, self.storage.config.queries
        columns = wgmma.on_both_rows(wgmma.column_offsets(size))
        positions = indices(corner.position + wgmma.first_column(), columns, low_bits(size) & ~6)
        rows = [8 * wgmma.row_of(i) for i in range(len(columns))]
        keys = indices(corner.key + self.key_rows()[0], rows, clear_bits=8)
        return self.arguments.hook.place(corner.slot, indices(corner.head), positions, keys)

    def row_words(self, block: BlockState, flag: Any) -> Fragment:
        place = self.place(block)
        rows = zip(*(wgmma.split_rows(place.leaves[x]) for x in (POSITION, KEY)), strict=True)
        return [place.given({POSITION: x, KEY: keys[:1]}).words(flag)[0] for x, keys in rows]

    @cute.jit
    def evaluate_masks(self, block: BlockState) -> BlockState:
        """Finds what the mods show and keep. It needs no scores, so it can run beside S's MMA."""
        mods, shown, kept = self.arguments.hook.mods, [], []
        if const_expr(mods.visible is not None):
            shown = [Int32(-1)] * 2
            if block.flags & IS_PARTIAL != 0:
                shown = self.row_words(self.with_corner(block), mods.visible)
        if const_expr(mods.kept is not None):
            kept = self.row_words(block, mods.kept)
        return block._replace(shown=shown, kept=kept)

    @cute.jit
    def masked(self, scores: Fragment, block: BlockState) -> Fragment:
        count, mask = self.storage.config.queries, self.storage.metadata(block.stage).mask
        hook = self.arguments.hook
        fill = masked_score(hook)
        if block.flags & NEEDS_MASK != 0:
            words = block.early_mask or masks.read(mask, count)
            scores = masks.apply(scores, words, self.key_rows(), fill)
        if const_expr(hook.mods.visible is not None):
            if block.flags & IS_PARTIAL != 0:
                scores = where_set(block.shown, scores, fill)
        return scores

    def centred(self, accumulator: Fragment, tile: TileState, block: BlockState) -> Fragment:
        """`dP - delta`, from an accumulator of `delta - dP`, or of `-dP` if delta comes late."""
        hook, negated = self.arguments.hook, times_by_row(accumulator, tile.value_factors)
        if not self.storage.config.subtracts_delta_late:
            return [-x for x in negated]
        if hook.mods.kept is not None:
            negated = where_set_again(block.kept, negated, 0.0)
        terms = zip(negated, block.early_deltas or self.deltas(block), strict=True)
        return [ptx.fma(x, hook.after_dropout(-1.0), -delta) for x, delta in terms]

    def add_to_learned(self, centred: Fragment, factors: Factors, block: BlockState) -> None:
        if not factors.learned or (self.storage.config.shares_keys and self.warpgroup):
            return  # with 64 keys, both warpgroups have the same scores
        terms = [times(x, centred) for x in factors.learned]
        self.arguments.learned.add(self.arguments.hook.mods, self.place(block), _LANES, terms)

    def packed_ds(self, centred: Fragment, factors: Factors, tile: TileState) -> Fragment:
        ds = times_by_row(times(factors.ds, centred), tile.key_factors)
        return ptx.pack(times(ds, tile.rescaling.ds), self.storage.q.dtype)

    def summed_over_heads(self, work: WorkTile, gradients: Fragment) -> Fragment:
        """With those of the KV head's other work tiles. Only the last contributor gets the sum."""
        index = work.index, self.blocks.kv_head(work), self.warpgroup * wgmma.WARPS + self.warp
        return semaphore.sum_registers(
            gradients,
            self.blocks.dkv_contributor(work),
            ptx.address_of(self.arguments.dkv_accum, *index),
            ptx.address_of(self.arguments.dkv_semaphores, *index),
            self.arguments.deterministic != 0,
            self.most_floats,
        )

    def packed_result(self, work: WorkTile, gradient: Fragment, scale: Value | None) -> Fragment:
        """dK or dV in 16 bits, with zeros in the padding."""
        is_real = [row < work.tile.rows for row in self.key_rows()]
        return wgmma.keep_rows(ptx.pack(times(gradient, scale), self.storage.k.dtype), is_real)


def times_by_row(fragment: Fragment, factors: list[Value] | None) -> Fragment:
    return fragment if factors is None else wgmma.scale_rows(fragment, factors)
