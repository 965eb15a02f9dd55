"""The warpgroup that turns each piece into a partial result.

The operands are swapped, S' = K Q' and O' += V' P', so that the keys fill the tall side of the
matrix instructions and a few queries waste little. Each step of a block waits for the one before:
memory sets the pace, and the SM's other worker fills the gaps.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from cutlass import Float32, Int32, const_expr, cute

from jax_fa4._core import split_kv
from jax_fa4._core.tiles import KeyBlocks
from jax_fa4._kernels.common import score_hook
from jax_fa4._kernels.common.score_hook import ScalarMath, ScoreHook
from jax_fa4._kernels.decode.softmax import (
    ColumnSoftmax,
    Grid,
    Places,
    meet,
    meet_and_vote,
    scale_exponent,
)
from jax_fa4._kernels.decode.splits import Partials, Piece, Share
from jax_fa4._kernels.decode.storage import THREADS, Footprint, Storage
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedTile

_CHUNK = 8  # 16-bit values in one load of 16 bytes


class Products(Protocol):
    """An architecture's matrix products. `sums` is whatever of O' it keeps in registers."""

    @property
    def places(self) -> Places: ...

    @property
    def value_rows(self) -> list[Value]:
        """The rows of O' that this thread holds, in the columns of `places`."""

    def order_query(self, words: Fragment) -> Fragment:
        """Sixteen values of a query, in the order in which `scores` takes those of a key."""

    def scores(self, k: SharedTile) -> Grid: ...

    def zero_sums(self) -> Any: ...

    def rescale(self, sums: Any, factors: Fragment) -> Any: ...

    def add_values(self, sums: Any, v: SharedTile, weights: Grid) -> Any:
        """Includes a `meet`, and a proxy fence after the last read of `v`."""

    def read(self, sums: Any) -> Grid: ...


class Operands(NamedTuple):
    q: cute.Tensor
    hook: ScoreHook
    scales: tuple[Any, Any]  # the `Scales` of k and of v, which are None unless those are fp8
    partials: Partials


class Heads(NamedTuple):
    """A worker's heads. Column `c` of the scores is query `c // width` with head `c % width`."""

    kv: Value
    first: Value
    count: Value
    width: Value


