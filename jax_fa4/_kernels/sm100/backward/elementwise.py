"""The arithmetic between the MMAs of the Blackwell backward: S to P, and dP to dS.

A thread holds one key's row, and its warpgroup takes half of a block's queries.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr

from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.bits import WORD_BITS, where_bits
from jax_fa4._kernels.common.learned import Lanes
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.common.score_hook import Corner, Factors
from jax_fa4._kernels.common.terms import indices, low_bits
from jax_fa4._kernels.hardware import f32x2, ptx, tmem
from jax_fa4._kernels.hardware.pipeline import Pipeline, PipelineState
from jax_fa4._kernels.hardware.ptx import Fragment, Value, Variable
from jax_fa4._kernels.hardware.shared_memory import SharedTile
from jax_fa4._kernels.sm100.backward import masks
from jax_fa4._kernels.sm100.backward.config import TILE
from jax_fa4._kernels.sm100.backward.storage import (
    HALF,
    HALVES,
    IS_PARTIAL,
    NEEDS_MASK,
    Accumulators,
    BlockMetadata,
    CommonStorage,
    Storage,
)
from jax_fa4._kernels.sm100.packed_math import PackedMath

# With a score function, all of a row's intermediate values would not fit the registers.
_QUERIES_AT_ONCE = 8
_LANES = Lanes(query_bits=0)


class Scales(NamedTuple):
    """What a thread multiplies by throughout a work tile. None stands for 1."""

    ds: Value | None  # keeps dS in float16's range
    # For an fp8 cache: the parts of this key's scales that the widened K and V do not include.
    key: Value | None = None
    value: Value | None = None


class Block(NamedTuple):
    metadata: BlockMetadata
    corner: Corner | None  # with mods
    shown: Fragment  # a bit for each of the thread's scores, by the masks
    kept: Fragment  # and by dropout


@dataclass(frozen=True)
class Elementwise(abc.ABC):
    """The arithmetic. A subclass says which queries a thread holds, and where P and dS go."""

    QUERIES: ClassVar[int]  # that a thread holds

    storage: CommonStorage
    arguments: Arguments
    accumulators: Accumulators  # this warp's lanes
    half: Value
    key: Value  # in the tile
    first_query: Value  # in the block
    metadata_pipeline: Pipeline
    metadata_consumer: PipelineState

    @abc.abstractmethod
    def send(
        self, p: Fragment, ds_factors: Fragment, block: Block, scales: Scales, parity: Value
    ) -> Fragment:
        """Hands P to the MMAs, then takes dP and hands them dS. Returns `dP - delta`."""

    @cute.jit
    def run(self) -> None:
        work_tiles, parity = self.storage.scheduler.work_tiles(), Int32(0)
        work = work_tiles.next()
        while work.exists:
            scales, blocks = self.scales(work), self.arguments.blocks(self.storage.keys).count(work)
            self.begin_work_tile(blocks)
            for _ in cutlass.range(blocks, unroll=1):
                self.process_block(scales, parity)
                parity ^= 1
            work = work_tiles.next()

    def begin_work_tile(self, blocks: Value) -> None:  # noqa: B027
        pass

    @property
    def row(self) -> Value:
        """The key's place among 128, which is as far as a mask or a buffer reaches."""
        return self.key if self.storage.keys == TILE else self.key & TILE - 1

    def scales(self, work: WorkTile) -> Scales:
        ds = self.arguments.rescaling(work).ds
        if self.arguments.kv_factors is None:
            return Scales(ds)
        head = self.arguments.blocks(self.storage.keys).kv_head(work)
        address = ptx.address_of(self.arguments.kv_factors, work.tile.row + self.key, head)
        text = "@$3 ld.global.v2.f32 {$0, $1}, [$2];"
        return Scales(ds, *ptx.asm(text, address, self.key < work.tile.rows, updated=[1.0, 1.0]))

    @cute.jit
    def process_block(self, scales: Scales, parity: Value) -> None:
        stage = self.metadata_consumer.wait()
        metadata = self.storage.metadata[stage]
        (flags,), mods = ptx.load("shared", metadata.flags, Int32), self.arguments.hook.mods
        corner = (
            Corner.receive(metadata.corner) if const_expr(self.arguments.hook.has_mods) else None
        )
        shown, kept = [Int32(-1)] * (self.QUERIES // WORD_BITS), []
        if const_expr(mods.visible is not None):
            if flags & IS_PARTIAL != 0:
                shown = self.place(corner).words(mods.visible)
        if const_expr(mods.kept is not None):
            kept = self.place(corner).words(mods.kept)
        block = Block(metadata, corner, shown, kept)
        # Both branches wait for S. With the wait ahead of them, the assembler would replace the
        # branch by predicates, and every block would pay for the masking.
        p, zeros = [Int32(0)] * (self.QUERIES // 2), [Float32(0.0)] * self.QUERIES
        factors = Factors(zeros, [zeros] * len(mods.partials))
        if flags & (NEEDS_MASK | IS_PARTIAL) != 0:
            if flags & NEEDS_MASK != 0:
                shown = self.within_intervals(shown, metadata)
            p, factors = self.compute_p(block._replace(shown=shown), scales, parity, is_masked=True)
        else:
            p, factors = self.compute_p(block, scales, parity, is_masked=False)
        self.add_to_learned(self.send(p, factors.ds, block, scales, parity), factors, block)
        self.metadata_pipeline.empty(stage).arrive()

    def within_intervals(self, shown: Fragment, metadata: BlockMetadata) -> Fragment:
        return [
            word & masks.visible(self.row, metadata.bounds, self.first_query + i * WORD_BITS)
            for i, word in enumerate(shown)
        ]

    def compute_p(
        self, block: Block, scales: Scales, parity: Value, is_masked: bool
    ) -> tuple[Fragment, Factors]:
        """P in 16 bits and after dropout, and what turns `dP - delta` into the gradients."""
        hook, metadata, qk = self.arguments.hook, block.metadata, self.receive_s(parity)
        if scales.key is not None:
            hook = hook.times(scales.key)  # of either sign, as the mask comes after the scale
        place, words = self.place(block.corner), []
        factors = Factors([], [[] for _ in hook.mods.partials])
        for first in range(0, self.QUERIES, _QUERIES_AT_ONCE):
            part, at = (
                qk[first : first + _QUERIES_AT_ONCE],
                place and place.part(first, _QUERIES_AT_ONCE),
            )
            scores = hook.apply(PackedMath(), part, at)
            offsets = [-x for x in self.by_query(metadata.lse_log2, first, len(scores))]
            p = [ptx.exp2(x) for x in f32x2.multiply_add(scores, hook.outer, offsets)]
            p = where_bits(block.shown, p, 0.0, first) if is_masked else p
            kept = where_bits(block.kept, p, 0.0, first) if block.kept else p
            words += ptx.pack(kept, self.storage.staging.dtype)
            more = hook.pull_back(PackedMath(), p, part, scores, at)
            for whole, rest in zip(
                [factors.ds, *factors.learned], [more.ds, *more.learned], strict=True
            ):
                whole += rest
        return words, factors

    def place(self, corner: Corner | None) -> Any:
        """That of this thread's scores, or None without mods."""
        if corner is None:
            return None
        positions = indices(
            corner.position + self.first_query, range(self.QUERIES), low_bits(self.QUERIES)
        )
        keys = indices(corner.key + self.key)
        return self.arguments.hook.place(corner.slot, indices(corner.head), positions, keys)

    def add_to_learned(self, centred: Fragment, factors: Factors, block: Block) -> None:
        if terms := [f32x2.multiply(x, centred) for x in factors.learned]:
            mods, place = self.arguments.hook.mods, self.place(block.corner)
            self.arguments.learned.add(mods, place, _LANES, terms)

    def receive_s(self, parity: Value) -> Fragment:
        self.storage.s_pipeline.full(0).wait(parity)
        tmem.acquire()
        qk = self.accumulators.s.column_slice(self.half * self.QUERIES, self.QUERIES).load()
        tmem.finish_loads()
        self.storage.s_pipeline.empty(0).arrive()
        return qk

    def compute_ds(
        self, dp: Fragment, first: int, ds_factors: Fragment, block: Block, scales: Scales
    ) -> tuple[Fragment, Fragment]:
        """dS in 16 bits and `dP - delta`, for the thread's queries from `first` on."""
        deltas = self.by_query(block.metadata.deltas, first, len(dp))
        if block.kept:
            dp = where_bits(block.kept, dp, 0.0, first)
            dp = f32x2.multiply(dp, self.arguments.hook.after_dropout(1.0))
        centred = f32x2.subtract(_times(dp, scales.value), deltas)
        ds = f32x2.multiply(centred, ds_factors[first : first + len(dp)])
        ds = _times(_times(ds, scales.key), scales.ds)
        return ptx.pack(ds, self.storage.staging.dtype), centred

    def by_query(self, vector: Value, first: int, count: int) -> Fragment:
        """The floats of `count` of this thread's queries."""
        mine = vector + 4 * self.first_query
        vectors = range(first, first + count, 4)
        return [x for query in vectors for x in ptx.load("shared", mine + 4 * query, Float32, 4)]


@dataclass(frozen=True)
class ElementwiseWarpgroup(Elementwise):
    """With 128 keys in the CTA, P and dS replace dP in tensor memory."""

    QUERIES = HALF

    shared_ds: SharedTile  # a panel, for this warpgroup's queries

    def send(
        self, p: Fragment, ds_factors: Fragment, block: Block, scales: Scales, parity: Value
    ) -> Fragment:
        return self.send_ds(self.swap_p_for_dp(p, parity), ds_factors, block, scales)

    def swap_p_for_dp(self, p: Fragment, parity: Value) -> Fragment:
        """Stores P over the first half of this thread's dP, and returns that half.

        The dV MMA waits for P, so the second half is not loaded until `send_ds`.
        """
        region = self.accumulators.p(self.half)
        self.storage.dp_pipeline.full(0).wait(parity)
        tmem.acquire()
        dp = region.load()
        tmem.finish_loads()
        region.store(p)
        tmem.finish_stores()
        self.storage.p_ready.arrive()
        return dp

    def send_ds(
        self, first_dp: Fragment, ds_factors: Fragment, block: Block, scales: Scales
    ) -> Fragment:
        """dS goes to tensor memory for dK, and to shared memory, where dQ can read it transposed.

        The previous dQ MMA has finished reading that buffer: it was issued before this block's dP.
        Returns `dP - delta`.
        """
        region = self.accumulators.ds(self.half)
        words: Fragment = []
        whole: Fragment = []
        # The assembler moves no load above a store, so each half stores after all its arithmetic.
        for first, dp in (0, first_dp), (len(first_dp), region.load()):
            ds, centred = self.compute_ds(dp, first, ds_factors, block, scales)
            words, whole = words + ds, whole + centred
            self.share_ds(ds, first)
        tmem.finish_loads()
        region.store(words)
        ptx.fence_shared_for_async()
        tmem.finish_stores()
        self.storage.ds_ready.arrive()
        return whole

    def share_ds(self, ds: Fragment, first: int) -> None:
        """Stores that of the thread's queries from `first` on."""
        for word in range(0, len(ds), 4):
            address = self.shared_ds.chunk_address(self.row, first // 8 + word // 4)
            ptx.store("shared", address, ds[word : word + 4])


@dataclass(frozen=True)
class KMovingWarpgroup(ElementwiseWarpgroup):
    """Also copies half of K's columns to tensor memory, for the MMAs after the first P."""

    storage: Storage
    work_parity: Variable = field(default_factory=lambda: Variable(Int32))

    @cute.jit
    def begin_work_tile(self, blocks: Value) -> None:
        stage = self.work_parity.get()
        if blocks > 1:
            self.move_k(stage)
        self.work_parity.set(ptx.where(blocks > 0, stage ^ 1, stage))

    def move_k(self, stage: Value) -> None:
        k, columns = self.storage.kv[stage], self.accumulators.moved_k.columns // HALVES
        self.storage.kv_pipeline.full(stage).wait(stage)
        chunks = (self.half * (columns // 4) + i for i in range(columns // 4))
        key = self.key + ptx.opaque_zero(stage)  # or the addresses are kept, and spilled
        addresses = (k.chunk_address(key, chunk) for chunk in chunks)
        words = [word for address in addresses for word in ptx.load("shared", address, Int32, 4)]
        tmem.acquire()
        self.accumulators.moved_k.column_slice(self.half * columns, columns).store(words)
        ptx.fence_shared_for_async()
        tmem.finish_stores()


def _times(row: Fragment, factor: Value | None) -> Fragment:
    return row if factor is None else f32x2.multiply(row, factor)
