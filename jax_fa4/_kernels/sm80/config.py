"""Tile shapes of the `sm80` kernels. The host plans with them, so this does not import the DSL."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from jax_fa4._core.tiles import RECORD_WORDS

SQUARE = 16  # a warp's matrices are made of squares of this size
BACKWARD_WARPS = 8
RECORD_BYTES = 4 * RECORD_WORDS
LEAST_SPLIT_KEYS = 256  # in decode. Fewer would not repay the write and the merge of their partial
LINE_BYTES = 128  # of shared memory: each bank once
_ROW_PADDING = 16  # bytes. Eight rows then start in different banks
_SYSTEM_BYTES = 1024  # of an SM's shared memory, for each CTA on it
_ACCUMULATORS = 192  # of a thread's 255 registers
_SPLIT_REGISTERS = 32  # for the high and low bits of float32 operands
_FACTOR_REGISTERS = 8  # in the backward, for what widened fp8 K and V still lack
_MOST_OUTPUT_COLUMNS = 256
_BACKWARD_SHAPES = (128, 128), (128, 64), (64, 64), (64, 32), (32, 32), (32, 16), (16, 16)


class Device(NamedTuple):
    shared_bytes: int  # the most that one CTA may have
    converts_fp8: bool  # whether it has an instruction for that


_SMALL, _LARGE, _LARGEST = 99 << 10, 163 << 10, 227 << 10
DEVICES = {
    "sm_80": Device(_LARGE, converts_fp8=False),
    "sm_86": Device(_SMALL, converts_fp8=False),
    "sm_87": Device(_LARGE, converts_fp8=False),
    "sm_89": Device(_SMALL, converts_fp8=True),
    "sm_110": Device(_LARGE, converts_fp8=True),
    "sm_120": Device(_SMALL, converts_fp8=True),
    "sm_121": Device(_SMALL, converts_fp8=True),
    **dict.fromkeys(("sm_90a", "sm_100a", "sm_103a"), Device(_LARGEST, converts_fp8=True)),
}


def row_stride(columns: int, itemsize: int) -> int:
    """Of a matrix in shared memory, in bytes. Rows of whole lines are swizzled, and not padded."""
    size = columns * itemsize
    return size + _ROW_PADDING if size % LINE_BYTES else size


def padded_width(head_dim: int) -> int:
    """Few values, as each is a compiled variant."""
    return 96 if 64 < head_dim <= 96 else -(-head_dim // 64) * 64


class Traits(NamedTuple):
    """What the tiles of a call depend on."""

    head_dim: int
    value_dim: int
    itemsize: int  # of q
    kv_itemsize: int
    tf32_products: int  # in float32, for each product of two matrices: 1 or 3
    is_heavy: bool  # whether mods need registers of their own


@dataclass(frozen=True)
class ForwardConfig:
    """Each warp has its own rows of Q and O, and all share the blocks of K and V."""

    has_fragments: ClassVar[bool] = True
    key_width: int
    value_width: int  # a wider V takes a launch for each slice of its columns
    warps: int
    warp_rows: int
    keys: int  # in a block
    tf32_products: int
    converts_fp8: bool
    shared_bytes: int
    holds_queries: bool = False  # in registers, which spares shared memory's bandwidth
    is_invariant: bool = False  # whether a row must have the same bits beside any other rows

    @property
    def queries(self) -> int:
        return self.warps * self.warp_rows

    @classmethod
    def choose(cls, traits: Traits, device: Device) -> ForwardConfig:
        """The largest tiles of which an SM holds eight warps, or else the largest that fit."""
        # With 32 rows, a warp uses each fragment of K and V twice.
        shapes = [(4, 32, 64), (4, 32, 32)] if _is_light(traits) else []
        shapes += [(warps, 16, keys) for keys in (64, 32) for warps in (4, 8)]
        shapes += [(warps, 16, 16) for warps in (8, 4, 2, 1) if warps < 8 or traits.itemsize == 4]
        configs = [cls._of(traits, device, *shape) for shape in shapes]
        configs = [x for x in configs if x._fits(traits, device)]
        return next((x for x in configs if x.warps * x.ctas_per_sm(device) >= 8), configs[0])

    @classmethod
    def for_decode(cls, traits: Traits, device: Device, rows: int) -> ForwardConfig:
        """With the fewest warps that hold `rows`, if they fit. An SM then runs many such CTAs."""
        most_warps = _warps_for(rows)
        key_bytes = padded_width(traits.head_dim) * traits.kv_itemsize
        most_keys = 64 if key_bytes <= 128 * most_warps else 32
        configs = (
            cls._of(traits, device, warps, SQUARE, keys)
            for warps in (4, 2, 1)
            for keys in (64, 32, 16)
            if warps <= most_warps and keys <= most_keys
        )
        return next(x for x in configs if x._fits(traits, device))

    @classmethod
    def for_equal_bits(cls, traits: Traits, device: Device, rows: int) -> ForwardConfig:
        """As `for_decode`, but the blocks, which order a row's sums, do not depend on `rows`."""
        keys, most_warps = cls.for_decode(traits, device, 1).keys, _warps_for(rows)
        shapes = [(warps, SQUARE, keys) for warps in (4, 2, 1) if warps <= most_warps]
        configs = (cls._of(traits, device, *shape) for shape in shapes)
        return replace(next(x for x in configs if x._fits(traits, device)), is_invariant=True)

    def ctas_per_sm(self, device: Device) -> int:
        """As far as shared memory allows."""
        return (device.shared_bytes + _SYSTEM_BYTES) // (self.shared_bytes + _SYSTEM_BYTES)

    @classmethod
    def _of(
        cls, traits: Traits, device: Device, warps: int, warp_rows: int, keys: int
    ) -> ForwardConfig:
        widths = _widths(traits, slices=-(-traits.value_dim // _MOST_OUTPUT_COLUMNS))
        size = warps * warp_rows * row_stride(widths[0], traits.itemsize)
        size += keys * sum(row_stride(width, traits.kv_itemsize) for width in widths)
        converts_fp8 = device.converts_fp8 and traits.kv_itemsize == 1
        config = cls(*widths, warps, warp_rows, keys, traits.tf32_products, converts_fp8, size)
        return replace(config, holds_queries=_is_light(traits) and max(widths) == 64)

    def _fits(self, traits: Traits, device: Device) -> bool:
        scores = self.keys if _is_light(traits) else 3 * self.keys
        registers = self.warp_rows * (self.value_width + scores) // 32
        registers += _SPLIT_REGISTERS * (traits.tf32_products == 3)
        return registers <= _ACCUMULATORS and self.shared_bytes <= device.shared_bytes


@dataclass(frozen=True)
class BackwardConfig:
    """The warps divide each of the five products among themselves, as `WarpGrid` says."""

    key_width: int
    value_width: int  # a wider V takes a pass for each slice of its columns
    keys: int  # in a tile
    queries: int  # in a block
    tf32_products: int
    stages: int  # of Q and dO
    shared_bytes: int

    @classmethod
    def choose(cls, traits: Traits, device: Device) -> BackwardConfig:
        """The most keys that fit, since each tile of keys adds to all of dQ."""
        choices = itertools.product((1, 2, 3), _BACKWARD_SHAPES, (2, 1))
        for slices, (keys, queries), stages in choices:
            widths = _widths(traits, slices)
            row_bytes = sum(row_stride(x, traits.itemsize) for x in widths)
            scores = keys * queries * (2 if _is_light(traits) else 4)
            floats = keys * sum(widths) + max(scores, queries * widths[0])
            size = keys * (row_bytes + 2 * row_stride(queries, traits.itemsize))
            size += stages * queries * (row_bytes + 16)  # with their statistics and intervals
            size += RECORD_BYTES + 32
            registers = floats // (32 * BACKWARD_WARPS)
            registers += _FACTOR_REGISTERS * (traits.kv_itemsize == 1)
            if registers <= _ACCUMULATORS and size <= device.shared_bytes:
                return cls(*widths, keys, queries, traits.tf32_products, stages, size)
        raise ValueError(f"no tile of the sm80 backward fits {device}, for {traits}")


class WarpGrid(NamedTuple):
    """How the backward's warps divide a matrix. Where it is small, the last warps get nothing."""

    rows: int  # of one warp's part
    columns: int
    down: int  # parts
    across: int

    @classmethod
    def of(cls, rows: int, columns: int) -> WarpGrid:
        """The most warps, and then the squarest parts, which load the fewest traits."""
        counts = range(1, BACKWARD_WARPS + 1)
        grids = [
            cls(rows // down, columns // across, down, across)
            for down in counts
            for across in counts
            if down * across <= BACKWARD_WARPS
            and not (rows % (down * SQUARE) or columns % (across * SQUARE))
        ]
        return min(grids, key=lambda x: (-x.warps, x.rows + x.columns, x.rows))

    @property
    def warps(self) -> int:
        return self.down * self.across


def _widths(traits: Traits, slices: int) -> tuple[int, int]:
    """Of K, and of a slice of V."""
    return padded_width(traits.head_dim), padded_width(-(-traits.value_dim // slices))


def _warps_for(rows: int) -> int:
    return 1 if rows <= SQUARE else 2 if rows <= 2 * SQUARE else 4


def _is_light(traits: Traits) -> bool:
    return traits.itemsize == traits.kv_itemsize == 2 and not traits.is_heavy
