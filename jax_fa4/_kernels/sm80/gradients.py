"""A work tile of the `sm80` backward: five products for each block, and the softmax's gradient.

    S' = K Q'     dP' = V dO'     dV += P' dO     dK += dS' Q     dQ += dS K

P and dS go through shared memory, so the warps can divide each product in the way that suits its
shape. dK and dV stay in registers. A block's Q and dO land during the last products of the block
before: all three of them where there are two stages, or else dQ, which needs neither. So a block
takes two barriers of the whole CTA, or three.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, const_expr

from jax_fa4._core.mods import POSITION
from jax_fa4._core.tiles import Contributor
from jax_fa4._kernels.common import semaphore
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.bits import where_bits
from jax_fa4._kernels.common.learned import Lanes
from jax_fa4._kernels.common.query_blocks import QueryBlock
from jax_fa4._kernels.common.scheduler import WorkTile, read_query_tile, record_of
from jax_fa4._kernels.common.score_hook import ScalarMath
from jax_fa4._kernels.common.terms import indices, low_bits
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Fragment, Value, Variable
from jax_fa4._kernels.hardware.shared_memory import SharedMemory
from jax_fa4._kernels.sm80 import mma, sums, tiles
from jax_fa4._kernels.sm80.config import (
    BACKWARD_WARPS,
    RECORD_BYTES,
    SQUARE,
    BackwardConfig,
    WarpGrid,
)
from jax_fa4._kernels.sm80.mma import Matrix, Mma
from jax_fa4._kernels.sm80.scores import row_words, stay_in_branch, where_each
from jax_fa4._kernels.sm80.sums import Sum
from jax_fa4._kernels.sm80.tiles import Tile

THREADS = 32 * BACKWARD_WARPS
_LANES = Lanes(query_bits=2)


@dataclass(frozen=True)
class Storage:
    k: Tile
    v: Tile
    q: Tile
    dout: Tile
    p: Tile  # it and dS have a row for each key
    ds: Tile
    statistics: Value  # lse in base 2, then delta
    intervals: Value  # each query's [start, end) of keys
    record: Value  # room for a row of the query table
    work: Value  # the work tile's row in its table, and its head
    pending: Value  # a `Pending`, for which there are no registers

    @classmethod
    def allocate(cls, config: BackwardConfig, dtype: Any) -> Storage:
        memory, widths = SharedMemory.of_kernel(), (config.key_width, config.value_width)
        k, v = (Tile.allocate(memory, config.keys, x, dtype) for x in widths)
        q, dout = (Tile.allocate(memory, config.queries, x, dtype, config.stages) for x in widths)
        p, ds = (Tile.allocate(memory, config.keys, config.queries, dtype) for _ in range(2))
        small = [8 * config.queries * config.stages] * 2 + [RECORD_BYTES, 16, 16]
        storage = cls(k, v, q, dout, p, ds, *map(memory.reserve, small))
        assert memory.size == config.shared_bytes
        return storage

    def __getitem__(self, stage: Value) -> Storage:
        offset = stage * (8 * self.q.rows)
        vectors = {"statistics": self.statistics + offset, "intervals": self.intervals + offset}
        return replace(self, q=self.q[stage], dout=self.dout[stage], **vectors)


@dataclass(frozen=True)
class Part:
    """This warp's part of a matrix."""

    grid: WarpGrid
    warp: Value

    @classmethod
    def of(cls, rows: int, columns: int) -> Part:
        return cls(WarpGrid.of(rows, columns), ptx.warp())

    def afresh(self, not_negative: Value) -> Part:
        """The same, with addresses that are computed after that value and wait in no register."""
        thread = cute.arch.thread_idx()[0] + ptx.opaque_zero(not_negative)
        return replace(self, warp=thread >> 5 & BACKWARD_WARPS - 1)

    @property
    def row(self) -> Value:
        return self.warp // self.grid.across * self.grid.rows

    @property
    def column(self) -> Value:
        return self.warp % self.grid.across * self.grid.columns

    @cute.jit
    def if_any(self, action: Constexpr) -> None:
        """Calls `action`, unless the matrix is too small to give this warp a part."""
        if const_expr(self.grid.warps == BACKWARD_WARPS) or ptx.warp() < self.grid.warps:
            action()

    def rows_of(self, tile: Tile) -> Tile:
        return (tile.column_slice if tile.transposed else tile.row_slice)(self.row, self.grid.rows)

    def columns_of(self, tile: Tile) -> Tile:
        take = tile.row_slice if tile.transposed else tile.column_slice
        return take(self.column, self.grid.columns)

    def own_rows(self) -> Fragment:
        return [self.row + (ptx.lane() >> 2) + x for x in range(0, self.grid.rows, 8)]

    def zeros(self) -> Matrix:
        return mma.zeros(self.grid.rows, self.grid.columns)

    def sum_at(self, start: Value) -> Sum:
        return Sum(start + self.warp * (4 * self.grid.rows * self.grid.columns))

    def write(
        self, array: cute.Tensor, tile: Any, head: Value, matrix: Matrix, end: Value | None = None
    ) -> None:
        """Writes the tile's real rows of `array`, and zeros from there to any `end`."""
        rows = [row for fragment in matrix for row in wgmma.split_rows(fragment)]
        for row, values in zip(self.own_rows(), rows, strict=True):
            is_wanted = row < tile.rows
            if end is not None:
                values, is_wanted = [ptx.where(is_wanted, x, 0.0) for x in values], row < end
            address = tiles.address_in(array, tile.row + row, head, self.column)
            mma.write_row(
                address, array.element_type, values, array.shape[2] - self.column, is_wanted
            )


