"""Adds a block's contribution to the gradients of the arrays that a score function reads.

Each score has one term for each element that it read. Terms for the same element are first summed
within the thread and the warp, as far as the index shows them to be the same: along queries, along
keys, or along diagonals. What is left is added atomically.

Float additions in no fixed order would not repeat. So with `deterministic=True` the kernel runs
twice: first to find each element's largest term, then to add the terms as integers on that scale.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from jax_fa4._core.expression import Expression, in_order
from jax_fa4._core.fixed_point import LARGEST_WORD, LEAST_EXPONENT, TOP_EXPONENT
from jax_fa4._core.mods import KEY, POSITION, Mods
from jax_fa4._kernels.common.array_access import Access, Array, take_arrays
from jax_fa4._kernels.common.score_hook import Place
from jax_fa4._kernels.common.terms import Term
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value


class Lanes(NamedTuple):
    """How a warp holds scores: lane `l` is `l >> query_bits` keys and twice the rest queries on."""

    query_bits: int

    @property
    def keys(self) -> int:
        return 32 >> self.query_bits

    def distances(self, index: Expression) -> list[int]:
        """Between lanes that differ in that index alone."""
        bits = range(self.query_bits) if index is POSITION else range(self.query_bits, 5)
        return [1 << bit for bit in bits]


class Accumulators(NamedTuple):
    # For each learned array: float32 [copies, *its shape], or as `fixed_point` has it.
    arrays: tuple[Array, ...]
    finds_scales: Value | None  # with fixed point, whether this is the first run

    @classmethod
    def take_from(cls, given: dict[str, Value], mods: Mods) -> Accumulators:
        arrays = take_arrays(given, [f"d{name}" for name in mods.learned], "sum_layouts")
        return cls(arrays, given.pop("finds_scales", None))

    def add(self, mods: Mods, place: Place, lanes: Lanes, terms: Sequence[Fragment]) -> None:
        """`terms` has a fragment for each of the mods' partials. A whole warp calls this."""
        for (element, _), values in zip(mods.partials, terms, strict=True):
            array, at = self.arrays[mods.learned.index(element.detail)], place
            unused = (x for x in (POSITION, KEY) if not x.leaves <= element.leaves)
            distances = [distance for x in unused for distance in lanes.distances(x)]
            if not distances and _follows_diagonals(element):
                at, values = _sum_diagonals(place, lanes, values)
            for access, totals in _by_access(array, at, element, values).items():
                for distance in distances:
                    totals = [x + cute.arch.shuffle_sync_bfly(x, distance) for x in totals]
                wanted = Boolean(True) if access.is_inside is None else access.is_inside
                if distances:
                    wanted &= ptx.lane() & sum(distances) == 0
                if self.finds_scales is None:
                    _add_floats(access, totals, wanted)
                else:
                    self._add_fixed_point(access.start, totals[0], wanted)

    def _add_fixed_point(self, address: Value, term: Value, wanted: Boolean) -> None:
        is_first, largest_at = self.finds_scales != 0, address + 4 * LARGEST_WORD
        size = term.bitcast(Int32) & 0x7FFFFFFF  # sizes compare as their bits do
        ptx.asm("@$2 red.relaxed.gpu.global.max.s32 [$0], $1;", largest_at, size, wanted & is_first)
        wanted &= ~is_first
        (largest,) = ptx.asm("@$2 ld.global.b32 $0, [$1];", largest_at, wanted, updated=[0])
        exponent = ptx.clamp(largest >> 23, LEAST_EXPONENT, 255)
        scale = (TOP_EXPONENT + 127 - exponent << 23).bitcast(Float32)
        text = "{ .reg .s64 n; cvt.rni.s64.f32 n, $1; @$2 red.relaxed.gpu.global.add.u64 [$0], n; }"
        ptx.asm(text, address, term * scale, wanted)


def _add_floats(access: Access, terms: Fragment, wanted: Boolean) -> None:
    vector, operands = (f".v{len(terms)}", ptx.operands(2, len(terms))) if terms[1:] else ("", "$2")
    text = f"@$1 red.relaxed.gpu.global.add{vector}.f32 [$0+{access.offset}], {operands};"
    ptx.asm(text, access.start, wanted, *terms)


