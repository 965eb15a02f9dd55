"""Tile shapes of the Hopper kernels. The host plans with them, so this does not import the DSL."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from jax_fa4._core.tiles import tile_width

# The sums of dQ are kept in strips of this many queries, so a partial tile takes only what it has.
STRIP_QUERIES = 8


class Registers(NamedTuple):
    """Per thread, by role. Over the CTA's warpgroups they add up to 512 at most."""

    moving: int
    products: int
    widening: int = 0


@dataclass(frozen=True)
class ForwardConfig:
    key_width: int
    value_width: int
    warpgroups: int  # each takes 64 queries
    keys: int  # in a block; at most 128, as a row's mask is one word
    query_stages: int
    key_stages: int = 2
    value_stages: int = 2
    early_weights: int = 0  # of a thread's, taken while the previous block's P V runs
    widens: bool = False  # the cache is fp8
    scales_by_key: bool = False
    held_panels: int = 0  # of Q, kept in registers to spare shared memory's bandwidth

    @property
    def queries(self) -> int:
        return 64 * self.warpgroups

    @property
    def registers(self) -> Registers:
        if self.widens:
            return Registers(moving=24, products=224, widening=40)
        return Registers(24, 240) if self.warpgroups == 2 else Registers(32, 160)

    def for_fp8(self, scales_by_key: bool) -> ForwardConfig:
        """A warpgroup that widens takes the place, or the registers, of some of the products."""
        keys = 64 if self.value_width == 256 else self.keys
        config = replace(self, warpgroups=2, keys=keys, widens=True, scales_by_key=scales_by_key)
        if self.key_width == self.value_width == 128 and not scales_by_key:
            return replace(config, early_weights=24, held_panels=1)
        return replace(config, early_weights=min(self.early_weights, 16))

    @classmethod
    def choose(cls, head_dim: int, value_dim: int) -> ForwardConfig:
        """The largest tiles that fit shared memory and the register file."""
        widths = tile_width(head_dim), tile_width(value_dim)
        if max(widths) == 64:  # the softmax takes longer than the products: three share the cores
            return cls(
                *widths, warpgroups=3, keys=128, query_stages=2, key_stages=4, value_stages=4
            )
        if max(widths) == 128:
            return cls(
                *widths, warpgroups=2, keys=128, query_stages=2, value_stages=3, early_weights=32
            )
        if max(widths) == 192:
            return cls(*widths, warpgroups=2, keys=96 if sum(widths) <= 320 else 80, query_stages=2)
        return cls(*widths, warpgroups=2, keys=80, query_stages=1)


@dataclass(frozen=True)
class BackwardConfig:
    """Two warpgroups hold a tile's dK and dV.

    Up to a width of 128 each takes 64 of the keys. Wider, 64 keys' gradients fill the registers of
    both: each takes half the columns, and both compute the same S and dP.
    """

    key_width: int
    value_width: int
    queries: int  # in a step
    key_stages: int
    adds_statistics: bool = False  # the tensor cores take lse from S, and dP from delta

    @property
    def hurries_ds(self) -> bool:
        """Whether the second warpgroup shares dS before it starts dV. Measured: it pays at 64."""
        return self.key_width == 64

    @property
    def splits_columns(self) -> bool:
        return self.key_width > 128

    @property
    def keys(self) -> int:
        return 64 if self.splits_columns else 128

    @property
    def dq_block(self) -> tuple[int, int]:
        """The queries and columns of a step's dQ that one warpgroup computes."""
        if self.key_width == 64:
            return self.queries // 2, 64
        return self.queries, self.key_width // 2

    @classmethod
    def choose(cls, head_dim: int, value_dim: int) -> BackwardConfig:
        width = max(tile_width(head_dim), tile_width(value_dim))
        if width <= 128:
            return cls(width, width, queries=128 if width == 64 else 64, key_stages=2)
        if value_dim <= 128:
            return cls(256, 128, queries=64, key_stages=1)
        return cls(256, 256, queries=48, key_stages=1)
