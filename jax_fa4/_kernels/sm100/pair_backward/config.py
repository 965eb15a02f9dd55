"""Tile shapes of the backward in CTA pairs. The host plans with them, so this needs no DSL."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from jax_fa4._core.tiles import PANEL_COLUMNS, tile_width
from jax_fa4._kernels.sm100.backward.config import TILE, WIDEST

CTAS = 2
ROWS = TILE // CTAS  # a CTA's queries of a block's dQ, and the rows that one TMA copy brings
SLAB_PANELS = 2  # a slab is so many panels of Q or dO, of ROWS rows each
_PANELS = 28  # of ROWS rows, in shared memory. Metadata and barriers take the rest
_SCORE_PANELS = 6  # P, and dS twice
_LEAST_SLABS = 4
_SERIAL_WIDTHS = 192, 128


class Registers(NamedTuple):
    """Per thread, in four warpgroups that start with 128 each. Two are elementwise."""

    control: int
    drain: int
    elementwise: int


@dataclass(frozen=True)
class PairConfig:
    keys: int  # in each CTA
    key_width: int
    value_width: int
    slab_stages: int
    staging_stages: int  # of the buffer through which dQ, dK and dV leave, as large as a slab each
    metadata_stages: int

    @property
    def is_wide(self) -> bool:
        """Whether S, dP, dK and dV are folded, as dQ always is. `kernel` has the layouts."""
        return self.keys == ROWS

    @property
    def is_serial(self) -> bool:
        """Whether dK leaves so little tensor memory that S, dP and dQ take turns in one region."""
        return not self.is_wide and self.key_width > WIDEST

    @property
    def registers(self) -> Registers:
        return Registers(64, 128, 160) if self.is_wide else Registers(48, 128, 168)

    @classmethod
    def choose(cls, head_dim: int, value_dim: int) -> PairConfig:
        key_width, value_width = (max(tile_width(dim), WIDEST) for dim in (head_dim, value_dim))
        if key_width == value_width == WIDEST:
            return cls(TILE, WIDEST, WIDEST, _LEAST_SLABS, staging_stages=1, metadata_stages=2)
        if (key_width, value_width) == _SERIAL_WIDTHS:
            return cls(TILE, *_SERIAL_WIDTHS, slab_stages=2, staging_stages=1, metadata_stages=2)
        resident = 2 * key_width + value_width
        slabs, spare = divmod(_PANELS - _SCORE_PANELS - resident // PANEL_COLUMNS, SLAB_PANELS)
        staging = min(2, slabs - _LEAST_SLABS)
        return cls(ROWS, key_width, value_width, slabs - staging, staging, 1 + spare)
