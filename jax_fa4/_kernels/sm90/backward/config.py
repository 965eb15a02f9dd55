"""Tile shapes of the Hopper backward. The host plans with them, so this does not import the DSL."""

from __future__ import annotations

from dataclasses import dataclass, replace

from jax_fa4._core.tiles import PANEL_COLUMNS, tile_width
from jax_fa4._kernels.common.narrow import NARROWEST, narrow_width

# dQ's float32 accumulator is stored in groups of this many queries rather than in whole tiles, so
# that a short sequence takes little more scratch memory than it has rows.
DQ_ROW_GROUP = 8
DQ_WARP_COLUMNS = 16  # dQ is computed transposed, so a warp holds this many columns of a panel
SLICE_COLUMNS = 256  # of dK and of dV: for 64 keys, they fill half the register file


@dataclass(frozen=True)
class BackwardConfig:
    """Two consumer warpgroups hold a tile's dK and dV in registers.

    Up to widths of 192 and 128, each takes 64 of the tile's 128 keys. Above that, dK and dV of 64
    keys fill the registers of both. Up to 256, one then takes dK and the other dV (`sm90.dkv`).
    Above 256, a launch computes a slice of the gradients' columns, and each takes half of it.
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
    computes_dq: bool = True  # or it is for `sm90.dkv`, and `sm90.dq` does
    query_stages: int = 2
    # Panels of K and of V that stay in registers, which spares shared memory's bandwidth.
    held_panels: int = 0
    shifts: bool = False  # as `sm90.head_shift`

    @property
    def subtracts_delta_late(self) -> bool:
        """Whether the threads do, once they have dP."""
        return self.drops or not self.computes_dq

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
    def frees_dout_early(self) -> bool:
        """Whether the next dO loads once dV is done. Only Q then has to wait for dK.

        That gains 1 to 3% where the loads are late, but loses 2% at widths of 80 and 96.
        """
        return not self.is_sliced and self.narrow_width not in (80, 96)

    @property
    def shares_keys(self) -> bool:
        """Whether both warpgroups work on the same 64 keys."""
        return self.is_sliced or not self.computes_dq

    @property
    def is_sliced(self) -> bool:
        return self.key_width > SLICE_COLUMNS

    @property
    def first_columns(self) -> tuple[int, ...]:
        """Of each launch's slice."""
        return tuple(range(0, self.key_width, SLICE_COLUMNS))

    @property
    def gradient_widths(self) -> tuple[int, int]:
        """The columns of dQ and dK, and of dV, that one launch computes."""
        return min(self.key_width, SLICE_COLUMNS), min(self.value_width, SLICE_COLUMNS)

    @property
    def keys(self) -> int:
        return 64 if self.shares_keys else 128

    def dq_block(self, warpgroup: int) -> tuple[int, int]:
        """The queries and columns of dQ that a warpgroup computes in an iteration.

        An MMA takes a whole panel. Of three, the first warpgroup takes two: if both took all of
        them for half the queries, they would read twice as much of K from shared memory.
        """
        panels = self.gradient_widths[0] // PANEL_COLUMNS
        if panels == 1:
            return self.queries // 2, PANEL_COLUMNS
        return self.queries, (panels + 1 - warpgroup) // 2 * PANEL_COLUMNS

    @property
    def dq_columns(self) -> int:
        """Those that one launch sums."""
        return min(self.narrow_width or self.key_width, SLICE_COLUMNS)

    def dq_warps(self, warpgroup: int) -> int:
        """How many of a warpgroup's hold such columns. In a narrow head, the others hold zeros."""
        first = warpgroup * PANEL_COLUMNS if self.key_width > PANEL_COLUMNS else 0
        return min(self.dq_columns - first, PANEL_COLUMNS) // DQ_WARP_COLUMNS

    @property
    def registers(self) -> tuple[int, int]:
        """Of each thread in the first four warps, and of each consumer thread."""
        return (40, 232) if self.is_sliced else (24, 240)

    def alternatives(self) -> dict[BackwardConfig, float]:
        """As `ForwardConfig.alternatives`."""
        if self.queries < 128:
            return {}
        return {replace(self, queries=96): 0.94, replace(self, queries=64): 0.83}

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
        if width == 192 and value_dim <= 128:
            # dK and dV take 160 registers, which leaves room for the scores of few queries.
            return cls(192, 128, queries=32, key_stages=2)
        if width > SLICE_COLUMNS:
            # K and V take 128 KB of shared memory, and two stages of these queries 64 KB.
            return cls(512, 512, queries=16, key_stages=1, narrow_width=width)
        widths = tile_width(head_dim), tile_width(value_dim)
        narrow = narrow_width(head_dim, value_dim)
        return cls(*widths, 64, 1, narrow_width=narrow, computes_dq=False)
