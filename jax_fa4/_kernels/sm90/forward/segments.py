"""Prompts under `batch_invariant`: the forward kernel, with the decode kernel's very arithmetic.

`decode.segments` says what that is. Each segment of a tile's keys becomes a work tile of its own,
and one CTA takes them in order. Between them, a thread carries its fold in global memory.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, cute

from jax_fa4._core.split_kv import FORWARD_SEGMENT_KEYS, segment_start
from jax_fa4._core.tiles import QueryTile, Schedule
from jax_fa4._kernels.common.forward_arguments import Arguments
from jax_fa4._kernels.common.scheduler import Scheduler
from jax_fa4._kernels.common.softmax import LOWEST, RowResult, finish_row
from jax_fa4._kernels.decode import segments
from jax_fa4._kernels.decode.segments import Fold
from jax_fa4._kernels.decode.softmax import LARGEST_LEAD
from jax_fa4._kernels.decode.storage import WARPS
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Fragment, Value, Variable
from jax_fa4._kernels.sm90.forward.consumer import Consumer, TileState
from jax_fa4._kernels.sm90.forward.softmax import (
    Probabilities,
    RowSoftmax,
    Scores,
    across_lanes,
    row_maximum,
)

_VECTOR = 4  # floats in one load or store
_SLOT_ROWS, _START, _END = (
    len(Schedule._fields) + QueryTile._fields.index(x) for x in ("slot_rows", "start", "end")
)


@cute.jit
def serve(scheduler: Scheduler, arguments: Arguments) -> None:
    """As `Scheduler.serve`. Only a tile's last segment has rows to write."""
    table, heads, lane = arguments.table, arguments.lse.shape[1], ptx.lane()
    producer, parity = scheduler.pipeline.producer(), Int32(0)
    index, head, word = scheduler.look_up(table, scheduler.next_number(arguments.counter), heads)
    while index >= 0:
        start, tile_end = (cute.arch.shuffle_sync(word, x) for x in (_START, _END))
        end = ptx.clamp(segment_start(start + 1, FORWARD_SEGMENT_KEYS), 0, tile_end)
        own = ptx.where((lane == _SLOT_ROWS) & (end < tile_end), 0, word)
        scheduler.publish(producer, index, head, ptx.where(lane == _END, end, own))
        scheduler.await_request(parity)
        parity, word = parity ^ 1, ptx.where(lane == _START, end, word)
        if end == tile_end:
            number = scheduler.next_number(arguments.counter)
            index, head, word = scheduler.look_up(table, number, heads)
    scheduler.publish(producer, index, head, word)


class _Probabilities(Probabilities):
    @property
    def are_out_of_range(self) -> Value:
        """True wherever a reference must rise, even if the lane's other row is NaN."""
        return cute.arch.vote_any_sync(~(self.lane_sum <= 2.0 ** (LARGEST_LEAD - 0.5)))


class _Softmax(RowSoftmax):
    """A row has a total for each warp of the decode kernel, which takes every fourth 16 keys."""

    @classmethod
    def empty(cls) -> _Softmax:
        return cls([Float32(LOWEST)] * 2, [Float32(0.0)] * (2 * WARPS))

    def probabilities(self, scores: Scores) -> Probabilities:
        values, sums = super().probabilities(scores).values, []
        for row in wgmma.split_rows(values):
            squares = [
                (row[i] + row[i + 2]) + (row[i + 1] + row[i + 3]) for i in range(0, len(row), 4)
            ]
            sums += [reduce(add, squares[warp::WARPS]) for warp in range(WARPS)]
        return _Probabilities(values, sums)

    def raised_to(self, scores: Scores) -> tuple[RowSoftmax, list[Value]]:
        assert scores.scales is not None
        tops = map(row_maximum, wgmma.split_rows(scores.values))
        maxima = list(map(segments.next_reference, self.maxima, tops, scores.scales))
        factors = list(map(segments.rescaling, self.maxima, maxima))
        totals = [segments.multiply(x, factors[i // WARPS]) for i, x in enumerate(self.totals)]
        return _Softmax(maxima, totals), factors


class _Folded(NamedTuple):
    """The softmax of a thread's rows over whole segments. Each of a row's lanes has its total."""

    maxima: Fragment
    totals: Fragment

    def finish(self, sink: Value | None, is_real: list[Value]) -> list[RowResult]:
        return [
            finish_row(top, total, sink, real)
            for top, total, real in zip(*self, is_real, strict=True)
        ]


@dataclass(frozen=True)
class SegmentConsumer(Consumer):
    carries: Variable = field(default_factory=lambda: Variable(Boolean))

    softmax_kind = _Softmax

    def epilogue(self, current: TileState, softmax: RowSoftmax, out: Fragment) -> None:
        earlier = self.read_carried([LOWEST] * 2 + [0.0] * (2 + len(out)))
        by_warp = [across_lanes(add, x) for x in softmax.totals]
        totals = reduce(add, by_warp[:WARPS]), reduce(add, by_warp[WARPS:])
        folds = list(map(Fold.of, earlier[:2], softmax.maxima))
        folded = _Folded(
            [x.maximum for x in folds], list(map(Fold.join, folds, earlier[2:4], totals))
        )
        pairs = enumerate(zip(earlier[4:], out, strict=True))
        out = [folds[wgmma.row_of(i)].join(*pair) for i, pair in pairs]
        self.carries.set(current.work.tile.slot_rows == 0)
        self.write_carried(folded.maxima + folded.totals + out)
        # The combine kernel also turns -0 into 0.
        super().epilogue(current, folded, [segments.add(x, 0.0) for x in out])

    def read_carried(self, otherwise: Fragment) -> Fragment:
        values: Fragment = []
        for address, vector in self._vectors(otherwise):
            text = f"@$5 ld.global.cg.v4.f32 {ptx.operands(0, _VECTOR)}, [$4];"
            values += ptx.asm(text, address, self.carries.get(), updated=vector)
        return values

    def write_carried(self, values: Fragment) -> None:
        for address, vector in self._vectors(values):
            text = f"@$1 st.global.cg.v4.f32 [$0], {ptx.operands(2, _VECTOR)};"
            ptx.asm(text, address, self.carries.get(), *vector)

    def _vectors(self, values: Fragment) -> list[tuple[Value, Fragment]]:
        threads = self.storage.config.warpgroups * wgmma.THREADS
        mine = _VECTOR * (32 * self.warp + ptx.lane())
        first = ptx.address_of(self.arguments.carried, cute.arch.block_idx()[0], mine)
        return [
            (first + 4 * threads * i, values[i : i + _VECTOR])
            for i in range(0, len(values), _VECTOR)
        ]
