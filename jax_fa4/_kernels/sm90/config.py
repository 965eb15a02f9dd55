"""Tile shapes of the Hopper kernels. The host plans with them, so this does not import the DSL."""

from __future__ import annotations

from dataclasses import dataclass


def tile_width(head_dim: int) -> int:
    """TMA fills a head up to whole panels of 64 columns."""
    return -(-head_dim // 64) * 64


@dataclass(frozen=True)
class ForwardConfig:
    key_width: int
    value_width: int
    warpgroups: int  # each takes 64 queries
    keys: int  # in a block; at most 128, as a row's mask is one word
    query_stages: int
    key_stages: int = 2
    value_stages: int = 2

    @property
    def queries(self) -> int:
        return 64 * self.warpgroups

    @classmethod
    def choose(cls, head_dim: int, value_dim: int) -> ForwardConfig:
        """The largest tiles that fit shared memory and the register file."""
        widths = tile_width(head_dim), tile_width(value_dim)
        if max(widths) == 64:  # the softmax takes longer than the products: three share the cores
            return cls(*widths, warpgroups=3, keys=128, query_stages=2, key_stages=4, value_stages=4)
        if max(widths) == 128:
            return cls(*widths, warpgroups=2, keys=128, query_stages=2, value_stages=3)
        if max(widths) == 192:
            return cls(*widths, warpgroups=2, keys=96 if sum(widths) <= 320 else 80, query_stages=2)
        return cls(*widths, warpgroups=2, keys=80, query_stages=1)
