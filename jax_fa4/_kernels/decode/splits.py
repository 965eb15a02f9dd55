"""A worker's walk through its share of the line, piece by piece. `split` explains the terms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Int32, cute

from jax_fa4._core import split_kv
from jax_fa4._core.tiles import KeyBlocks, QueryTile
from jax_fa4._kernels.common.scheduler import read_tile
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Value

_WARP_SIZE = 32


class Line(NamedTuple):
    """The units, and where their key blocks lie on the line."""

    table: cute.Tensor
    intervals: cute.Tensor  # [units, queries in a unit, 2]
    stops: cute.Tensor  # [units]: the end of each one's stretch
    shares: Int32

    @property
    def units(self) -> Int32:
        return self.stops.shape[0]

    @property
    def unit_queries(self) -> Int32:
        return self.intervals.shape[1]

    def length(self) -> Int32:
        return self.stops[self.units - 1]

    def unit(self, index: Value) -> QueryTile:
        return read_tile("global.nc", ptx.address_of(self.table, index), QueryTile)


class Partials(NamedTuple):
    """What each piece leaves for the combine kernel, by the rows of `split_kv.spare_row` and head.

    The maximum and the total stay apart: as one float32 lse, they would misweigh pieces with large
    scores by more than float16's rounding.
    """

    out: cute.Tensor  # [rows, heads, value dim]: the sum of 2 ** (logit - maximum) * value
    softmax: cute.Tensor  # [rows, heads, 2]: the maximum, and the sum of 2 ** (logit - maximum)


class Piece(NamedTuple):
    index: Value  # of its unit
    unit: QueryTile
    start: Value  # its keys, counted from the start of the sequence
    end: Value
    stop: Value  # where the unit ends on the line

    @property
    def exists(self) -> Value:
        return self.start < self.end

    @property
    def opens_unit(self) -> Value:
        return self.start == self.unit.start


@dataclass(frozen=True)
class Share:
    """A worker's part of the line. Every role walks it alike, so their trip counts agree."""

    line: Line
    index: Value
    begin: Value
    end: Value
    block_keys: int

    @classmethod
    def of(cls, line: Line, index: Value, block_keys: int) -> Share:
        line_length = line.length()
        length = split_kv.share_length(line_length, line.shares)
        end = ptx.clamp((index + 1) * length, 0, line_length)
        return cls(line, index, index * length, end, block_keys)

    def key_blocks(self, piece: Piece) -> KeyBlocks:
        return KeyBlocks(piece.unit, self.block_keys, piece.start, piece.end)

    def first(self) -> Piece:
        return self._piece_from(self.begin)

    def after(self, piece: Piece) -> Piece:
        return self._piece_from(piece.stop)

    def _piece_from(self, place: Value) -> Piece:
        index = _unit_at(self.line, place)
        unit, stop = self.line.unit(index), self.line.stops[index]
        blocks = split_kv.block_count(unit, self.block_keys)
        first, last = (ptx.clamp(x - (stop - blocks), 0, blocks) for x in (place, self.end))
        start, end = (unit.start + block * self.block_keys for block in (first, last))
        return Piece(index, unit, start, end, stop)


@cute.jit
def _unit_at(line: Line, place: Value) -> Int32:
    """The first unit that stops after `place`, or the last. A warp tries 32 candidates at once."""
    last = line.units - 1
    found, candidates = Int32(0), line.units
    while candidates > 1:
        candidates = split_kv.ceil_div(candidates, _WARP_SIZE)
        mine = ptx.clamp(found + (ptx.lane() + 1) * candidates - 1, 0, last)
        passed = cute.arch.vote_ballot_sync(line.stops[mine] <= place)
        found += cute.arch.popc(passed) * candidates
    return ptx.clamp(found, 0, last)
