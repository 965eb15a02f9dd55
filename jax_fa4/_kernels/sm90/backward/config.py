"""Tile shapes of the Hopper backward. The host plans with them, so this does not import the DSL."""

from __future__ import annotations

from dataclasses import dataclass

from jax_fa4._core.tiles import tile_width
from jax_fa4._kernels.sm90.narrow import NARROWEST, narrow_width

# dQ's float32 accumulator is stored in groups of this many queries rather than in whole tiles, so
# that a short sequence takes little more scratch memory than it has rows.
DQ_ROW_GROUP = 8


@dataclass(frozen=True)
class BackwardConfig:
    """Two consumer warpgroups hold a tile's dK and dV in registers.

    Up to a width of 128, each takes 64 of the tile's 128 keys. Above that, dK and dV of 64 keys
    fill the registers of both. Then each takes half the columns, and both compute all of S and dP.
    """

    key_width: int  # the head dim, padded
    value_width: int
    queries: int  # in a block
    key_stages: int
    # Whether the MMAs of S and dP also apply lse and delta (see `column_vectors`). If not, the
    # threads read both from shared memory.
    adds_statistics: bool = False
    narrow_width: int | None = None  # if the MMAs take only this much of a tile
    drops: bool = False  # dropout comes between dP and delta

    @property
    def adds_delta(self) -> bool:
        return self.adds_statistics and not self.drops

    @property
    def ds_before_dv(self) -> bool:
        """Whether the second warpgroup computes and publishes dS before it issues dV.

        Both warpgroups' dQ waits for that dS. As measured, this order pays at head dim 64.
        """
        return self.key_width == 64

    @property
    def splits_columns(self) -> bool:
        return self.key_width > 128

    @property
    def keys(self) -> int:
        return 64 if self.splits_columns else 128

    @property
    def dq_block(self) -> tuple[int, int]:
        """The queries and columns of dQ that one warpgroup computes in an iteration."""
        if self.key_width == 64:
            return self.queries // 2, 64
        return self.queries, self.key_width // 2

    @classmethod
    def choose(cls, head_dim: int, value_dim: int, is_heavy: bool = False) -> BackwardConfig:
        width = max(tile_width(head_dim), tile_width(value_dim))
        if width <= 128:
            # At 128, a block of 80 queries would spill registers, as would keeping all of V there.
            narrow = narrow_width(head_dim, value_dim)
            has_registers = narrow == NARROWEST or (width == 64 and not is_heavy)
            return cls(
                width, width, 128 if has_registers else 64, key_stages=2, narrow_width=narrow
            )
        if value_dim <= 128:
            return cls(256, 128, queries=64, key_stages=1)
        return cls(256, 256, queries=48, key_stages=1)
