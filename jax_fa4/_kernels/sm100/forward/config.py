"""Tile shapes of the Blackwell forward. The host plans with them, so this needs no DSL."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from jax_fa4._core.tiles import tile_width
from jax_fa4._kernels.common.narrow import in_half_panels, narrow_width

TILE_ROWS = 128  # queries in one MMA: a row in each lane of tensor memory
SCALE_STAGES = 3
_TILE_BYTES = 224 * 1024  # of shared memory; barriers and the rows' factors take the rest


class Registers(NamedTuple):
    """Per thread of each role. Up to four warpgroups have 512 between them, and five have 480."""

    control: int
    correction: int
    softmax: int
    widening: int


@dataclass(frozen=True)
class ForwardConfig:
    has_fragments: ClassVar[bool] = False
    key_width: int
    value_width: int
    tiles: int  # of queries, which share each block of keys
    fp8: bool
    scales_by_key: bool  # whether an fp8 cache's scales vary within a sequence
    polynomial_period: int  # one pair of exponentials in so many avoids the MUFU; 0: none
    depth: int | None = None  # if S sums over only so many columns
    keys: int = 64  # in a block
    stages: int = 2  # of K, and of V
    output_stages: int = 1  # of one panel each

    @property
    def queries(self) -> int:
        return TILE_ROWS * self.tiles

    @property
    def is_wide(self) -> bool:
        """Such heads have small blocks, for each of which reading Q would cost the most."""
        return max(self.key_width, self.value_width) > 128

    @property
    def warpgroups(self) -> int:
        return 2 + self.tiles + self.fp8

    @property
    def registers(self) -> Registers:
        if self.warpgroups == 5:
            return Registers(88, 48, 144, 56) if self.is_wide else Registers(40, 48, 168, 56)
        if self.tiles == 1:
            return Registers(96, 96, 200, 96)
        return Registers(56, 56, 200, 0) if self.keys == 128 else Registers(80, 64, 184, 0)

    @property
    def scale_bytes(self) -> int:
        return self.scales_by_key * SCALE_STAGES * 2 * 4 * self.keys

    @property
    def fits(self) -> bool:
        elements = (
            self.queries * self.key_width
            + self.stages * self.keys * (self.key_width + self.value_width)
            + self.output_stages * TILE_ROWS * 64
        )
        return 2 * elements + self.scale_bytes <= _TILE_BYTES

    @classmethod
    def choose(
        cls,
        head_dim: int,
        value_dim: int,
        arch: str,
        *,
        fp8: bool,
        scales_by_key: bool,
        has_odd_pages: bool = False,
    ) -> ForwardConfig:
        """The largest block that fits twice, then more stages with what is left."""
        key_width, value_width = tile_width(head_dim), tile_width(value_dim)
        # Tensor memory holds two outputs of 128 columns beside S and P.
        tiles = 2 if value_width <= 128 and key_width <= 192 else 1
        # SM103's MUFU is twice as fast as SM100's, and keeps up with the tensor cores.
        period = 0 if arch == "sm_103a" else 8
        config = cls(key_width, value_width, tiles, fp8, scales_by_key, period)
        # The widening works on whole panels, and TMA writes to multiples of 128 bytes.
        if not (fp8 or has_odd_pages) and (depth := narrow_width(head_dim, value_dim)):
            width = in_half_panels(depth)
            config = replace(config, key_width=width, value_width=width, depth=depth)
        # A softmax thread holds a row of S, and per-key scales if any, so those limit the block, as
        # do the registers that fp8's fifth warpgroup takes. A warp widens 32 keys at a time.
        blocks = (64,) if scales_by_key else (96, 64) if fp8 else (128, 96, 80, 64)
        config = _first_that_fits(config, "keys", *blocks)
        config = _first_that_fits(config, "output_stages", 2, 1)
        return _first_that_fits(config, "stages", 4, 3, 2)


def _first_that_fits(config: ForwardConfig, field: str, *values: Any) -> ForwardConfig:
    candidates = (replace(config, **{field: value}) for value in values)
    return next(candidate for candidate in candidates if candidate.fits)
