"""The consumer warpgroups of the dQ kernel: three MMAs a block, and the softmax's gradient.

    S = Q K'     dP = dO V'     dQ += dS K

They take turns to issue S and dP, so that one's arithmetic overlaps the other's MMAs.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Numeric

from jax_fa4._kernels.common.block_list import BlockOrder
from jax_fa4._kernels.common.float16_range import Rescaling
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.common.score_hook import ScalarMath, ScoreHook
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory, SharedTile
from jax_fa4._kernels.sm90 import head_shift
from jax_fa4._kernels.sm90.direct_store import store_rows
from jax_fa4._kernels.sm90.forward.config import ForwardConfig
from jax_fa4._kernels.sm90.forward.query_rows import Block, Mask, QueryRows
from jax_fa4._kernels.sm90.forward.storage import Storage
from jax_fa4._kernels.sm90.gradient_math import masked_score, times
from jax_fa4._kernels.sm90.row_bits import where_set


class Arguments(NamedTuple):
    q: cute.CopyAtom
    k: cute.CopyAtom
    v: cute.CopyAtom
    dout: cute.CopyAtom
    dq: cute.Tensor  # its padding is already zero
    table: cute.Tensor  # these three are a forward's plan
    intervals: cute.Tensor
    block_words: cute.Tensor | None
    counter: cute.Tensor  # of the work tiles claimed so far
    statistics: cute.Tensor  # lse and delta, in the tiles of `backward_preprocess`
    first_tiles: cute.Tensor  # each sequence's first of those
    kv_factors: cute.Tensor | None  # [rows, KV heads, 2]: what widened fp8 K and V still lack
    ds_scales: cute.Tensor | None  # [sequences, KV heads], with float16
    scale: Value
    hook: ScoreHook
    group: Int32  # query heads for each KV head


@dataclass(frozen=True)
class DqStorage(Storage):
    dout: SharedTile

    @classmethod
    def allocate(
        cls, memory: SharedMemory, config: ForwardConfig, dtype: type[Numeric], order: BlockOrder
    ) -> DqStorage:
        dout = memory.tile(config.queries, config.value_width, dtype)
        return cls(**vars(Storage.allocate(memory, config, dtype, order)), dout=dout)


class TileState(NamedTuple):
    """What a consumer thread keeps in registers about a work tile, by row where it is a list."""

    work: WorkTile
    held_q: Fragment  # the first panels of Q, if any stay in registers
    intervals: list[list[Value]]
    lse_log2: list[Value]
    deltas: list[Value]
    rescaling: Rescaling


class Consumer(QueryRows):
    storage: DqStorage
    arguments: Arguments

    @cute.jit
    def run(self) -> None:
        config, work_tiles = self.storage.config, self.storage.scheduler.work_tiles()
        self.begin_ping_pong()
        work = work_tiles.next()
        while work.exists:
            tile, blocks = self.open(work), self.storage.key_blocks(work)
            dq = wgmma.zeros(config.narrow_width or config.key_width)
            cursor, blocks_left = blocks.start, blocks.count
            while blocks_left > 0:
                blocks_left -= 1
                dq = self.iteration(tile, cursor, dq, blocks_left == 0)
                cursor = blocks.after(cursor)
            self.epilogue(tile, dq)
            work = work_tiles.next()
        self.end_ping_pong()

    def open(self, work: WorkTile) -> TileState:
        arguments, tile = self.arguments, work.tile
        intervals, rescaling = self.read_intervals(work), Rescaling()
        if arguments.ds_scales is not None:
            kv_head = work.head // arguments.group
            rescaling = Rescaling.to(arguments.ds_scales[tile.sequence, kv_head])
        statistics = [self.read_statistics(work, row) for row in wgmma.thread_rows(self.warp)]
        held = self.hold_queries(self.q_consumer.wait())
        lse_log2, deltas = map(list, zip(*statistics, strict=True))
        return TileState(work, held, intervals, lse_log2, deltas, rescaling)

    def read_statistics(self, work: WorkTile, row: Value) -> Fragment:
        """A row's lse in base 2 and its delta. Padding gets those of a row without keys."""
        statistics, position = self.arguments.statistics, work.tile.position + row
        rows = statistics.shape[3]
        index = self.arguments.first_tiles[work.tile.sequence] + position // rows
        addresses = [
            ptx.address_of(statistics, index, work.head, i, position % rows) for i in (0, 1)
        ]
        text = "@$4 ld.global.f32 $0, [$2]; @$4 ld.global.f32 $1, [$3];"
        return ptx.asm(text, *addresses, row < work.tile.rows, updated=[math.inf, 0.0])

    def iteration(self, tile: TileState, cursor: Value, dq: Fragment, is_last: Value) -> Fragment:
        storage, narrow_width = self.storage, self.storage.config.narrow_width
        ahead = self.look_ahead(tile.work, cursor)
        self.ping_pong_wait()
        qk = self.issue_qk(0, tile.held_q)
        v_stage = self.v_consumer.wait()
        dout = storage.dout.row_slice(self.warpgroup * wgmma.ROWS, wgmma.ROWS)
        v = storage.v.tiles[v_stage].first_columns(narrow_width)
        dp_mma = wgmma.multiply(dout, v.T, fenced=True)
        self.ping_pong_signal()

        block = self.block_of(qk, tile.work, ahead)
        key_factors, value_factors = self.read_kv_factors(tile.work, block)
        kept, mask = self.kept_by_dropout(block), self.mask_of(tile.work, block.keys)
        slopes = self.slopes(times(qk.mma.wait(later=1), key_factors), tile, block, mask)
        dp = times(dp_mma.wait(), value_factors)
        storage.v.ready.empty(v_stage).arrive()
        self.release_queries(is_last)

        if kept:
            dp = times(where_set(kept, dp, 0.0), self.arguments.hook.after_dropout(1.0))
        centred = [x - tile.deltas[wgmma.row_of(i)] for i, x in enumerate(dp)]
        ds = times(times(times(slopes, centred), key_factors), tile.rescaling.ds)
        k = storage.k.tiles[qk.stage].first_columns(narrow_width)
        dq = wgmma.multiply(ptx.pack(ds, k.dtype), k, dq).wait()
        storage.k.ready.empty(qk.stage).arrive()
        return dq

    def read_kv_factors(self, work: WorkTile, block: Block) -> tuple[Fragment | None, ...]:
        """With an fp8 cache, the factors that K and V lack, for each of this thread's scores."""
        factors, pairs = self.arguments.kv_factors, []
        if factors is None:
            return None, None
        for column in wgmma.thread_columns(self.storage.config.keys):
            key, kv_head = block.keys.first_key + column, work.head // self.arguments.group
            address = ptx.address_of(factors, work.tile.key_row + key, kv_head)
            text = "@$3 ld.global.v2.f32 {$0, $1}, [$2];"
            pairs.append(ptx.asm(text, address, key < work.tile.end, updated=[1.0, 1.0]))
        return tuple(wgmma.on_both_rows(list(x)) for x in zip(*pairs, strict=True))

    def slopes(self, qk: Fragment, tile: TileState, block: Block, mask: Mask) -> Fragment:
        """What turns `dP - delta` into dS: P, times the derivative of the score hook."""
        hook, scalar, qk_rows = self.arguments.hook, ScalarMath(), wgmma.split_rows(qk)
        scores = wgmma.join_rows(
            [hook.apply(scalar, *row) for row in zip(qk_rows, block.places, strict=True)]
        )
        scores = self.masked(scores, mask, tile.intervals, block.keys.first_key, masked_score(hook))
        p = [
            ptx.exp2(ptx.fma(x, hook.outer, -tile.lse_log2[wgmma.row_of(i)]))
            for i, x in enumerate(scores)
        ]
        rows = zip(*map(wgmma.split_rows, (p, qk, scores)), block.places, strict=True)
        return wgmma.join_rows([hook.pull_back(scalar, *row).ds for row in rows])

    @cute.jit
    def release_queries(self, is_last: Value) -> None:
        if is_last:
            self.storage.q_pipeline.empty(0).arrive()

    def epilogue(self, state: TileState, dq: Fragment) -> None:
        tile, rows = state.work.tile, wgmma.thread_rows(self.warp)
        dq = times(dq, state.rescaling.dq_and_dk(self.arguments.scale))
        has_keys = [x != math.inf for x in state.lse_log2]
        packed = wgmma.keep_rows(ptx.pack(dq, self.storage.q.dtype), has_keys)
        place = [tile.row + row for row in rows], [row < tile.rows for row in rows]
        shifts, head = self.storage.config.shifts, state.work.head
        column = head_shift.first_column(shifts, head, self.arguments.group)
        store_rows(self.arguments.dq, packed, *place, head, column, shifts)
