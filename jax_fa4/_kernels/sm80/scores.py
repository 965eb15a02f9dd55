"""What both passes do alike to find their work, and to their scores."""

from __future__ import annotations

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from jax_fa4._core.expression import Expression
from jax_fa4._core.tiles import Schedule, locate
from jax_fa4._kernels.common.emitter import Emitter
from jax_fa4._kernels.common.score_hook import Place, ScalarMath, ScoreHook
from jax_fa4._kernels.common.softmax import LOG2_E
from jax_fa4._kernels.common.terms import Term, Terms
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Fragment, Value

# Below this, tanh is its series. Above, `1 - 2 / (exp(2 x) + 1)` no longer cancels.
_SMALL = 0.3
_TANH_SERIES = 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0  # of `tanh(x) / x`, in `x^2`


@cute.jit
def find_work(table: cute.Tensor, number: Value, heads: Value, descending: Constexpr) -> tuple:
    """The table row and head of that work tile. The row is -1 if there is none."""
    index, head = Int32(-1), Int32(0)
    schedule = Schedule(*ptx.load("global.nc", ptx.address_of(table, number // heads), Int32, 4))
    if schedule.tiles > 0:
        index, head = locate(number, schedule, heads, descending)
    return index, head


class _Float32Emitter(Emitter):
    def _plain(self, x: Expression, row: Sequence[Term]) -> Term:
        if x.op != "tanh":
            return super()._plain(x, row)
        return Term(self.registers.once(x, row, lambda: _tanh(self.registers.of(row[0], x.dtype))))


class Float32Hook(ScoreHook):
    """The hardware's tanh has 11 bits, too few for a softcap or a score function in float32."""

    def place(self, slot: Value, heads: Terms, positions: Terms, keys: Terms) -> Place:
        emitter = _Float32Emitter(dict(zip(self.mods.arrays, self.arrays, strict=True)))
        return Place(emitter, super().place(slot, heads, positions, keys).leaves)

    def _capped(self, math: ScalarMath, qk: Fragment) -> Fragment:
        return qk if self.inner is None else [_tanh(x) for x in math.multiply(qk, self.inner)]


def take_hook(given: dict[str, Value]) -> ScoreHook:
    return (Float32Hook if given["q"].element_type is Float32 else ScoreHook).take_from(given)


def _tanh(x: Value) -> Value:
    square, series = x * x, Float32(_TANH_SERIES[0])
    for coefficient in _TANH_SERIES[1:]:
        series = ptx.fma(series, square, coefficient)
    large = ptx.fma(ptx.reciprocal(ptx.exp2(x * (2 * LOG2_E)) + 1.0), -2.0, 1.0)
    return ptx.where(square < _SMALL**2, x * series, large)


def row_words(place: Place, flag: Expression, along: Expression) -> Fragment:
    """For each of a fragment's two rows, which lie `along` that index, a bit for each entry."""
    split = {x: wgmma.split_rows(terms) for x, terms in place.leaves.items() if len(terms) > 1}
    rows = [{x: y[i] if x is along else y[i][:1] for x, y in split.items()} for i in range(2)]
    return [place.given(row).words(flag)[0] for row in rows]


def stay_in_branch(not_negative: Value) -> None:
    """The assembler would turn a rare branch into predicates, and every block would pay for it."""
    ptx.complete(not_negative)


def where_each(flags: Fragment, values: Fragment, otherwise: float) -> Fragment:
    return [ptx.where(flag, x, otherwise) for flag, x in zip(flags, values, strict=True)]