@dataclass(frozen=True)
class Accumulator:
    """dK or dV, in registers that a visitor can assign."""

    part: Part
    entries: list[list[Variable]]

    @classmethod
    def of(cls, rows: int, columns: int) -> Accumulator:
        part = Part.of(rows, columns)
        return cls(part, [[Variable(Float32) for _ in fragment] for fragment in part.zeros()])

    def get(self) -> Matrix:
        return [[x.get() for x in fragment] for fragment in self.entries]

    def add_product(self, product: Mma, left: Tile, right: Tile) -> None:
        total = product.multiply(self.part.rows_of(left), self.part.columns_of(right), self.get())
        for variables, values in zip(self.entries, total, strict=True):
            for variable, value in zip(variables, values, strict=True):
                variable.set(value)


class Pending(NamedTuple):
    """The block whose dS is in shared memory, and whose last products are yet to be computed."""

    tile: Value  # its row in the query table
    head: Value
    rank: Value
    contributors: Value  # 0 before the first block

    @classmethod
    def read(cls, storage: Storage) -> Pending:
        return cls(*ptx.load("shared", storage.pending, Int32, 4))

    def write(self, storage: Storage) -> None:
        text = f"@$1 st.shared.v4.b32 [$0], {ptx.operands(2, 4)};"
        ptx.asm(text, storage.pending, cute.arch.thread_idx()[0] == 0, *self)


