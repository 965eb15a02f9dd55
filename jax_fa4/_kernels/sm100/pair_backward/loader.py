"""The load warp of each CTA of a pair: its halves of the MMAs' operands, and all the metadata."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from jax_fa4._core.tiles import PANEL_COLUMNS
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.query_blocks import QueryBlock
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.hardware import cta_pair, tma
from jax_fa4._kernels.hardware.barriers import Barrier
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import PANEL_ROW_BYTES, SharedTile, whole_panel_bytes
from jax_fa4._kernels.sm100.backward.config import TILE
from jax_fa4._kernels.sm100.backward.loader import load_metadata
from jax_fa4._kernels.sm100.pair_backward.config import CTAS, ROWS, SLAB_PANELS, PairConfig
from jax_fa4._kernels.sm100.pair_backward.storage import K_AND_V, K_COLUMNS, PairStorage


class ByColumns(NamedTuple):
    """Descriptors for a CTA's half of the columns, where that takes panels of 32."""

    q: cute.CopyAtom | None
    k: cute.CopyAtom | None
    dout: cute.CopyAtom | None

    @classmethod
    def describe(cls, given: dict[str, Value], config: PairConfig) -> ByColumns:
        def describe(name: str, width: int) -> cute.CopyAtom | None:
            row_bytes = whole_panel_bytes(width // CTAS)
            is_usual = row_bytes == PANEL_ROW_BYTES
            return None if is_usual else tma.describe(given[name], ROWS, row_bytes)

        widths = config.key_width, config.key_width, config.value_width
        return cls(*map(describe, cls._fields, widths))


class Rows(NamedTuple):
    """A work tile's keys or a block's queries, in one array."""

    array: cute.CopyAtom
    first: Value
    count: Value
    head: Value

    def through(self, array: cute.CopyAtom | None) -> Rows:
        return self if array is None else self._replace(array=array)

    def load(self, tile: SharedTile, half: Value, column: Value, full: Barrier) -> None:
        """The first or second `tile.rows` of the rows."""
        for row in range(0, tile.rows, ROWS):
            rows = self.first + half * tile.rows + row, self.count - half * tile.rows - row
            box = tile.row_slice(row, ROWS)
            tma.Rows.of(self.array).load_for_pair(box, *rows, self.head, column, full)

    def load_own_columns(
        self, tile: SharedTile, half: Value, full: Barrier, is_folded: bool = True
    ) -> None:
        """For a folded result, the CTAs take 64 columns in turn, so that whole panels come out."""
        for panel in range(tile.panels):
            first = panel * tile.panel_columns
            column = first + cta_pair.rank() * tile.columns
            if is_folded:
                turn = first // PANEL_COLUMNS * PANEL_COLUMNS
                column = first + turn + cta_pair.rank() * min(PANEL_COLUMNS, tile.columns - turn)
            self.load(tile.panel_slice(panel, 1), half, column, full)


@cute.jit
def run(storage: PairStorage, arguments: Arguments, by_columns: ByColumns) -> None:
    work_tiles = storage.scheduler.work_tiles()
    states = storage.slab_pipeline.producer(), storage.metadata_pipeline.producer()
    parity = Int32(0)  # flips after each work tile that has blocks
    work = work_tiles.next()
    while work.exists:
        if work.tile.query_tiles > 0:
            loader = WorkTileLoader(
                storage.afresh(work.index), arguments, by_columns, work, parity, *states
            )
            loader.load_k_and_v()
            arguments.blocks(storage.keys).walk(work, loader, tickets=None)
            parity ^= 1
        storage.scheduler.request()
        work = work_tiles.next()


@cute.jit
def _expect_from_both(full: Barrier, size: cutlass.Constexpr) -> None:
    if cta_pair.rank() == cta_pair.EVEN:
        full.arrive_expecting(CTAS * size)


@dataclass(frozen=True)
class WorkTileLoader:
    storage: PairStorage
    arguments: Arguments
    by_columns: ByColumns
    work: WorkTile
    parity: Value
    slab_producer: PipelineState
    metadata_producer: PipelineState

    def visit(self, block: QueryBlock) -> None:
        replace(self, storage=self.storage.afresh(block.head)).load_block(block)

    @cute.jit
    def load_block(self, block: QueryBlock) -> None:
        """In the order of the MMAs: S, dP, dV and dK."""
        storage, arguments = self.storage, self.arguments
        place = block.queries.row, block.queries.rows, block.head
        q, dout = Rows(arguments.q, *place), Rows(arguments.dout, *place)
        self.load_own_rows(q, storage.k.panels)
        metadata = storage.metadata_pipeline, self.metadata_producer
        skipped_keys = cta_pair.rank() * (storage.keys - TILE)
        load_metadata(storage, arguments, block, *metadata, skipped_keys=skipped_keys)
        self.load_own_rows(dout, storage.v.panels)
        self.load_own_columns(dout.through(self.by_columns.dout), storage.v.columns // CTAS)
        self.load_own_columns(q.through(self.by_columns.q), storage.k.columns // CTAS)
        if arguments.blocks(storage.keys).is_first(self.work, block):
            self.load_k_columns()  # the previous work tile's last MMA reads that buffer

    def load_own_rows(self, rows: Rows, panels: int) -> None:
        for first in range(0, panels, SLAB_PANELS):
            slab, full = self.next_slab(min(SLAB_PANELS, panels - first) * PANEL_COLUMNS)
            rows.load(slab, cta_pair.rank(), first * PANEL_COLUMNS, full)

    def load_own_columns(self, rows: Rows, columns: int) -> None:
        """One slab takes both halves of the queries, if they fit."""
        if columns == PANEL_COLUMNS:
            slab, full = self.next_slab(CTAS * columns)
            for half in range(CTAS):
                rows.load_own_columns(slab.panel_slice(half, 1), half, full)
        else:
            for half in range(CTAS):
                slab, full = self.next_slab(columns)
                rows.load_own_columns(slab, half, full, self.storage.config.is_wide)

    def next_slab(self, columns: int) -> tuple[SharedTile, Barrier]:
        stage = self.slab_producer.wait()
        slab, full = self.storage.slab(stage, columns), self.storage.slab_pipeline.full(stage)
        _expect_from_both(full, slab.size)
        return slab, full

    def load_k_and_v(self) -> None:
        k, v = self.storage.k, self.storage.v
        full = self.claim_keys(K_AND_V, k.size + v.size)
        self.keys(self.arguments.k).load(k, cta_pair.rank(), 0, full)
        self.keys(self.arguments.v).load(v, cta_pair.rank(), 0, full)

    def load_k_columns(self) -> None:
        full = self.claim_keys(K_COLUMNS, CTAS * self.storage.k_columns.size)
        k = self.keys(self.arguments.k).through(self.by_columns.k)
        for half in range(CTAS):
            k.load_own_columns(self.storage.k_columns[half], half, full)

    def claim_keys(self, stage: int, size: int) -> Barrier:
        self.storage.kv_pipeline.empty(stage).wait(self.parity ^ 1)
        _expect_from_both(self.storage.kv_pipeline.full(stage), size)
        return self.storage.kv_pipeline.full(stage)

    def keys(self, array: cute.CopyAtom) -> Rows:
        head = self.arguments.blocks(self.storage.keys).kv_head(self.work)
        return Rows(array, self.work.tile.row, self.work.tile.rows, head)
