"""Tile shapes of the Blackwell backward. The host plans with them, so this does not use the DSL."""

from __future__ import annotations

from dataclasses import dataclass

from jax_fa4._core.tiles import tile_width

TILE = 128  # keys in a work item, and queries in a step
# Per thread, in four warpgroups that start with 128 each. The drain keeps those.
CONTROL_REGISTERS, ELEMENTWISE_REGISTERS = 48, 168


@dataclass(frozen=True)
class BackwardConfig:
    width: int  # of Q, K and V alike: K and V swap buffers
    query_stages: int
    cotangent_stages: int
    result_stages: int  # of 16 KB each

    @classmethod
    def choose(cls, head_dim: int, value_dim: int) -> BackwardConfig:
        if tile_width(max(head_dim, value_dim)) == 64:
            return cls(64, query_stages=3, cotangent_stages=2, result_stages=4)
        return cls(128, query_stages=2, cotangent_stages=1, result_stages=2)
