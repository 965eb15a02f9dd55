"""A decode CTA's shared memory: a little for Q and P, and all the rest for K and V."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass import Boolean, Float16, Float32, Numeric

from jax_fa4._core.split_kv import DecodeConfig
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.barriers import Barrier
from jax_fa4._kernels.hardware.pipeline import Pipeline
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SHARED_MEMORY_BYTES, SharedMemory, SharedTile

WARPS = 4  # of a consumer warpgroup
THREADS = 32 * WARPS
WORD_BYTES = Float32.width // 8

_RESERVED_BYTES = 1024  # of shared memory, by the system, for each CTA
# The stages to try, of K and V together, by the CTAs on an SM. More is slower: it lets the CTAs of
# a split drift apart, and DRAM is fastest when they ask for neighbouring heads at the same time.
_STAGES = {3: (4,), 2: (4,), 1: (6, 5, 4, 3, 2)}
_PAGED_FP8_STAGES = _STAGES | {2: (6, 5, 4)}  # more, to hide the look-up in the page table
# Where V is part of K, a stage holds both. One stage is for a block of over half the memory.
_SHARED_STAGES = {3: (4,), 2: (4, 3, 2), 1: (3, 2, 1)}


class Types(NamedTuple):
    query: type[Numeric]
    cache: type[Numeric]

    @property
    def is_fp8(self) -> bool:
        return self.cache.width == 8


@dataclass(frozen=True)
class Footprint:
    """Everything that decides the layout of shared memory."""

    config: DecodeConfig
    types: Types
    stages: int  # of K and V together
    ctas_per_sm: int

    @classmethod
    def choose(cls, config: DecodeConfig, types: Types, paged: bool) -> Footprint:
        """As many CTAs on an SM as fit. Where only one does, loads are so long that it keeps up."""
        choices = _PAGED_FP8_STAGES if paged and types.is_fp8 else _STAGES
        if config.shares_value:
            choices = _SHARED_STAGES
        for ctas in range(config.ctas_per_sm, 0, -1):
            room = (SHARED_MEMORY_BYTES + _RESERVED_BYTES) // ctas - _RESERVED_BYTES
            for stages in choices[ctas]:
                footprint = cls(config, types, stages, ctas)
                if footprint.fits(room):
                    return footprint
        raise ValueError(f"no layout of {config} fits shared memory")

    def fits(self, room: int) -> bool:
        try:
            return self.size() <= room
        except ValueError:  # beyond any CTA's limit
            return False

    def size(self) -> int:
        memory = SharedMemory()
        Storage.allocate(memory, self)
        return memory.size


@dataclass(frozen=True)
class ConsumerBarrier:
    """The named barrier of one consumer warpgroup."""

    number: Value

    def sync(self) -> None:
        ptx.sync_threads(self.number, THREADS)

    def any(self, condition: Value) -> Boolean:
        """As `sync`, and tells whether `condition` holds in any of the threads."""
        text = f"barrier.red.or.aligned.pred $0, $1, {THREADS}, $2;"
        return ptx.asm(text, self.number, condition, results=[Boolean])[0]


@dataclass(frozen=True)
class Storage:
    """As the first consumer sees it. Each has its own of the fields from `q` to `barrier`."""

    k: SharedTile
    v: SharedTile  # with no stages, if it is part of K
    q: SharedTile  # [columns, key width]
    p: SharedTile  # [columns, keys]. An fp8 V is widened to its type
    columns: Value  # [columns, 4]: key start, key end, index among the partials, Q's divisor
    scratch: Value  # float32 [columns, WARPS], for reductions over the keys
    barrier: ConsumerBarrier
    scales: Value  # float32 [stages, keys, 2]: of K, and of V
    tmem_holder: Value  # receives tensor memory's address. SM100 only, like the two barriers
    qk_done: Barrier
    pv_done: Barrier
    k_pipeline: Pipeline
    v_pipeline: Pipeline
    scale_pipeline: Pipeline

    @classmethod
    def allocate(cls, memory: SharedMemory, footprint: Footprint) -> Storage:
        config, types = footprint.config, footprint.types
        value_stages = 0 if config.shares_value else footprint.stages // 2
        # TMA has one arrival. With `cp.async`, each lane of the loader arrives for its own copies.
        producers = 32 if config.gathers else 1
        key_stages, consumers = footprint.stages - value_stages, config.consumers
        p_stages = 2 if config.overlaps else consumers
        q_type = Float16 if config.widens_to_float16 else types.query
        # Where V is part of K each code is widened twice, which sets the pace. float16 is cheaper.
        p_type = Float16 if config.shares_value and types.is_fp8 else q_type
        return cls(
            k=memory.tile(config.keys, config.key_width, types.cache, key_stages),
            v=memory.tile(config.keys, config.value_width, types.cache, value_stages),
            q=memory.tile(config.columns, config.key_width, q_type, consumers),
            # Transposed stores write 16 columns at a time.
            p=memory.tile(max(config.columns, 16), config.keys, p_type, p_stages),
            scales=memory.reserve(config.token_scales * key_stages * config.keys * 2 * WORD_BYTES),
            columns=memory.reserve(consumers * config.columns * 4 * WORD_BYTES),
            scratch=memory.reserve(consumers * config.columns * WARPS * WORD_BYTES),
            barrier=ConsumerBarrier(1),
            tmem_holder=memory.reserve(WORD_BYTES),
            qk_done=memory.barrier(1),
            pv_done=memory.barrier(1),
            k_pipeline=memory.pipeline(key_stages, producers, consumers * WARPS),
            v_pipeline=memory.pipeline(max(value_stages, 1), producers, consumers * WARPS),
            scale_pipeline=memory.pipeline(key_stages, 32, consumers * WARPS),
        )

    def of_consumer(self, index: Value) -> Storage:
        return replace(
            self,
            q=self.q[index],
            p=self.p[index],
            columns=self.column_address(index * self.q.rows),
            scratch=self.scratch + index * (self.q.rows * WARPS * WORD_BYTES),
            barrier=ConsumerBarrier(self.barrier.number + index),
        )

    def column_address(self, column: Value, word: int = 0) -> Value:
        return self.columns + (4 * column + word) * WORD_BYTES

    def scale_address(self, stage: Value, key: Value) -> Value:
        return self.scales + (stage * self.k.rows + key) * (2 * WORD_BYTES)
