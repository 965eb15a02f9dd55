"""What the roles of the Hopper forward share: its shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cutlass import Float16, Int32, Numeric

from jax_fa4._core.tiles import KeyBlock, KeyBlocks
from jax_fa4._kernels.common.block_list import BlockOrder
from jax_fa4._kernels.common.scheduler import Scheduler, WorkTile
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.pipeline import Pipeline
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory, SharedTile
from jax_fa4._kernels.sm90.forward import pairs
from jax_fa4._kernels.sm90.forward.config import ForwardConfig


@dataclass(frozen=True)
class KvStages:
    """The stages of K or of V."""

    tiles: SharedTile
    ready: Pipeline  # full when the MMAs may read the stage
    # Full when TMA has written the stage; its empty barriers are unused. Without an fp8 cache there
    # is nothing to widen in between, and this is `ready` itself.
    landed: Pipeline

    @classmethod
    def of(
        cls, memory: SharedMemory, config: ForwardConfig, tiles: SharedTile, stages: int
    ) -> KvStages:
        readers = config.warpgroups * wgmma.WARPS
        if not config.widens:
            pipeline = pairs.pipeline(memory, stages, readers, config.ctas)
            return cls(tiles, pipeline, pipeline)
        return cls(
            tiles, memory.pipeline(stages, wgmma.WARPS, readers), memory.pipeline(stages, 1, 1)
        )


@dataclass(frozen=True)
class Storage:
    q: SharedTile
    q_pipeline: Pipeline
    first_q_held: Any  # a `Barrier`, if the stages of Q have panels in common
    k: KvStages
    v: KvStages
    key_scales: Value  # with each stage of K: its keys' scales for K, then those for V
    listed_blocks: Value  # with each stage of K, if there is a block list: which block it holds
    scheduler: Scheduler
    config: ForwardConfig
    order: BlockOrder

    @classmethod
    def allocate(
        cls, memory: SharedMemory, config: ForwardConfig, dtype: type[Numeric], order: BlockOrder
    ) -> Storage:
        warps = config.warpgroups * wgmma.WARPS
        width = max(config.key_width, 0 if config.stores_directly else config.value_width)
        q = memory.tile(config.cta_queries, width, dtype)
        memory.reserve((config.query_stages - 1) * q.from_panel(config.common_panels).size)
        # fp8 widens fastest to float16. But P has V's type, and if each key's scale for V is
        # multiplied into P, it needs the range of the queries' type.
        key_dtype = Float16 if config.widens else dtype
        value_dtype = dtype if config.scales_by_key else key_dtype
        k = memory.tile(config.keys, config.key_width, key_dtype, config.key_stages)
        v = memory.tile(config.keys, config.value_width, value_dtype, config.value_stages)
        roles = 3 + warps + config.widens * wgmma.WARPS
        return cls(
            q=q,
            q_pipeline=memory.pipeline(config.query_stages, 1, warps),
            first_q_held=memory.barrier(warps) if config.common_panels else None,
            k=KvStages.of(memory, config, k, config.key_stages),
            v=KvStages.of(memory, config, v, config.value_stages),
            key_scales=memory.reserve(config.scales_by_key * config.key_stages * 8 * config.keys),
            listed_blocks=memory.reserve((order.words is not None) * config.key_stages * 4),
            scheduler=pairs.scheduler(memory, roles, config.cta_queries, config.ctas),
            config=config,
            order=order,
        )

    def key_blocks(self, work: WorkTile) -> KeyBlocks:
        return self.order.blocks(*work, self.config.keys)

    def write_listed_block(self, stage: Value, block: KeyBlock) -> None:
        """Saves the consumers a search of the list. A block's first key is even."""
        if self.order.words is not None:
            word = block.first_key | ptx.where(block.is_partial, 1, 0)
            ptx.elected("st.shared.b32 [$0], $1;", self.listed_blocks + 4 * stage, word)

    def read_listed_block(self, stage: Value) -> KeyBlock | None:
        if self.order.words is None:
            return None
        (word,) = ptx.load("shared", self.listed_blocks + 4 * stage, Int32)
        return KeyBlock(word & -2, word & 1 != 0)

    def query(self, stage: Value) -> SharedTile:
        """The panels that the stages have in common are valid only in stage 0."""
        own_panels = self.q.panels - self.config.common_panels
        return self.q.panel_slice(stage * own_panels, self.k.tiles.panels)

    def query_parts(self, stage: Value) -> dict[int, SharedTile]:
        """The whole of a stage's Q, by first column."""
        return self._parts(self.query(stage))

    def output_parts(self, stage: Value) -> dict[int, SharedTile]:
        return self._parts(self.query(stage).panel_slice(0, self.v.tiles.panels))

    def _parts(self, tile: SharedTile) -> dict[int, SharedTile]:
        common = self.q.panel_slice(0, self.config.common_panels)
        if not common.panels:
            return {0: tile}
        return {0: common, common.columns: tile.from_panel(common.panels)}

    def scale_vectors(self, stage: Value) -> tuple[Value, Value]:
        """The addresses of the float32 scales of a block's K and V."""
        first = self.key_scales + stage * 8 * self.config.keys
        return first, first + 4 * self.config.keys
