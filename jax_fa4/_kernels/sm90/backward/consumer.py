"""The consumer warpgroups of the Hopper backward: five MMAs a block, and the softmax's gradient.

Everything is computed transposed, with keys as rows, so that P and dS feed dV and dK straight from
registers. dS also goes through shared memory, because a warpgroup's part of dQ sums over the keys
of both.

    S' = K Q'     dP' = V dO'     dV += P' dO     dK += dS' Q     dQ' = K' dS'

This is what the two warpgroups do alike. `mainloop` has the order in which each does it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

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
from jax_fa4._kernels.common.softmax import LOWEST
from jax_fa4._kernels.common.terms import indices, low_bits
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile
from jax_fa4._kernels.hardware.wgmma import Pending
from jax_fa4._kernels.sm90.backward import column_vectors, masks
from jax_fa4._kernels.sm90.backward.storage import (
    DQ_ACCUM_READ,
    FIRST_AT_DQ,
    IS_PARTIAL,
    LAST_AT_DQ,
    NEEDS_MASK,
    Storage,
)
from jax_fa4._kernels.sm90.row_bits import where_set, where_set_again

_VECTOR_STRIDE = 16 * wgmma.THREADS
# A thread's spare registers hold the prefetched lse, or mask, of this many queries.
_EARLY_QUERIES = 64
_LANES = Lanes(query_bits=2)


class TileState(NamedTuple):
    """What a consumer thread keeps in registers about a work tile."""

    stage: Value  # of K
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
class Consumer:
    """The role of a consumer warpgroup. A subclass gives the order of its `iteration`."""

    warpgroup: ClassVar[int]
    storage: Storage
    arguments: Arguments
    blocks: QueryBlocks
    warp: Value  # within the warpgroup
    q_consumer: PipelineState
    ds_producer: PipelineState
    ds_consumer: PipelineState
    staging_consumer: PipelineState
    dq_is_staged: ptx.Variable  # 1 from `stage_dq` until `hand_over_dq` has told the writer

    @classmethod
    def start(
        cls, storage: Storage, arguments: Arguments, blocks: QueryBlocks, warp: Value
    ) -> Self:
        return cls(
            storage,
            arguments,
            blocks,
            warp,
            storage.q_pipeline.consumer(),
            storage.ds_pipeline.producer(),
            storage.ds_pipeline.consumer(),
            storage.staging_pipeline.consumer(),
            ptx.Variable(Int32),
        )

    @cute.jit
    def run(self) -> None:
        storage, work_tiles = self.storage, self.storage.scheduler.work_tiles()
        k_consumer, v_consumer = storage.k_pipeline.consumer(), storage.v_pipeline.consumer()
        work = work_tiles.next()
        while work.exists:
            tile = self.open(work, k_consumer.wait())
            v_consumer.wait()
            dk = wgmma.zeros(storage.warpgroup_columns(storage.q, 0).columns)
            dv = wgmma.zeros(storage.warpgroup_columns(storage.dout, 0).columns)
            blocks_left = self.blocks.count(work)
            if blocks_left == 0:  # otherwise `publish_ds` frees V
                storage.v_pipeline.empty(0).arrive()
            while blocks_left > 0:
                blocks_left -= 1
                dk, dv = self.iteration(tile, self.next_block(), dk, dv, blocks_left == 0)
            self.hand_over_dq()
            self.epilogue(work, tile, dk, dv)
            work = work_tiles.next()

    def iteration(
        self, tile: TileState, block: BlockState, dk: Fragment, dv: Fragment, is_last: Value
    ) -> tuple[Fragment, Fragment]:
        """Takes one block: stages its contribution to dQ, and returns dK and dV with it added."""
        raise NotImplementedError

    def key_rows(self) -> list[Value]:
        """This thread's two rows of the tile of keys."""
        first_warp = 0 if self.storage.config.splits_columns else self.warpgroup * wgmma.WARPS
        return wgmma.thread_rows(first_warp + self.warp)

    def open(self, work: WorkTile, stage: Value) -> TileState:
        rows, factors = self.key_rows(), self.arguments.kv_factors
        rescaling = self.arguments.rescaling(work)
        if factors is None:
            return TileState(stage, rescaling, None, None)
        pairs = []
        for row in rows:
            address = ptx.address_of(factors, work.tile.row + row, self.blocks.kv_head(work))
            text = "@$3 ld.global.v2.f32 {$0, $1}, [$2];"
            pairs.append(ptx.asm(text, address, row < work.tile.rows, updated=[1.0, 1.0]))
        return TileState(stage, rescaling, *map(list, zip(*pairs, strict=True)))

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

    def read_deltas(self, tile: TileState, block: BlockState) -> Fragment:
        """delta as the initial accumulator of dP, so that it needs no registers of its own."""
        if self.storage.config.adds_delta or self.storage.config.drops:
            return []
        return _times(self.deltas(block), tile.value_factors, inverted=True)

    def deltas(self, block: BlockState) -> Fragment:
        vector = self.storage.metadata(block.stage).deltas
        return wgmma.on_both_rows(wgmma.read_columns(vector, self.storage.config.queries))

    def issue_dp(self, block: BlockState, deltas: Fragment, fenced: bool) -> Pending:
        """Gives `delta - dP`, because wgmma can negate an operand but not its accumulator."""
        v = self.storage.warpgroup_keys(self.storage.v, self.warpgroup)
        dout = self.storage.dout[block.stage].first_columns(self.storage.config.narrow_width)
        addend = self.addend(block, 1)
        return wgmma.multiply(v, dout.T, deltas, sign=-1, fenced=fenced, plus=addend)

    def probabilities(
        self, qk: Fragment, tile: TileState, block: BlockState
    ) -> tuple[Fragment, Factors]:
        """P, packed and after dropout, and what turns `dP - delta` into the gradients."""
        config, hook, place = self.storage.config, self.arguments.hook, self.place(block)
        qk = _times(qk, tile.key_factors)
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
        # The softcap's derivative is computed from the masked scores, which saves keeping a second
        # copy. P is 0 there and 0 * inf is NaN, so the fill is then finite.
        hook = self.arguments.hook
        fill = LOWEST if const_expr(hook.inner is not None and hook.unit is None) else -math.inf
        if block.flags & NEEDS_MASK != 0:
            words = block.early_mask or masks.read(mask, count)
            scores = masks.apply(scores, words, self.key_rows(), fill)
        if const_expr(hook.mods.visible is not None):
            if block.flags & IS_PARTIAL != 0:
                scores = where_set(block.shown, scores, fill)
        return scores

    def centred(self, accumulator: Fragment, tile: TileState, block: BlockState) -> Fragment:
        """`dP - delta`, from dP's accumulator. Dropout comes between the two."""
        hook, negated = self.arguments.hook, _times(accumulator, tile.value_factors)
        if hook.mods.kept is None:
            return [-x for x in negated]
        kept = where_set_again(block.kept, negated, 0.0)
        terms = zip(kept, block.early_deltas or self.deltas(block), strict=True)
        return [ptx.fma(x, hook.after_dropout(-1.0), -delta) for x, delta in terms]

    def add_to_learned(self, centred: Fragment, factors: Factors, block: BlockState) -> None:
        if not factors.learned or (self.storage.config.splits_columns and self.warpgroup):
            return  # with 64 keys, both warpgroups have the same scores
        terms = [ScalarMath().multiply(x, centred) for x in factors.learned]
        self.arguments.learned.add(self.arguments.hook.mods, self.place(block), _LANES, terms)

    def compute_ds(self, centred: Fragment, factors: Factors, tile: TileState) -> Fragment:
        """dS, packed. It also goes to shared memory, for `publish_ds`."""
        ds = _times(ScalarMath().multiply(factors.ds, centred), tile.key_factors)
        packed = ptx.pack(_all_times(ds, tile.rescaling.ds), self.storage.q.dtype)
        self.ds_producer.wait()
        if self.warpgroup < self.storage.ds.panels:  # with 64 keys, both have the same dS
            panel = self.storage.ds.panel_slice(self.warpgroup, 1)
            wgmma.store_transposed(panel, packed, self.warp)
        return packed

    @cute.jit
    def publish_ds(self, is_last: Value) -> None:
        """Signals that this warpgroup's dS is in shared memory. After the last block, frees V."""
        ptx.fence_shared_for_async()
        self.storage.ds_pipeline.full(0).arrive()
        if is_last:
            self.storage.v_pipeline.empty(0).arrive()

    def issue_dv(self, p: Fragment, block: BlockState, dv: Fragment) -> Pending:
        dout = self.storage.warpgroup_columns(self.storage.dout[block.stage], self.warpgroup)
        return wgmma.multiply(p, dout, dv)

    def issue_dk(self, ds: Fragment, block: BlockState, dk: Fragment) -> Pending:
        q = self.storage.warpgroup_columns(self.storage.q[block.stage], self.warpgroup)
        return wgmma.multiply(ds, q, dk)

    def issue_dq(self, tile: TileState) -> list[Pending]:
        """One MMA for each panel of this warpgroup's part of dQ, once both have published dS."""
        queries, columns = self.storage.config.dq_block(self.warpgroup)
        first_query, first_column = self.storage.dq_origin(self.warpgroup)
        k = self.storage.in_slice(self.storage.k[tile.stage])
        ds = self.storage.ds.row_slice(first_query, queries)
        panels = [k.panel_slice(first_column // 64 + i, 1) for i in range(columns // 64)]
        self.ds_consumer.wait()
        return [wgmma.multiply(panel.T, ds.T) for panel in panels]

    @cute.jit
    def stage_dq(self, panels: list[Fragment], tile: TileState, flags: Value) -> None:
        """Frees dS, and puts this warpgroup's part of dQ in its staging buffer.

        That is float32 for the writer to store or add, unless this is the last contributor. Then
        the buffer holds the others' sum, if there are others, and gets the finished 16-bit dQ.
        """
        self.storage.ds_pipeline.empty(0).arrive()
        mine = self.storage.staging_buffer(self.warpgroup) + 16 * (self.warp * 32 + ptx.lane())
        dq = _by_row_groups(panels)
        if flags & LAST_AT_DQ == 0:
            semaphore.store_vectors("shared", mine, _VECTOR_STRIDE, dq)
        else:
            if flags & FIRST_AT_DQ == 0:
                dq = semaphore.add_stored("shared", mine, _VECTOR_STRIDE, dq)
                # The 16-bit result overwrites floats that other warps may still be reading.
                ptx.sync_threads(DQ_ACCUM_READ + self.warpgroup, wgmma.THREADS)
            self.stage_final_dq(dq, tile.rescaling.dq_and_dk(self.arguments.scale))
        self.dq_is_staged.set(1)

    def stage_final_dq(self, dq: Fragment, scale: Value) -> None:
        staged = self.storage.staged_dq(self.warpgroup)
        for i, panel in enumerate(_by_panels(dq, staged.panels)):
            packed = ptx.pack(_all_times(panel, scale), staged.dtype)
            wgmma.store_transposed(staged.panel_slice(i, 1), packed, self.warp)

    @cute.jit
    def hand_over_dq(self) -> None:
        """Gives the staging buffer to the writer, if it holds a dQ.

        The fence is slow, so this is put off until the next iteration has to wait anyway.
        """
        if self.dq_is_staged.get() != 0:
            ptx.fence_shared_for_async()
            self.storage.staging_pipeline.empty(0).arrive()
            self.dq_is_staged.set(0)

    def epilogue(self, work: WorkTile, tile: TileState, dk: Fragment, dv: Fragment) -> None:
        """Sums dK and dV with those of the KV head's other work tiles, and stages them.

        Only the last contributor's are stored.
        """
        storage, arguments = self.storage, self.arguments
        index = work.index, self.blocks.kv_head(work), self.warpgroup * wgmma.WARPS + self.warp
        both = semaphore.sum_registers(
            dk + dv,
            self.blocks.dkv_contributor(work),
            ptx.address_of(arguments.dkv_accum, *index),
            ptx.address_of(arguments.dkv_semaphores, *index),
            arguments.deterministic != 0,
        )
        dk = _all_times(both[: len(dk)], tile.rescaling.dq_and_dk(arguments.scale))
        dv = _all_times(both[len(dk) :], arguments.dv_scale)
        is_real = [row < work.tile.rows for row in self.key_rows()]
        dk, dv = (wgmma.keep_rows(ptx.pack(x, storage.k.dtype), is_real) for x in (dk, dv))

        self.ds_producer.peek()  # waits until the other warpgroup's last dQ MMA has read K
        wgmma.store(storage.staged_dk(tile.stage, self.warpgroup), dk, self.warp)
        self.staging_consumer.wait()
        wgmma.store(storage.staged_dv(tile.stage, self.warpgroup), dv, self.warp)
        ptx.fence_shared_for_async()
        storage.staging_pipeline.empty(0).arrive()


def _by_row_groups(panels: list[Fragment]) -> Fragment:
    """The panels of dQ' as one fragment, in the order of `dq_accum`: row group by row group.

    A thread has four entries of each panel in a group of 8 queries.
    """
    return [x for i in range(0, len(panels[0]), 4) for panel in panels for x in panel[i : i + 4]]


def _by_panels(dq: Fragment, panels: int) -> list[Fragment]:
    """The inverse of `_by_row_groups`."""
    return [[x for i, x in enumerate(dq) if i // 4 % panels == p] for p in range(panels)]


def _times(fragment: Fragment, factors: list[Value] | None, inverted: bool = False) -> Fragment:
    """`fragment` with its two rows multiplied, or divided, by `factors` if there are any."""
    if factors is None:
        return fragment
    return wgmma.scale_rows(fragment, [1.0 / x for x in factors] if inverted else factors)


def _all_times(fragment: Fragment, factor: Value | None) -> Fragment:
    return fragment if factor is None else [x * factor for x in fragment]
