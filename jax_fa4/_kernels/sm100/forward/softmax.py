"""The Blackwell forward's softmax warpgroups: a thread turns a whole row of S into a row of P."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr

from jax_fa4._core.tiles import KeyBlock, KeyBlocks
from jax_fa4._kernels.common.bits import WORD_BITS, where_bits
from jax_fa4._kernels.common.forward_arguments import Arguments
from jax_fa4._kernels.common.fp8_blocks import Scales
from jax_fa4._kernels.common.pool import PoolScales
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.common.score_hook import Corner, ScoreHook
from jax_fa4._kernels.common.softmax import (
    LOWEST,
    RESCALE_THRESHOLD,
    finish_row,
    read_sink,
    rows_with_lse,
)
from jax_fa4._kernels.common.terms import indices, low_bits
from jax_fa4._kernels.hardware import f32x2, ptx, tmem
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.sm100.forward.block_walk import in_order
from jax_fa4._kernels.sm100.forward.config import TILE_ROWS
from jax_fa4._kernels.sm100.forward.storage import SOFTMAX_WARPGROUP, Storage, thread_row
from jax_fa4._kernels.sm100.packed_math import PackedMath

_PART_KEYS = 64  # of P, computed and stored at a time


class RowSoftmax(NamedTuple):
    maximum: Value  # a base-2 logit, at most RESCALE_THRESHOLD below the largest so far
    total: Value

    @classmethod
    def empty(cls) -> RowSoftmax:
        return cls(Float32(LOWEST), Float32(0.0))

    def update_maximum(self, scores: Fragment, scale: Value) -> tuple[RowSoftmax, Value]:
        """Raises the maximum if these scores need that. Also returns the factor that rescales O."""
        # A NaN becomes the maximum, and so reaches the result: the polynomial alone would drop it.
        # It must also remain the maximum. A masked block's -inf would hang `ptx.pinned`.
        largest = f32x2.maximum([f32x2.maximum(scores) * scale, self.maximum])
        stays = largest <= self.maximum + RESCALE_THRESHOLD
        factor = ptx.where(stays, 1.0, ptx.exp2(self.maximum - largest))
        return RowSoftmax(ptx.where(stays, self.maximum, largest), self.total * factor), factor


def exponentiate(
    scores: Fragment, scale: Value, maximum: Value, polynomial_period: int
) -> Fragment:
    """`2 ** (scores * scale - maximum)`. One pair in `polynomial_period` avoids the MUFU."""
    logits = f32x2.multiply_add(scores, scale, -maximum)
    probabilities: Fragment = []
    for index in range(len(logits) // 2):
        pair = logits[2 * index : 2 * index + 2]
        if polynomial_period and index % polynomial_period == polynomial_period // 2:
            probabilities += f32x2.exp2_by_polynomial(pair)
        else:
            probabilities += [ptx.exp2(x) for x in pair]
    return probabilities


def scaled_by_key(row: Fragment, scales: Value) -> Fragment:
    """`row` times the float32 values at the shared address `scales`."""
    addresses = (scales + 4 * key for key in range(0, len(row), 4))
    return f32x2.multiply(row, [x for at in addresses for x in ptx.load("shared", at, Float32, 4)])


def masked(scores: Fragment, start: Value, end: Value, shown: Fragment | None) -> Fragment:
    """`scores` with -inf outside the columns `[start, end)`, and where `shown` has no bit set."""
    # A subtraction, because the assembler would fold `a & ~b` into each bit's test. This way it
    # unpacks the word into predicates once.
    result: Fragment = []
    for first in range(0, len(scores), WORD_BITS):
        visible = _bits_from(start - first) - _bits_from(end - first)
        if shown is not None:
            visible -= visible & ~shown[first // WORD_BITS]
        result += where_bits([visible], scores[first : first + WORD_BITS], -math.inf)
    return result


def _bits_from(bit: Value) -> Value:
    text = "{ .reg .s32 count; max.s32 count, $1, 0; shl.b32 $0, -1, count; }"  # 32 or more gives 0
    return ptx.asm(text, bit, results=[Int32], pure=True)[0]


class RowContext(NamedTuple):
    """What a softmax thread knows of its row for a whole work tile."""

    start: Value  # the keys that it sees
    end: Value
    hook: ScoreHook
    corner: Corner | None  # with mods: of its score with key 0
    separate_k_scale: Value | None  # a sequence's K scale, or 1 if `hook` has absorbed it


@dataclass(frozen=True)
class SoftmaxWarpgroup:
    storage: Storage
    arguments: Arguments
    warp: Value

    @property
    def tile(self) -> Value:
        return (self.warp >> 2) - SOFTMAX_WARPGROUP

    @property
    def row_in_work_tile(self) -> Value:
        return self.tile * TILE_ROWS + thread_row(self.warp)

    @cute.jit
    def run(self) -> None:
        config, work_tiles = self.storage.config, self.storage.scheduler.work_tiles()
        by_key = config.scales_by_key
        scale_consumer = self.storage.scale_pipeline.consumer()
        parity, normaliser = Int32(0), Float32(1.0)
        work = work_tiles.next()
        while work.exists:
            row, softmax = self.begin_row(work), RowSoftmax.empty()
            blocks = self.storage.key_blocks(work)
            count, walk = blocks.count, in_order(blocks)
            if const_expr(config.tiles == 2):
                if self.storage.is_short(work) & (self.tile == 1):
                    parity = self.idle(work, normaliser, scale_consumer, parity)
                    count = Int32(0)
            for block in cutlass.range(count, unroll=1):
                scale_stage = scale_consumer.wait() if const_expr(by_key) else None
                keys = walk.nth(block)
                scores = self.masked_scores(blocks, row, keys, scale_stage, parity)
                softmax, factor = softmax.update_maximum(scores, row.hook.outer)
                # Before the first P V, O is still the previous work tile's, and needs normalising.
                self.send_factor(ptx.where(block == 0, normaliser, factor), parity)
                total = self.send_p(scores, softmax.maximum, row, keys.first_key, scale_stage)
                softmax = softmax._replace(total=softmax.total + total)
                parity ^= 1
            normaliser = self.end_row(work, softmax)
            work = work_tiles.next()
        self.send_factor(normaliser, parity)

    @cute.jit
    def idle(
        self,
        work: WorkTile,
        normaliser: Value,
        scale_consumer: PipelineState,
        parity: Value,
    ) -> Value:
        """Takes a tile without queries through its blocks, and returns `parity` after them."""
        storage = self.storage
        for block in cutlass.range(storage.key_blocks(work).count, unroll=1):
            if const_expr(storage.config.scales_by_key):
                storage.scale_pipeline.empty(scale_consumer.wait()).arrive()
            storage.s_pipeline.full(1).wait(parity)
            storage.s_pipeline.empty(1).arrive()
            self.send_factor(ptx.where(block == 0, normaliser, 1.0), parity)
            storage.p_pipeline.full(1).arrive()
            parity ^= 1
        return parity

    def begin_row(self, work: WorkTile) -> RowContext:
        address = ptx.address_of(self.arguments.intervals, work.index, self.row_in_work_tile)
        start, end = ptx.load("global.nc", address, Int32, 2)
        hook, k_scale = self.arguments.hook, self.sequence_scale(self.arguments.k_scale, work)
        position = work.tile.position + self.row_in_work_tile
        corner = Corner(work.tile.sequence, work.head, position, 0) if hook.has_mods else None
        if k_scale is None:
            return RowContext(start, end, hook, corner, None)
        # The hook's scale is applied after the mask and the maximum, so it has to be positive.
        is_positive = k_scale > 2.0**-64
        hook = hook.times(ptx.where(is_positive, k_scale, 1.0))
        return RowContext(start, end, hook, corner, ptx.where(is_positive, 1.0, k_scale))

    def sink(self, work: WorkTile) -> Value | None:
        return read_sink(self.arguments.sinks, work.tile.row, work.head)

    def sequence_scale(self, scales: Scales | PoolScales | None, work: WorkTile) -> Value | None:
        if scales is None or self.storage.config.scales_by_key:
            return None
        return scales.at(work.tile.key_row, work.head // self.arguments.group)

    @cute.jit
    def masked_scores(
        self,
        blocks: KeyBlocks,
        row: RowContext,
        block: KeyBlock,
        scale_stage: Value,
        parity: Value,
    ) -> Fragment:
        first_key, size = block.first_key, self.storage.config.keys
        needs_mask, shown = blocks.needs_mask(first_key), None
        if const_expr(block.is_partial is not None):
            needs_mask, shown = needs_mask | block.is_partial, [Int32(-1)] * -(-size // WORD_BITS)
            if block.is_partial:
                shown = self.place(row, first_key).words(self.arguments.hook.mods.visible)
        scores = [Float32(0.0)] * size
        # Both branches wait for S. With the wait ahead of them, the assembler would replace the
        # branch by predicates, and every block would pay for the masking.
        if needs_mask:
            scores = self.receive_scores(row, first_key, scale_stage, parity)
            scores = masked(scores, row.start - first_key, row.end - first_key, shown)
        else:
            scores = self.receive_scores(row, first_key, scale_stage, parity)
        return scores

    @cute.jit
    def receive_scores(
        self, row: RowContext, first_key: Value, scale_stage: Value | None, parity: Value
    ) -> Fragment:
        self.storage.s_pipeline.full(self.tile).wait(parity)
        tmem.acquire()
        scores = self.storage.s.of_warp(self.warp).load()
        tmem.finish_loads()
        self.storage.s_pipeline.empty(self.tile).arrive()
        if const_expr(scale_stage is not None):
            scores = scaled_by_key(scores, self.storage.scale_address(scale_stage, 0, 0))
        if const_expr(row.separate_k_scale is not None):
            if ~(row.separate_k_scale == 1.0):
                scores = f32x2.multiply(scores, row.separate_k_scale)
        return row.hook.apply(PackedMath(), scores, self.place(row, first_key))

    def place(self, row: RowContext, first_key: Value) -> Any:
        """That of the row's scores in a block, or None without mods."""
        if row.corner is None:
            return None
        corner, size = row.corner, self.storage.config.keys
        keys = indices(first_key, range(size), low_bits(size))
        return row.hook.place(corner.slot, indices(corner.head), indices(corner.position), keys)

    @property
    def factor_address(self) -> Value:
        return self.storage.factor_address(self.tile, thread_row(self.warp))

    def send_factor(self, factor: Value, parity: Value) -> None:
        """Gives the correction its factor for O."""
        # Once the previous P V is done, P is free. So is the factor's address, because that P V
        # waited for the correction to read it.
        self.storage.p_pipeline.empty(self.tile).wait(parity ^ 1)
        ptx.store("shared", self.factor_address, [factor])
        self.storage.factor_pipeline.full(self.tile).arrive()

    def send_p(
        self,
        scores: Fragment,
        maximum: Value,
        context: RowContext,
        first_key: Value,
        scale_stage: Value | None,
    ) -> Value:
        """Stores P and returns its sum.

        Each part pins the maximum, and with it its exponentials. Otherwise the assembler would move
        them all ahead of `send_factor`, and run out of registers.
        """
        storage, p = self.storage, self.storage.p(self.tile).of_warp(self.warp)
        hook, place = context.hook, self.place(context, first_key)
        row: Fragment = []
        tmem.acquire()
        for first in range(0, len(scores), _PART_KEYS):
            maximum = ptx.pinned(maximum)
            part = scores[first : first + _PART_KEYS]
            probabilities = exponentiate(
                part, hook.outer, maximum, storage.config.polynomial_period
            )
            row += probabilities
            probabilities = hook.dropped(probabilities, place and place.part(first, len(part)))
            if scale_stage is not None:
                probabilities = scaled_by_key(
                    probabilities, storage.scale_address(scale_stage, 1, first)
                )
            p.column_slice(first // 2, len(part) // 2).store(
                ptx.pack(probabilities, storage.q.dtype)
            )
            tmem.finish_stores()
        storage.p_pipeline.full(self.tile).arrive()
        if scale_stage is not None:
            storage.scale_pipeline.empty(scale_stage).arrive()
        return f32x2.total(row)

    @cute.jit
    def end_row(self, work: WorkTile, softmax: RowSoftmax) -> Value:
        """Writes the row's lse and returns its normaliser."""
        arguments, row = self.arguments, self.row_in_work_tile
        result = finish_row(softmax.maximum, softmax.total, self.sink(work), row < work.tile.rows)
        factor, v_scale = result.normaliser, self.sequence_scale(arguments.v_scale, work)
        factor = arguments.hook.after_dropout(factor)
        if const_expr(v_scale is not None):
            factor *= v_scale
        if row < rows_with_lse(arguments.lse, work.tile):
            address = ptx.address_of(arguments.lse, work.tile.row + row, work.head)
            ptx.store("global", address, [result.lse])
        return ptx.where(result.has_keys, factor, 0.0)