@dataclass(frozen=True)
class Attender:
    products: Products
    storage: Storage
    footprint: Footprint
    operands: Operands
    share: Share
    heads: Heads

    @cute.jit
    def run(self) -> None:
        storage = self.storage
        states = storage.keys.consumer(), storage.values.consumer(), storage.key_scales.consumer()
        piece = self.share.first()
        while piece.exists:
            k_scale, v_scale = self.sequence_scales(piece)
            self.stage_queries(piece)
            softmax = ColumnSoftmax.empty(len(self.products.places.columns))
            sums = self.products.zero_sums()
            blocks = self.share.key_blocks(piece)
            first_key = blocks.start
            while blocks.includes(first_key):
                softmax, sums = self.block(states, blocks, first_key, k_scale, softmax, sums)
                first_key = blocks.after(first_key)
            self.write_partials(softmax, self.products.read(sums), v_scale)
            piece = self.share.after(piece)

    def sequence_scales(self, piece: Piece) -> list[Value]:
        """Of K and V, where they hold for every key."""
        if not self.footprint.types.is_fp8 or self.footprint.tiling.token_scales:
            return [1.0, 1.0]
        return [scales.at(piece.unit.key_row, self.heads.kv) for scales in self.operands.scales]

    def stage_queries(self, piece: Piece) -> None:
        q, thread = self.storage.q, cute.arch.thread_idx()[0]
        steps = q.columns // (2 * _CHUNK)
        for first in range(0, q.rows * steps, THREADS):
            self.stage_query_part(piece, (first + thread) // steps, (first + thread) % steps)
        ptx.fence_shared_for_async()
        meet()

    @cute.jit
    def stage_query_part(self, piece: Piece, column: Value, step: Value) -> None:
        """Copies 16 dims. A column with no query gets zeros, an empty interval and no place."""
        storage, q = self.storage, self.operands.q
        if column < storage.q.rows:
            query, head = column // self.heads.width, column % self.heads.width
            is_real = (query < piece.unit.rows) & (head < self.heads.count)
            head += self.heads.first
            source, dim = ptx.address_of(q, piece.unit.row + query, head), 2 * _CHUNK * step
            low = _load_or_zeros(source + 2 * dim, 4, is_real & (dim < q.shape[2]))
            high = _load_or_zeros(source + 2 * dim + 16, 4, is_real & (dim + _CHUNK < q.shape[2]))
            source = ptx.address_of(self.share.line.intervals, piece.index, query)
            interval = _load_or_zeros(source, 2, is_real & (step == 0))
            words = self.products.order_query(low + high)
            ptx.store("shared", storage.q.chunk_address(column, 2 * step), words[:4])
            ptx.store("shared", storage.q.chunk_address(column, 2 * step + 1), words[4:])
            if step == 0:
                place = (self.first_partial_row(piece) + query) * q.shape[1] + head
                record = [*interval, ptx.where(is_real, place, -1), 0]
                ptx.store("shared", storage.column_address(column), record)

    def first_partial_row(self, piece: Piece) -> Value:
        rows, share = self.operands.q.shape[0], self.share
        spare_row = split_kv.spare_row(rows, share.index, share.line.unit_queries)
        return ptx.where(piece.opens_unit, piece.unit.row, spare_row)

    @cute.jit
    def block(
        self,
        states: tuple[PipelineState, PipelineState, PipelineState],
        blocks: KeyBlocks,
        first_key: Value,
        k_scale: Value,
        softmax: ColumnSoftmax,
        sums: Any,
    ) -> tuple[ColumnSoftmax, Any]:
        storage, products = self.storage, self.products
        keys, values, scales = states
        key_stage = keys.wait()
        scores = products.scores(storage.k[key_stage])
        if const_expr(self.footprint.types.is_fp8):
            ptx.fence_shared_for_async()
        storage.keys.empty(key_stage).arrive()

        k_scales, v_scales = self.key_scales(scales, k_scale)
        logits = self.logits(scores, k_scales, blocks, first_key)
        if blocks.needs_mask(first_key):
            logits = self.masked(logits, first_key)
        exponents = [scale_exponent(x) for x in v_scales] or [0.0] * len(logits)
        if meet_and_vote(softmax.would_overflow(logits, exponents)):
            softmax, factors = softmax.raised(logits, exponents, products.places, storage.exchange)
            sums = products.rescale(sums, factors)
        softmax, weights = softmax.absorb(logits)
        if const_expr(self.footprint.tiling.token_scales):
            weights = [[x * by for x in row] for row, by in zip(weights, v_scales, strict=True)]

        value_stage = values.wait()
        sums = products.add_values(sums, storage.v[value_stage], weights)
        storage.values.empty(value_stage).arrive()
        return softmax, sums

    def key_scales(self, state: PipelineState, sequence_scale: Value) -> tuple[Fragment, Fragment]:
        """For this thread's keys of the next block, the scales of K and, if they vary, of V."""
        keys = self.products.places.keys
        if not self.footprint.tiling.token_scales:
            return [sequence_scale] * len(keys), []
        stage = state.wait()
        pairs = [
            ptx.load("shared", self.storage.scale_address(stage, key), Float32, 2) for key in keys
        ]
        self.storage.key_scales.empty(stage).arrive()
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    def logits(self, qk: Grid, k_scales: Fragment, blocks: KeyBlocks, first_key: Value) -> Grid:
        hook, places, width = self.operands.hook, self.products.places, self.heads.width
        corner, logits = hook.corner(blocks.queries, self.heads.first, first_key), []
        for row, k_scale, key in zip(qk, k_scales, places.keys, strict=True):
            scaled, indices = hook.times(k_scale), None
            if corner is not None:
                queries = [column // width for column in places.columns]
                heads = [column % width for column in places.columns]
                indices = score_hook.spread(corner, queries, key, heads)
            logits.append([x * scaled.outer for x in scaled.apply(ScalarMath(), row, indices)])
        return logits

    def masked(self, logits: Grid, first_key: Value) -> Grid:
        places = self.products.places
        keys = [first_key + key for key in places.keys]
        columns = []
        for index, column in zip(places.columns, zip(*logits, strict=True), strict=True):
            start, end = ptx.load("shared", self.storage.column_address(index), Int32, 2)
            seen = [(start <= key) & (key < end) for key in keys]
            columns.append([ptx.where(*pair, -math.inf) for pair in zip(seen, column, strict=True)])
        return [list(row) for row in zip(*columns, strict=True)]

    def write_partials(self, softmax: ColumnSoftmax, out: Grid, v_scale: Value) -> None:
        storage, places, partials = self.storage, self.products.places, self.operands.partials
        # Read before the reduction's barrier, after which a warp may stage the next piece.
        targets = [
            ptx.load("shared", storage.column_address(i, 2), Int32)[0] for i in places.columns
        ]
        totals = places.reduce(softmax.totals, operator.add, storage.exchange)
        is_first = (places.warp == 0) & (ptx.lane() < places.column_lanes)
        for i, target in enumerate(targets):
            address = ptx.address_of(partials.softmax, 0, target)
            text = "@$3 st.global.v2.f32 [$0], {$1, $2};"
            ptx.asm(text, address, softmax.references[i], totals[i], (target >= 0) & is_first)
            for dim, row in zip(self.products.value_rows, out, strict=True):
                wanted = (target >= 0) & (dim < partials.out.shape[2])
                address = ptx.address_of(partials.out, 0, target, dim)
                ptx.asm("@$2 st.global.f32 [$0], $1;", address, row[i] * v_scale, wanted)


def _load_or_zeros(address: Value, words: int, wanted: Value) -> Fragment:
    text = f"@${words + 1} ld.global.nc.v{words}.b32 {ptx.operands(0, words)}, [${words}];"
    return ptx.asm(text, address, wanted, updated=[0] * words)
