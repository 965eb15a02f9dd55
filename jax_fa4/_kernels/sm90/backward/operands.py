"""The shared memory that a backward's loader fills: a tile of keys, and blocks of queries."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Numeric

from jax_fa4._core.tiles import KeyTile
from jax_fa4._kernels.common import score_hook
from jax_fa4._kernels.common.scheduler import Scheduler
from jax_fa4._kernels.hardware import wgmma
from jax_fa4._kernels.hardware.pipeline import Pipeline
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory, SharedTile
from jax_fa4._kernels.sm90.backward import column_vectors, masks
from jax_fa4._kernels.sm90.backward.config import BackwardConfig

# A block's flags: whether it needs a mask, whether the work tile is the first or the last
# contributor to its dQ, and whether its block list has it as partial.
NEEDS_MASK, FIRST_AT_DQ, LAST_AT_DQ, IS_PARTIAL = 1, 2, 4, 8
_FLAGS_BYTES = 16


class BlockMetadata(NamedTuple):
    """The addresses of what the loader puts beside a block's Q and dO."""

    flags: Value
    mask: Value
    lse_log2: Value  # this and `deltas` are there unless the config `adds_delta`
    deltas: Value


class Readers(NamedTuple):
    """How many warps empty each pipeline."""

    k: int
    v: int
    q: int
    work_tiles: int


@dataclass(frozen=True)
class Operands:
    k: SharedTile
    v: SharedTile
    q: SharedTile
    dout: SharedTile
    addends: SharedTile | None  # lse and delta as MMA operands
    block_metadata: Value
    corners: Value  # for the score hook
    k_pipeline: Pipeline
    v_pipeline: Pipeline
    q_pipeline: Pipeline
    dout_pipeline: Pipeline  # in step with Q's. Only `sm90.dkv` uses its full barriers
    scheduler: Scheduler
    config: BackwardConfig

    @staticmethod
    def reserve(
        memory: SharedMemory, config: BackwardConfig, dtype: type[Numeric], readers: Readers
    ) -> Operands:
        stages, addends = config.query_stages, None
        if config.adds_statistics:
            addends = column_vectors.allocate_addends(memory, config.queries, 2 * stages)
        return Operands(
            k=memory.tile(config.keys, config.key_width, dtype, config.key_stages),
            v=memory.tile(config.keys, config.value_width, dtype),
            q=memory.tile(config.queries, config.key_width, dtype, stages),
            dout=memory.tile(config.queries, config.value_width, dtype, stages),
            addends=addends,
            block_metadata=memory.reserve(stages * _metadata_bytes(config)),
            corners=memory.reserve(stages * score_hook.CORNER_BYTES),
            k_pipeline=memory.pipeline(config.key_stages, 1, readers.k),
            v_pipeline=memory.pipeline(1, 1, readers.v),
            # Two arrivals fill a stage: one for TMA, one for the metadata.
            q_pipeline=memory.pipeline(stages, 2, readers.q),
            dout_pipeline=memory.pipeline(stages, 1, readers.q),
            scheduler=Scheduler.allocate(memory, KeyTile, readers.work_tiles),
            config=config,
        )

    def metadata(self, stage: Value) -> BlockMetadata:
        flags, queries = (
            self.block_metadata + stage * _metadata_bytes(self.config),
            self.config.queries,
        )
        vectors = flags + _FLAGS_BYTES + masks.size(queries)
        return BlockMetadata(
            flags, flags + _FLAGS_BYTES, vectors, vectors + column_vectors.size(queries)
        )

    def corner(self, stage: Value) -> Value:
        return self.corners + stage * score_hook.CORNER_BYTES

    def statistic_addends(self, stage: Value) -> tuple[SharedTile, SharedTile]:
        """The addends of S, which is lse negated and unscaled, and of -dP, which is delta."""
        assert self.addends is not None
        return self.addends[2 * stage], self.addends[2 * stage + 1]

    def warpgroup_keys(self, tile: SharedTile, warpgroup: int) -> SharedTile:
        """The keys of K or V that a warpgroup works on."""
        if self.config.shares_keys:
            return tile
        return tile.row_slice(warpgroup * wgmma.ROWS, wgmma.ROWS)


def _metadata_bytes(config: BackwardConfig) -> int:
    vectors = 0 if config.adds_delta else 2 * column_vectors.size(config.queries)
    return _FLAGS_BYTES + masks.size(config.queries) + vectors