def _by_access(
    array: Array, place: Place, element: Expression, values: Fragment
) -> dict[Access, Fragment]:
    """The sum of the thread's terms for each element, in this CTA's copy of the array."""
    copy = [Term(cute.arch.block_idx()[0] % array.tensor.shape[0])] * len(values)
    axes = [place.emitter.terms(index, place.leaves) for index in element.inputs]
    located = array.locate(place.emitter.registers, list(zip(copy, *axes, strict=True)))
    terms: dict[Access, list[Fragment]] = {}
    for (access, position), value in zip(located, values, strict=True):
        terms.setdefault(access, [[] for _ in range(access.count)])[position].append(value)
    return {
        access: [functools.reduce(operator.add, x) for x in run] for access, run in terms.items()
    }


def _follows_diagonals(element: Expression) -> bool:
    """Whether its index stays the same when the query and the key both advance by one."""
    steps: dict[Expression, int | None] = {POSITION: 1, KEY: 1}
    for x in in_order([element]):
        inputs = [steps[y] for y in x.inputs]
        known = [step for step in inputs if step is not None]
        if x.op in ("add", "sub", "neg") and x.dtype == "int32" and known == inputs:
            steps[x] = sum(known) if x.op == "add" else sum(known[:-1]) - known[-1]
        else:
            steps.setdefault(x, 0 if all(step == 0 for step in inputs) else None)
    return steps[element] == 0


def _sum_diagonals(place: Place, lanes: Lanes, values: Fragment) -> tuple[Place, Fragment]:
    """A few sums, each of one diagonal of the warp's scores, and a place on each diagonal.

    A score's diagonal, less that of the warp's first, is its lane's shift plus a constant. Among
    the lanes that share their queries, the nth collects the diagonals that are n modulo their
    number. Then those groups of lanes deal the sums out among themselves.
    """
    period, lane = lanes.keys, ptx.lane()
    own_key, own_query = lane >> lanes.query_bits, lane & (1 << lanes.query_bits) - 1
    shift = own_key - 2 * own_query
    positions, keys = (
        place.leaves[x] * (len(values) // len(place.leaves[x])) for x in (POSITION, KEY)
    )
    runs: dict[int, dict[int, Value]] = {}  # by the constant's remainder, and then its quotient
    for position, key, value in zip(positions, keys, values, strict=True):
        diagonal = int(key.offset - position.offset)
        run, step = runs.setdefault(-(-diagonal % period), {}), -(-diagonal // period)
        run[step] = run[step] + value if step in run else value

    sums: dict[int, Value] = {}
    for remainder, run in runs.items():
        assert remainder - 2 * (32 // period - 1) >= -period  # a lane falls back one step at most
        falls_back = shift + remainder < 0
        sender = (own_key + 2 * own_query - remainder & period - 1) << lanes.query_bits | own_query
        for step in sorted({*run, *(x - 1 for x in run)}):
            sent = ptx.where(falls_back, run.get(step + 1, 0.0), run.get(step, 0.0))
            received = cute.arch.shuffle_sync(sent, sender)
            sums[step] = sums[step] + received if step in sums else received

    first = min(sums)
    dealt = [sums.get(step, Float32(0.0)) for step in range(first, max(sums) + 1)]
    for distance in lanes.distances(POSITION):
        dealt += [Float32(0.0)] * (len(dealt) % 2)
        is_odd, pairs = lane & distance != 0, zip(dealt[::2], dealt[1::2], strict=True)
        dealt = [
            ptx.where(is_odd, odd, even)
            + cute.arch.shuffle_sync_bfly(ptx.where(is_odd, even, odd), distance)
            for even, odd in pairs
        ]
    key = keys[0].base - shift + own_key + period * (own_query + first)
    on_diagonals = [Term(key, 32 * i, is_index=True) for i in range(len(dealt))]
    return place.given({POSITION: [positions[0]._replace(offset=0)], KEY: on_diagonals}), dealt
