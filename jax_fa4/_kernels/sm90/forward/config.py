"""Tile shapes of the Hopper forward. The host plans with them, so this does not import the DSL."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from jax_fa4._core.tiles import tile_width
from jax_fa4._kernels.common.narrow import NARROWEST, narrow_width

_MOST_OUTPUT_COLUMNS = 256  # in a warpgroup's registers, and in one MMA
_TILE_ELEMENTS = 112 * 1024  # of 16 bits in shared memory, which leaves 3 KB for the rest
_FRAGMENT_REGISTERS, _PANEL_REGISTERS, _MOST_HELD_PANELS = 208, 16, 3  # of a consumer thread
# What a third warpgroup gains in a narrow head of two panels, where the softmax sets the pace.
_THIRD_WARPGROUP = {80: 1.18, 96: 1.10, 112: 1.04}


class Registers(NamedTuple):
    """Per thread, by role. An SM has 64K, so the CTA's warpgroups add up to 512 at most."""

    producer: int
    consumer: int
    widening: int = 0


@dataclass(frozen=True)
class ForwardConfig:
    has_fragments: ClassVar[bool] = True
    key_width: int  # the head dim, padded to whole panels
    value_width: int  # a wider V takes a launch for each slice of its columns
    warpgroups: int  # consumers, each of which takes 64 queries
    keys: int  # in a block; at most 128, as a thread's mask for its quarter of a row is 32 bits
    query_stages: int
    key_stages: int = 2
    value_stages: int = 2
    # How many of a thread's entries of P it computes while the previous block's P V still runs.
    early_probabilities: int = 0
    widens: bool = False  # the cache is fp8
    scales_by_key: bool = False  # its scales differ between the keys of one sequence
    # Panels of Q that stay in registers, which spares shared memory's bandwidth.
    held_panels: int = 0
    # Of those, how many have one place in shared memory for both stages of Q. The next tile's are
    # in registers by the time that this tile's output is staged there.
    common_panels: int = 0
    narrow_width: int | None = None  # if the MMAs take only this much of a tile
    # Whether O goes from registers to global memory, so that the next Q can load meanwhile.
    stores_directly: bool = False
    ctas: int = 1  # that share a work tile (`pairs`)
    shifts: bool = False  # as `sm90.head_shift`

    @property
    def cta_queries(self) -> int:
        return 64 * self.warpgroups

    @property
    def queries(self) -> int:
        return self.ctas * self.cta_queries

    @property
    def is_wide(self) -> bool:
        return self.key_width > 256

    @property
    def takes_turns(self) -> bool:
        """Whether they run in ping-pong. Four would all wait for the one whose bias is late."""
        return self.warpgroups < 4

    @property
    def registers(self) -> Registers:
        if self.is_wide:  # few keys leave the consumers room, and the others need it
            return Registers(24, 216, widening=56) if self.widens else Registers(40, 232)
        if self.widens:
            return Registers(producer=24, consumer=224, widening=40)
        return {2: Registers(24, 240), 3: Registers(32, 160), 4: Registers(32, 112)}[
            self.warpgroups
        ]

    def for_fp8(self, scales_by_key: bool) -> ForwardConfig:
        """The config for an fp8 cache, which adds a warpgroup that widens K and V.

        That leaves registers for only two consumer warpgroups, with 224 a thread instead of 240.
        So they compute less of P early.
        """
        config = replace(self, warpgroups=2, widens=True, scales_by_key=scales_by_key)
        config = replace(config, narrow_width=None)
        if self.key_width == self.value_width == 128 and not scales_by_key:
            return replace(config, early_probabilities=24, held_panels=1)
        return replace(config, early_probabilities=min(self.early_probabilities, 16))

    def for_heavy_softmax(self, queries: int | None) -> list[ForwardConfig]:
        """The configs for a score function or dropout, which need registers of their own.

        `queries` are those of a dense row. In the narrowest heads the softmax is nearly all the
        work, and four warpgroups hide more of its latency.
        """
        small, large = replace(self, warpgroups=2), replace(self, warpgroups=4, keys=64)
        if self.narrow_width != NARROWEST:
            return [small]
        fills_tiles = queries is not None and -queries % large.queries <= queries // 8
        return [large, small] if fills_tiles else [small, large]

    def holding_queries(self, accumulated: int) -> ForwardConfig:
        """With panels of a wide Q in the registers that `accumulated` floats a row leave spare."""
        spare = _FRAGMENT_REGISTERS - accumulated // 2
        panels = min(spare // _PANEL_REGISTERS, _MOST_HELD_PANELS)
        return replace(self, held_panels=panels) if self.key_width >= 256 else self

    def for_plain_softmax(self) -> ForwardConfig:
        """The config without a softcap or mods, whose registers can hold some of a wide Q."""
        if not self.key_width == self.value_width == 256:
            return self.holding_queries(self.value_width + 2 * self.keys)
        # With half of it held, a second stage fits, and one work tile can overlap the next.
        return replace(self, query_stages=2, held_panels=2, common_panels=2, stores_directly=False)

    def alternatives(self, is_aligned: bool) -> dict[ForwardConfig, float]:
        """Tiles that may suit some lengths better, with their scores a second over these tiles'.

        The figures are from an H200. TMA is slow on a head that is no multiple of 32 bytes, which
        `is_aligned` denies, unless it `shifts`. That favours tiles with more queries for each key.
        """
        loads_fast = is_aligned or self.shifts
        if self.warpgroups == 3:
            rates = {replace(self, keys=96): 0.97, replace(self, warpgroups=2): 0.85}
            if self.narrow_width == NARROWEST:
                rates[replace(self, warpgroups=4, keys=64)] = 0.94
            return rates
        if self.narrow_width in _THIRD_WARPGROUP:
            taller = replace(self, warpgroups=3, keys=96, value_stages=2, early_probabilities=0)
            return {taller: _THIRD_WARPGROUP[self.narrow_width if loads_fast else 80]}
        if not loads_fast and self.key_width > 128:  # narrow MMAs wait longest for their loads
            return {replace(self, ctas=2): 1.12 if self.narrow_width else 1.05}
        return {}

    @classmethod
    def choose(cls, head_dim: int, value_dim: int) -> ForwardConfig:
        """The largest tiles that fit shared memory and the register file."""
        slices = -(-value_dim // _MOST_OUTPUT_COLUMNS)
        whole = cls._for_tiles(tile_width(head_dim), tile_width(-(-value_dim // slices)))
        return replace(whole, narrow_width=narrow_width(head_dim, value_dim))

    @classmethod
    def for_dq(cls, head_dim: int, value_dim: int) -> ForwardConfig:
        """The tiles of `sm90.dq`, whose shared memory holds dO beside Q."""
        widths = tile_width(head_dim), tile_width(value_dim)
        keys = (_TILE_ELEMENTS - 128 * sum(widths)) // (2 * sum(widths)) // 16 * 16
        keys = min(keys, 64 if widths[0] == 256 else 96)  # what dQ leaves of the registers
        narrow = narrow_width(head_dim, value_dim)
        return cls(
            *widths,
            warpgroups=2,
            keys=keys,
            query_stages=1,
            stores_directly=True,
            narrow_width=narrow,
        )

    @classmethod
    def _for_tiles(cls, key_width: int, value_width: int) -> ForwardConfig:
        widths = key_width, value_width
        if max(widths) == 64:
            # Here a block's softmax takes longer than its MMAs, so two warpgroups in ping-pong
            # would leave the tensor cores idle. A third fills the gap.
            return cls(
                *widths, warpgroups=3, keys=128, query_stages=2, key_stages=4, value_stages=4
            )
        if max(widths) == 128:
            return cls(
                *widths,
                warpgroups=2,
                keys=128,
                query_stages=2,
                value_stages=3,
                early_probabilities=32,
            )
        if max(widths) == 192:
            return cls(*widths, warpgroups=2, keys=96 if sum(widths) <= 320 else 80, query_stages=2)
        # Q comes first, and two stages of K and V take what it leaves.
        keys = (_TILE_ELEMENTS - 128 * max(widths)) // (2 * sum(widths)) // 16 * 16
        # Blocks of 64 keys end on a causal tile's diagonal, and leave registers for some of Q.
        return cls(*widths, warpgroups=2, keys=min(keys, 64), query_stages=1, stores_directly=True)
