"""Heads narrower than their tiles. TMA fills the rest with zeros, which the MMAs can leave out."""

from __future__ import annotations

from jax_fa4._core.split_kv import ceil_div
from jax_fa4._core.tiles import tile_width

NARROWEST = 32
_WIDTHS = (NARROWEST, 48, 80, 96, 112, 160, 224)  # each is a compiled variant


def narrow_width(head_dim: int, value_dim: int) -> int | None:
    """The columns that the MMAs take, or None for whole tiles."""
    widest, tile = max(head_dim, value_dim), tile_width(min(head_dim, value_dim))
    return next((width for width in _WIDTHS if widest <= width < tile), None)


def in_half_panels(columns: int) -> int:
    """Rounded up to what a Blackwell tile can have."""
    return ceil_div(columns, NARROWEST) * NARROWEST
