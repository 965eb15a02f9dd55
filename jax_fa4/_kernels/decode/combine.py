"""The kernel that joins each query's partial results, adds the sink, and writes all of the output.

A warp takes one query and head. It merges the pieces in the order of their keys, so the result
repeats bit for bit.
"""

from __future__ import annotations

from typing import NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, const_expr, cute

from jax_fa4._kernels import ptx
from jax_fa4._kernels.decode import split
from jax_fa4._kernels.decode.pieces import Line, Partials
from jax_fa4._kernels.ptx import Fragment, Value
from jax_fa4._kernels.softmax import LOWEST, finish_row

_WARPS = 4
_WIDTH = 4  # dims in one load of a thread
_AT_ONCE = 8  # pieces whose loads are in flight together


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
        return cls(*softmax, out)

    def join(self, other: _Sum, counts: Value) -> _Sum:
        maximum = ptx.maximum(self.maximum, other.maximum)
        mine = ptx.exp2(self.maximum - maximum)
        theirs = ptx.where(counts, ptx.exp2(other.maximum - maximum), 0.0)
        out = [a * mine + b * theirs for a, b in zip(self.out, other.out, strict=True)]
        return _Sum(maximum, self.total * mine + other.total * theirs, out)


def launch(
    stream: CUstream, line: Line, partials: Partials, results: Results, block_keys: int
) -> None:
    warps = line.units * line.unit_queries * results.lse.shape[1]
    attention_combine(line, partials, results, block_keys).launch(
        grid=(split.ceil_div(warps, _WARPS), 1, 1),
        block=(32 * _WARPS, 1, 1),
        stream=stream,
        use_pdl=True,  # it starts, and reads the plan, as the first workers finish
    )


@cute.kernel
def attention_combine(
    line: Line, partials: Partials, results: Results, block_keys: Constexpr
) -> None:
    rows, heads, value_dim = results.out.shape
    warp = cute.arch.block_idx()[0] * _WARPS + ptx.warp()
    head, query = warp % heads, warp // heads % line.unit_queries
    index = warp // heads // line.unit_queries
    if index < line.units:
        unit = line.unit(index)
        blocks = split.block_count(unit, block_keys)
        length = split.share_length(line.length(), line.shares)
        first_share, last_share = split.shares_of_unit(line.stops[index], blocks, length)
        cute.arch.griddepcontrol_wait()

        dim = ptx.where(query < unit.slot_rows, ptx.lane() * _WIDTH, value_dim)
        while dim < value_dim:
            joined = _Sum.empty()
            if (query < unit.rows) & (blocks > 0):
                joined = _Sum.load(partials, unit.row + query, head, dim)
                share = first_share + 1
                while share <= last_share:
                    place = rows + query, head, dim
                    joined = _join_several(joined, partials, line, place, share, last_share)
                    share += _AT_ONCE
            _write(results, joined, (unit.row + query, head, dim), query < unit.rows)
            dim += 32 * _WIDTH


def _join_several(
    joined: _Sum,
    partials: Partials,
    line: Line,
    place: tuple[Value, Value, Value],
    first_share: Value,
    last_share: Value,
) -> _Sum:
    """Past `last_share` it loads that one again, and gives it no weight."""
    first_row, head, dim = place
    shares = [first_share + i for i in range(_AT_ONCE)]
    rows = [
        split.spare_row(first_row, ptx.clamp(i, 0, last_share), line.unit_queries) for i in shares
    ]
    others = [_Sum.load(partials, row, head, dim) for row in rows]
    for share, other in zip(shares, others, strict=True):
        joined = joined.join(other, share <= last_share)
    return joined


@cute.jit
def _write(
    results: Results, joined: _Sum, place: tuple[Value, Value, Int32], is_real: Value
) -> None:
    row, head, dim = place
    sink = None if const_expr(results.sinks is None) else results.sinks[head]
    normaliser, lse, has_keys = finish_row(joined.maximum, joined.total, sink, is_real)
    out = [ptx.where(has_keys, x * normaliser, 0.0) for x in joined.out]
    ptx.store(
        "global", ptx.address_of(results.out, *place), ptx.pack(out, results.out.element_type)
    )
    if dim == 0:
        results.lse[row, head] = lse
