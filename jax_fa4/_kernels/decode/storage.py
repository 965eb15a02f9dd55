"""A worker's shared memory: a little for the queries and weights, and all the rest for K and V."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float32, Numeric

from jax_fa4._core.split_kv import Tiling
from jax_fa4._kernels.hardware.barriers import Barrier
from jax_fa4._kernels.hardware.pipeline import Pipeline
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SHARED_MEMORY_BYTES, SharedMemory, SharedTile

WARPS = 4  # that attend
THREADS = 32 * WARPS
WORD_BYTES = Float32.width // 8

_RESERVED_BYTES = 1024  # of shared memory, by the system, for each CTA
# Of K and V together, by the workers on an SM. More is slower: it lets the workers of a share drift
# apart, and DRAM is fastest when they ask for neighbouring heads at the same time.
_STAGES = {3: (4,), 2: (4,), 1: (6, 5, 4, 3, 2)}
_PAGED_STAGES = _STAGES | {2: (6, 5, 4)}  # which cover the time that finding a page takes


class Types(NamedTuple):
    query: type[Numeric]
    cache: type[Numeric]

    @property
    def is_fp8(self) -> bool:
        return self.cache.width == 8


@dataclass(frozen=True)
class Footprint:
    """Everything that decides the layout."""

    tiling: Tiling
    types: Types
    stages: int  # of K and V together
    workers_per_sm: int

    @classmethod
    def choose(cls, tiling: Tiling, types: Types, paged: bool) -> Footprint:
        """Blocks too large for several workers take so long to arrive that one keeps up."""
        for workers in range(tiling.workers_per_sm, 0, -1):
            room = (SHARED_MEMORY_BYTES + _RESERVED_BYTES) // workers - _RESERVED_BYTES
            for stages in (_PAGED_STAGES if paged else _STAGES)[workers]:
                footprint = cls(tiling, types, stages, workers)
                if footprint.fits(room):
                    return footprint
        raise ValueError(f"no layout of {tiling} fits shared memory")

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
class Storage:
    k: SharedTile
    v: SharedTile
    q: SharedTile  # [columns, key width]
    p: SharedTile  # [columns, keys]
    scales: Value  # float32 [stages, keys, 2]: of K, and of V
    columns: Value  # int32 [columns, 4]: key start, key end, place among the partials, unused
    exchange: Value  # float32 [columns, WARPS], for reductions over the keys
    tmem_answer: Value  # SM100 only, like the two barriers
    scored: Barrier
    summed: Barrier
    keys: Pipeline
    values: Pipeline
    key_scales: Pipeline

    @classmethod
    def allocate(cls, memory: SharedMemory, footprint: Footprint) -> Storage:
        tiling, types = footprint.tiling, footprint.types
        value_stages = footprint.stages // 2
        key_stages = footprint.stages - value_stages
        return cls(
            k=memory.tile(tiling.keys, tiling.key_width, types.cache, key_stages),
            v=memory.tile(tiling.keys, tiling.value_width, types.cache, value_stages),
            q=memory.tile(tiling.columns, tiling.key_width, types.query),
            # Transposed stores write 16 columns at a time.
            p=memory.tile(max(tiling.columns, 16), tiling.keys, types.query),
            scales=memory.reserve(tiling.token_scales * key_stages * tiling.keys * 2 * WORD_BYTES),
            columns=memory.reserve(tiling.columns * 4 * WORD_BYTES),
            exchange=memory.reserve(tiling.columns * WARPS * WORD_BYTES),
            tmem_answer=memory.reserve(WORD_BYTES),
            scored=memory.barrier(1),
            summed=memory.barrier(1),
            keys=memory.pipeline(key_stages, 1, WARPS),
            values=memory.pipeline(value_stages, 1, WARPS),
            key_scales=memory.pipeline(
                key_stages, 32, WARPS
            ),  # each lane's copies arrive on their own
        )

    def column_address(self, column: Value, word: int = 0) -> Value:
        return self.columns + (4 * column + word) * WORD_BYTES

    def scale_address(self, stage: Value, key: Value) -> Value:
        return self.scales + (stage * self.k.rows + key) * (2 * WORD_BYTES)
