"""Tile shapes of the Blackwell backward. The host plans with them, so this does not use the DSL."""

from __future__ import annotations

from dataclasses import dataclass

from jax_fa4._core.tiles import tile_width
from jax_fa4._kernels.common.narrow import in_half_panels, narrow_width

TILE = 128  # keys in a work tile, and queries in a block
WIDEST = 128  # head dim. Tensor memory has no room for wider dK and dV: see `pair_backward`
# Per thread, in four warpgroups that start with 128 each. The drain warpgroup keeps its 128.
CONTROL_REGISTERS, ELEMENTWISE_REGISTERS = 48, 168


@dataclass(frozen=True)
class BackwardConfig:
    width: int  # of Q, K and V alike: K and V swap buffers
    depth: int  # the first columns, over which S and dP sum. The others are zero
    query_stages: int
    dout_stages: int
    staging_stages: int  # of the buffer through which dQ, dK and dV leave, 16 KB each

    @property
    def moves_k(self) -> bool:
        """Whether tensor memory has room for K, which spares shared memory a read in each block."""
        return self.width < WIDEST

    @classmethod
    def choose(cls, head_dim: int, value_dim: int) -> BackwardConfig:
        widest = max(head_dim, value_dim)
        depth = narrow_width(widest, widest) or tile_width(widest)
        if (width := in_half_panels(depth)) <= 64:
            return cls(width, depth, query_stages=3, dout_stages=2, staging_stages=4)
        return cls(width, depth, query_stages=2, dout_stages=1, staging_stages=2)