@dataclass(frozen=True)
class Gradients:
    """The visitor of a work tile's blocks."""

    arguments: Arguments
    config: BackwardConfig
    storage: Storage
    work: WorkTile
    product: Mma
    scores: Part
    dq: Part
    dk: Accumulator
    dv: Accumulator
    stage: Variable  # of the pending block's Q and dO

    @classmethod
    def start(
        cls, arguments: Arguments, config: BackwardConfig, storage: Storage, work: WorkTile
    ) -> Gradients:
        kv_head = arguments.blocks(config.keys).kv_head(work)
        for target, array in (storage.k, arguments.k), (storage.v, arguments.v):
            _start_load(target, array, work.tile, kv_head)
        Pending(0, 0, 0, contributors=0).write(storage)
        return cls(
            arguments,
            config,
            storage,
            work,
            Mma(storage.q.dtype, config.tf32_products),
            Part.of(config.keys, config.queries),
            Part.of(config.queries, config.key_width),
            Accumulator.of(config.keys, config.key_width),
            Accumulator.of(config.keys, config.value_width),
            Variable(Int32),
        )

    @property
    def kv_head(self) -> Value:
        return self.arguments.blocks(self.config.keys).kv_head(self.work)

    def visit(self, block: QueryBlock) -> None:
        has_two_stages = self.config.stages == 2
        stage = self.stage.get() ^ 1 if has_two_stages else 0
        staged = replace(self, storage=self.storage[stage])
        if has_two_stages:
            staged.load(block)
        cute.arch.sync_threads()
        if not has_two_stages:
            staged.load(block)
        self.add_pending()
        tiles.await_loads()
        self.stage.set(stage)
        Pending(block.index, block.head, *block.contributor).write(self.storage)
        self.scores.if_any(lambda: staged.store_p_and_ds(block))
        if not has_two_stages:
            cute.arch.sync_threads()
            self.add_to_dv_and_dk(self.storage)

    @cute.jit
    def add_pending(self) -> None:
        if Pending.read(self.storage).contributors > 0:
            if const_expr(self.config.stages == 1):
                self.dq.if_any(self.add_to_dq)
            else:
                # Of the two warps on a tensor core, one multiplies while the other adds to dQ.
                for turn in cutlass.range(2, unroll=1):
                    if (turn == 0) == (ptx.warp() < BACKWARD_WARPS // 2):
                        self.dq.if_any(self.add_to_dq)
                    else:
                        self.add_to_dv_and_dk(self.storage[self.stage.get()])

    def add_to_dv_and_dk(self, storage: Storage) -> None:
        self.dv.part.if_any(lambda: self.dv.add_product(self.product, storage.p, storage.dout))
        self.dk.part.if_any(lambda: self.dk.add_product(self.product, storage.ds, storage.q))

    def load(self, block: QueryBlock) -> None:
        storage, arguments = self.storage, self.arguments
        for target, array in (storage.dout, arguments.dout), (storage.q, arguments.q):
            _start_load(target, array, block.queries, block.head)
        size = 8 * storage.q.rows
        statistics = ptx.address_of(arguments.statistics, block.index, block.head)
        tiles.start_copy(storage.statistics, statistics, size)
        tiles.start_copy(storage.intervals, ptx.address_of(arguments.intervals, block.index), size)
        # All warps read the next query tile's record at once, and would wait for L2. This copy,
        # which nobody reads, brings it into L1.
        table = arguments.query_table
        place = record_of(table, ptx.clamp(block.index - 1, 0, block.index), block.head)
        tiles.start_copy(storage.record, ptx.address_of(table, *place), RECORD_BYTES, cache="ca")

    def store_p_and_ds(self, block: QueryBlock) -> None:
        storage, part, hook, math = self.storage, self.scores, self.arguments.hook, ScalarMath()
        key_factors, value_factors = self.fp8_factors()
        places = self.places(block)
        qk = _times(self.multiply(part, storage.k, storage.q.T), key_factors)
        scores = [hook.apply(math, x, place) for x, place in zip(qk, places, strict=True)]
        minus_lse = [-x for x in self.statistic(0)]
        powers = self.masked([math.multiply_add(x, hook.outer, minus_lse) for x in scores], block)

        # No branch and no store lies between these two, so the exponentials run beside the MMAs.
        p = [list(map(ptx.exp2, x)) for x in powers]
        dp = _times(self.multiply(part, storage.v, storage.dout.T), value_factors)
        factors = [hook.pull_back(math, *x) for x in zip(p, qk, scores, places, strict=True)]
        self.store(storage.p, [hook.dropped(*x) for x in zip(p, places, strict=True)], block)
        minus_deltas, ds = [-x for x in self.statistic(1)], []
        for fragment, factor, place in zip(dp, factors, places, strict=True):
            kept = hook.dropped(fragment, place)
            centred = math.multiply_add(kept, hook.after_dropout(1.0), minus_deltas)
            if factor.learned:
                terms = [math.multiply(x, centred) for x in factor.learned]
                self.arguments.learned.add(hook.mods, place, _LANES, terms)
            ds.append(math.multiply(factor.ds, centred))
        rescaling = self.arguments.rescaling(self.work)
        self.store(storage.ds, _all_times(_times(ds, key_factors), rescaling.ds), block)

    def multiply(self, part: Part, left: Tile, right: Tile) -> Matrix:
        return self.product.multiply(part.rows_of(left), part.columns_of(right))

    def store(self, tile: Tile, matrix: Matrix, block: QueryBlock) -> None:
        is_split = self.config.tf32_products == 3  # which leaves no registers for these addresses
        part = self.scores.afresh(block.index) if is_split else self.scores
        mma.store(part.columns_of(part.rows_of(tile)), matrix)

    def statistic(self, which: int) -> Fragment:
        vector = self.storage.statistics + 4 * (which * self.config.queries + self.scores.column)
        return wgmma.on_both_rows(wgmma.read_columns(vector, self.scores.grid.columns))

    def fp8_factors(self) -> tuple[Fragment | None, Fragment | None]:
        """What widened K and V still lack, in each of this thread's rows of the scores."""
        array, tile = self.arguments.kv_factors, self.work.tile
        if array is None:
            return None, None
        rows = [tile.row + ptx.clamp(x, 0, tile.rows - 1) for x in self.scores.own_rows()]
        pairs = [
            ptx.load("global.nc", ptx.address_of(array, x, self.kv_head), Float32, 2) for x in rows
        ]
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    def places(self, block: QueryBlock) -> list[Any]:
        """The `Place` of each of this thread's fragments of the scores, or None without mods."""
        hook, part, corner = self.arguments.hook, self.scores, block.corner
        if not hook.has_mods:
            return [None] * (part.grid.rows // SQUARE)
        size, first = part.grid.columns, corner.position + part.column + wgmma.first_column()
        offsets = wgmma.on_both_rows(wgmma.column_offsets(size))
        queries, heads = indices(first, offsets, low_bits(size) & ~6), indices(corner.head)
        rows = [8 * wgmma.row_of(i) for i in range(len(offsets))]
        return [
            hook.place(corner.slot, heads, queries, indices(corner.key + upper, rows, clear_bits=8))
            for upper in part.own_rows()[::2]
        ]

    @cute.jit
    def masked(self, powers: Matrix, block: QueryBlock) -> Matrix:
        """With -inf where a key is hidden."""
        if block.needs_mask:
            stay_in_branch(block.first_key)
            powers = self.within_intervals(powers, block)
        if const_expr(block.is_partial is not None):
            if block.is_partial:
                stay_in_branch(block.first_key)
                powers = self.shown_by_mods(powers, block)
        return powers

    def within_intervals(self, powers: Matrix, block: QueryBlock) -> Matrix:
        part, intervals = self.scores, []
        first = self.storage.intervals + 8 * (part.column + wgmma.first_column())
        for column in range(0, part.grid.columns, 8):
            bounds = ptx.load("shared", first + 8 * column, Int32, 4)
            intervals += [bounds[:2], bounds[2:]]
        keys = [block.first_key + row for row in part.own_rows()]
        seen = [[(start <= key) & (key < end) for start, end in intervals] for key in keys]
        return [where_each(wgmma.join_rows(seen[2 * m :]), x, -inf) for m, x in enumerate(powers)]

    def shown_by_mods(self, powers: Matrix, block: QueryBlock) -> Matrix:
        visible, shown = self.arguments.hook.mods.visible, []
        assert visible is not None
        for place, fragment in zip(self.places(block), powers, strict=True):
            rows = zip(row_words(place, visible, POSITION), wgmma.split_rows(fragment), strict=True)
            shown.append(wgmma.join_rows([where_bits([word], row, -inf) for word, row in rows]))
        return shown

    @cute.jit
    def add_to_dq(self) -> None:
        """That of the pending block. Its only contributor writes the result itself."""
        arguments, warps = self.arguments, self.dq.grid.warps
        dq = self.scaled(self.multiply(self.dq, self.storage.ds.T, self.storage.k))
        index, head, rank, contributors = Pending.read(self.storage)
        part = self.dq.afresh(index)
        if contributors == 1:
            part.write(arguments.dq, read_query_tile(arguments.query_table, index, head), head, dq)
        else:
            finished = ptx.address_of(arguments.dq_semaphores, index, head)
            if arguments.deterministic != 0:  # the semaphore counts warps
                semaphore.acquire(Contributor(rank * warps, 0), finished, True)
            part.sum_at(ptx.address_of(arguments.dq_accum, index, head)).add(dq)
            if arguments.deterministic != 0:
                sums.release(finished)

    def scaled(self, dq_or_dk: Matrix) -> Matrix:
        return _all_times(
            dq_or_dk, self.arguments.rescaling(self.work).dq_and_dk(self.arguments.scale)
        )

    def add_last_block(self) -> None:
        cute.arch.sync_threads()
        self.add_pending()

    def write_dk_and_dv(self) -> None:
        """Sums them with those of the KV head's other work tiles."""
        arguments = self.arguments
        self.dk.part.if_any(lambda: self.write(0, self.dk, arguments.dk, self.scaled))
        self.dv.part.if_any(
            lambda: self.write(
                1, self.dv, arguments.dv, lambda x: _all_times(x, arguments.dv_scale)
            )
        )
        ptx.asm("cp.async.wait_all;")  # for K and V, if no query sees them

    @cute.jit
    def write(self, which: Constexpr, own: Constexpr, array: cute.Tensor, scale: Constexpr) -> None:
        arguments, work = self.arguments, self.work
        contributor = arguments.blocks(self.config.keys).dkv_contributor(work)
        at = work.index, self.kv_head, which * BACKWARD_WARPS + ptx.warp()
        total = Sum(ptx.address_of(arguments.dkv_accum, *at)).contribute(
            own.get(),
            contributor,
            ptx.address_of(arguments.dkv_semaphores, *at),
            arguments.deterministic != 0,
        )
        if contributor.is_last:
            part = own.part.afresh(work.index)
            part.write(array, work.tile, self.kv_head, scale(total), work.tile.slot_rows)


def _start_load(target: Tile, array: cute.Tensor, tile: Any, head: Value) -> None:
    rows = tiles.consecutive_rows(array, tile.row, tile.rows, head)
    target.start_load(rows, array.shape[2], THREADS, ptx.opaque_zero(tile.row))


def _times(matrix: Matrix, by_row: Fragment | None) -> Matrix:
    if by_row is None:
        return matrix
    return [wgmma.scale_rows(x, by_row[2 * m :]) for m, x in enumerate(matrix)]


def _all_times(matrix: Matrix, factor: Value | None) -> Matrix:
    return matrix if factor is None else [ScalarMath().multiply(x, factor) for x in matrix]
