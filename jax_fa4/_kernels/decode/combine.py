"""The kernel that joins each query's partial results, adds the sink, and writes all of the output.

A *team* of warps takes one query and head, and 128 of its dims. With many queries each has few
pieces, and a team is one warp. With few, each may have hundreds, and a team is the whole CTA. The
order of the sums is fixed, so the result repeats bit for bit.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute

from jax_fa4._core import split_kv
from jax_fa4._kernels.common.softmax import LOWEST, finish_row
from jax_fa4._kernels.decode.splits import Line, Partials
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory

_WARPS = 8
_WIDTH = 4  # dims in one load of a thread
_AT_ONCE = 8  # pieces whose loads a thread has in flight together
_SUM_BYTES = 32  # of shared memory, for one thread's `_Sum`


class Results(NamedTuple):
    out: cute.Tensor
    lse: cute.Tensor
    sinks: cute.Tensor | None


class _Sum(NamedTuple):
    """A result over some of the keys, as `Partials` describes it."""

    maximum: Value
    total: Value
    out: Fragment

    @classmethod
    def empty(cls) -> _Sum:
        return cls(Float32(LOWEST), Float32(0.0), [Float32(0.0)] * _WIDTH)

    @classmethod
    def load(cls, partials: Partials, row: Value, head: Value, dim: Value) -> _Sum:
        softmax = ptx.load("global", ptx.address_of(partials.softmax, row, head), Float32, 2)
        out = ptx.load("global", ptx.address_of(partials.out, row, head, dim), Float32, _WIDTH)
        return cls(softmax[0], softmax[1], out)

    @classmethod
    def take(cls, address: Value) -> _Sum:
        maximum, total = ptx.load("shared", address + 4 * _WIDTH, Float32, 2)
        return cls(maximum, total, ptx.load("shared", address, Float32, _WIDTH))

    def put(self, address: Value) -> None:
        ptx.store("shared", address, self.out)
        ptx.store("shared", address + 4 * _WIDTH, [self.maximum, self.total])


def _join(parts: list[_Sum], count: Value) -> _Sum:
    """Of the first `count` parts. Any others must repeat one of those."""
    maximum = functools.reduce(ptx.maximum, (part.maximum for part in parts))
    weights = [ptx.exp2(part.maximum - maximum) for part in parts]
    weights = [ptx.where(Int32(i) < count, weight, 0.0) for i, weight in enumerate(weights)]
    total, *out = (
        sum(x * weight for x, weight in zip(values, weights, strict=True))
        for values in zip(*((part.total, *part.out) for part in parts), strict=True)
    )
    return _Sum(maximum, total, out)


def launch(
    stream: CUstream, line: Line, partials: Partials, results: Results, block_keys: int
) -> None:
    _, heads, value_dim = results.out.shape
    teams = line.units * line.unit_queries * heads
    team_size = ptx.where(line.shares > _AT_ONCE * line.units, _WARPS, 1)
    attention_combine(line, partials, results, team_size, block_keys).launch(
        grid=(
            split_kv.ceil_div(teams, _WARPS // team_size),
            split_kv.ceil_div(value_dim, 32 * _WIDTH),
            1,
        ),
        block=(32 * _WARPS, 1, 1),
        smem=32 * _WARPS * _SUM_BYTES,
        stream=stream,
        use_pdl=True,  # it starts, and reads the plan, as the first workers finish
    )


@cute.kernel
def attention_combine(
    line: Line, partials: Partials, results: Results, team_size: Int32, block_keys: Constexpr
) -> None:
    rows, heads, value_dim = results.out.shape
    block, part, _ = cute.arch.block_idx()
    is_alone = team_size == 1
    team = ptx.where(is_alone, block * _WARPS + ptx.warp(), block)
    member = ptx.where(is_alone, 0, ptx.warp())
    head, query = team % heads, team // heads % line.unit_queries
    index = team // heads // line.unit_queries
    dim = (32 * part + ptx.lane()) * _WIDTH
    if index < line.units:
        unit = line.unit(index)
        blocks = split_kv.block_count(unit, block_keys)
        length = split_kv.share_length(line.length(), line.shares)
        first_share, last_share = split_kv.shares_of_unit(line.stops[index], blocks, length)
        cute.arch.griddepcontrol_wait()

        joined = _Sum.empty()
        if (query < unit.rows) & (blocks > 0) & (dim < value_dim):
            if member == 0:
                joined = _Sum.load(partials, unit.row + query, head, dim)
            share = first_share + 1 + member * _AT_ONCE
            while share <= last_share:
                more = _load_several(partials, line, (rows + query, head, dim), share, last_share)
                joined = _join([joined, *more], last_share - share + 2)
                share += team_size * _AT_ONCE
        if team_size > 1:
            joined = _join_warps(joined)
        if (query < unit.slot_rows) & (dim < value_dim) & (member == 0):
            _write(results, joined, (unit.row + query, head, dim), query < unit.rows)


def _load_several(
    partials: Partials, line: Line, place: tuple[Value, Value, Value], first: Value, last: Value
) -> list[_Sum]:
    """The pieces in the shares from `first` on. Past `last` it loads that one again."""
    first_row, head, dim = place
    shares = [ptx.clamp(first + i, 0, last) for i in range(_AT_ONCE)]
    rows = [split_kv.spare_row(first_row, share, line.unit_queries) for share in shares]
    return [_Sum.load(partials, row, head, dim) for row in rows]


def _join_warps(mine: _Sum) -> _Sum:
    first = SharedMemory.of_kernel().base + ptx.lane() * _SUM_BYTES
    mine.put(first + ptx.warp() * (32 * _SUM_BYTES))
    cute.arch.sync_threads()
    return _join([_Sum.take(first + warp * 32 * _SUM_BYTES) for warp in range(_WARPS)], _WARPS)


def _sink(results: Results, head: Value) -> Value | None:
    return None if results.sinks is None else results.sinks[head]


@cute.jit
def _write(
    results: Results, joined: _Sum, place: tuple[Value, Value, Int32], is_real: Value
) -> None:
    row, head, dim = place
    sink = _sink(results, head)
    normaliser, lse, has_keys = finish_row(joined.maximum, joined.total, sink, is_real)
    out = [ptx.where(has_keys, x * normaliser, 0.0) for x in joined.out]
    words = ptx.pack(out, results.out.element_type)
    ptx.store("global", ptx.address_of(results.out, *place), words)
    if dim == 0:
        results.lse[row, head] = lse
