"""Tile shapes of the Blackwell forward. The host plans with them, so this has no use for the DSL."""

from __future__ import annotations

from dataclasses import dataclass, replace

from jax_fa4._kernels.sm90.config import tile_width

TILE_ROWS = 128  # queries in one MMA: a row in each lane of tensor memory
SCALE_STAGES = 3
_TILE_BYTES = 225 * 1024  # of shared memory; barriers and the rows' factors take the rest


@dataclass(frozen=True)
class ForwardConfig:
    key_width: int
    value_width: int
    tiles: int  # of queries, which share each block of keys
    scales_by_key: bool  # an fp8 cache has scales that vary within a sequence
    polynomial_period: int  # one pair of exponentials in so many avoids the special unit; 0: none
    keys: int = 128  # in a block
    stages: int = 2  # of K, and of V
    output_stages: int = 1  # of one panel each

    @property
    def queries(self) -> int:
        return TILE_ROWS * self.tiles

    @property
    def fits(self) -> bool:
        elements = (
            self.queries * self.key_width
            + self.stages * self.keys * (self.key_width + self.value_width)
            + self.output_stages * TILE_ROWS * 64
        )
        return 2 * elements + self.scales_by_key * SCALE_STAGES * 8 * self.keys <= _TILE_BYTES

    @classmethod
    def choose(cls, head_dim: int, value_dim: int, arch: str, scales_by_key: bool) -> ForwardConfig:
        """The largest block that fits shared memory twice, then more stages with what is left."""
        key_width, value_width = tile_width(head_dim), tile_width(value_dim)
        # Tensor memory holds two outputs of 128 columns beside S and P.
        tiles = 2 if value_width <= 128 and key_width <= 192 else 1
        # SM103's special unit is twice as fast as SM100's, and keeps up with the tensor cores.
        config = cls(key_width, value_width, tiles, scales_by_key, 0 if arch == "sm_103a" else 8)
        for name, values in ("keys", (128, 96, 80, 64)), ("output_stages", (2, 1)), ("stages", (4, 3, 2)):
            config = next(c for value in values if (c := replace(config, **{name: value})).fits)
        return config
