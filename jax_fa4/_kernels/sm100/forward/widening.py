"""The Blackwell forward's role for an fp8 cache: a warpgroup that widens a key in each thread."""

from __future__ import annotations

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute

from jax_fa4._kernels.common import fp8_blocks
from jax_fa4._kernels.common.fp8_blocks import Scales, SplitScale
from jax_fa4._kernels.common.kv_source import KeyRows
from jax_fa4._kernels.common.pool import PoolScales
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.fp8 import Widening
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.sm100.forward.storage import WARPS, BlockStages, Storage, thread_row


@dataclass(frozen=True)
class WideningWarpgroup:
    storage: Storage
    key_rows: KeyRows
    scales: tuple[Scales | PoolScales | None, ...]
    group: Value
    warp: Value

    @cute.jit
    def run(self) -> None:
        """Takes the blocks in the order in which they are loaded: K is one ahead of V."""
        storage, work_tiles = self.storage, self.storage.scheduler.work_tiles()
        k_consumer, v_consumer = storage.k.loaded.consumer(), storage.v.loaded.consumer()
        scale_producer = storage.scale_pipeline.producer()
        work = work_tiles.next()
        while work.exists:
            blocks = storage.key_blocks(work).count
            power = self.widen_keys(work, 0, k_consumer, scale_producer)
            for block in cutlass.range(blocks, unroll=1):
                next_power = power
                if block + 1 < blocks:
                    next_power = self.widen_keys(work, block + 1, k_consumer, scale_producer)
                self.widen(storage.v, v_consumer, power)
                power = next_power
            work = work_tiles.next()

    @property
    def widening(self) -> Widening:
        assert self.storage.v.widening is not None  # and K's is the same
        return self.storage.v.widening

    @property
    def has_keys(self) -> Value:
        return (self.warp & (WARPS - 1)) * 32 < self.storage.config.keys

    def widen_keys(
        self, work: WorkTile, block: Value, k_consumer: PipelineState, scale_producer: PipelineState
    ) -> Value | None:
        """Widens a block of K, and sends any per-key scales to the softmax.

        Returns the power of two that this thread's row of V is to be multiplied by, if any.
        """
        storage = self.storage
        if not storage.config.scales_by_key:
            self.widen(storage.k, k_consumer, None)
            return None
        blocks = storage.key_blocks(work)
        key = blocks.nth(block).first_key + thread_row(self.warp)
        place = self.key_rows.row_of(work.tile, key), work.head // self.group
        loaded = [scales.at(*place) for scales in self.scales if scales]
        self.widen(storage.k, k_consumer, None)  # while the scales are on their way
        is_real = self.key_rows.holds(blocks.is_loaded(key), place[0])
        k_scale, v_scale = (ptx.where(is_real, scale, 0.0) for scale in loaded)
        split = SplitScale.of(v_scale, self.widening)
        self.send_scales(scale_producer, k_scale, split.for_p)
        return split.for_v

    @cute.jit
    def widen(self, stages: BlockStages, loaded: PipelineState, power: Value | None) -> None:
        stage = loaded.wait()
        if self.has_keys:
            fp8_blocks.widen_row(stages.tile[stage], thread_row(self.warp), self.widening, power)
        ptx.fence_shared_for_async()
        stages.pipeline.full(stage).arrive()

    @cute.jit
    def send_scales(self, scale_producer: PipelineState, k_scale: Value, v_scale: Value) -> None:
        stage, key = scale_producer.wait(), thread_row(self.warp)
        if self.has_keys:
            ptx.store("shared", self.storage.scale_address(stage, 0, key), [k_scale])
            ptx.store("shared", self.storage.scale_address(stage, 1, key), [v_scale])
        self.storage.scale_pipeline.full(stage).arrive()
