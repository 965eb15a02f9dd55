"""The one place in each kernel where `Q K'` becomes logits: the scale, the softcap and the mods."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from cutlass import Float32, Int32

from jax_fa4._core.expression import Expression, in_order, leaf, rewrite, substitute
from jax_fa4._core.mods import KEY, ORIGINS, OWN_HEAD, POSITION, SCORE, SLOT, Mods
from jax_fa4._kernels.common.array_access import Array, take_arrays
from jax_fa4._kernels.common.bits import Bits
from jax_fa4._kernels.common.emitter import Emitter
from jax_fa4._kernels.common.softmax import LOG2_E
from jax_fa4._kernels.common.terms import Term, Terms, indices
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value
from jax_fa4._kernels.hardware.static import Static

CORNER_BYTES = 16
_QK, _UNIT = leaf("qk", "float32"), leaf("unit", "float32")


class Corner(NamedTuple):
    """Where a block's first score lies in the batch."""

    slot: Value
    head: Value
    position: Value
    key: Value

    def send(self, address: Value) -> None:
        """Leaves it in shared memory, for roles that do not read the query tile."""
        ptx.elected("st.shared.v4.b32 [$0], {$1, $2, $3, $4};", address, *self)

    @classmethod
    def receive(cls, address: Value) -> Corner:
        return cls(*ptx.load("shared", address, Int32, 4))


class Place:
    """Where some of a thread's scores lie, and what has been emitted for them so far."""

    def __init__(self, emitter: Emitter, leaves: Mapping[Expression, Terms]) -> None:
        self.emitter, self.leaves = emitter, leaves

    def part(self, first: int, count: int) -> Place:
        return self.given({x: y[first:][:count] for x, y in self.leaves.items() if len(y) > 1})

    def given(self, leaves: Mapping[Expression, Terms]) -> Place:
        return Place(self.emitter, {**self.leaves, **leaves})

    def evaluate(self, root: Expression) -> Fragment:
        return self.emitter.values(root, self.leaves)

    def start_loads(self, root: Expression) -> None:
        """Those of `root` whose index needs neither a score nor another load."""
        for x in in_order([root]):
            is_direct = all(y.op != "load" or y.detail == ORIGINS for y in in_order(x.inputs))
            if x.op == "load" and is_direct and "score" not in x.leaves:
                self.emitter.start_load(x, self.leaves)

    def words(self, root: Expression) -> Fragment:
        """A bool expression as bits. The scores must lie along one index."""
        return Bits(self.emitter, self.leaves).words(root)


class Factors(NamedTuple):
    """What multiplies `dP - delta` to give each gradient: P, times a derivative."""

    ds: Fragment
    learned: list[Fragment]  # for each of the mods' partials


class ScoreHook(NamedTuple):
    """A base-2 logit is `outer * apply(qk)`.

    The softmax applies `outer` itself, in the FMA that subtracts the row's maximum or lse. Under a
    score function it is 1. That subtraction is then exact, even beside a bias of -1e9.
    """

    outer: Value  # positive
    inner: Value | None  # with a softcap, `qk` is first replaced by `tanh(inner * qk)`
    unit: Value | None  # a score function gets `unit * qk`
    given_mods: Static[Mods | None]
    arrays: tuple[Array, ...]  # that the mods read

    @classmethod
    def take_from(cls, given: dict[str, Value]) -> ScoreHook:
        """Removes the hook's arguments from those of a launch. "scale" stays."""
        given_mods = Static(given.pop("mods"))
        mods = given_mods.value or Mods()
        arrays = take_arrays(given, mods.arrays, "layouts")
        unit, inner = given["scale"], None
        if "softcap" in given:
            unit = given.pop("softcap")
            inner = given["scale"] / unit
        if mods.score is None:
            return cls(unit * LOG2_E, inner, None, given_mods, arrays)
        return cls(Float32(1.0), inner, unit, given_mods, arrays)

    @property
    def mods(self) -> Mods:
        return self.given_mods.value or Mods()

    @property
    def has_mods(self) -> bool:
        return self.given_mods.value is not None

    @property
    def logits_per_qk(self) -> Value:
        """Unless there is a softcap, or a score function that is not additive."""
        return self.outer if self.unit is None else self.unit * LOG2_E

    def times(self, factor: Value) -> ScoreHook:
        """The hook for a `qk` that has yet to be multiplied by `factor`.

        If the scores are masked before `outer` is applied, it must be positive, to keep -inf.
        """
        name = next(x for x in ("inner", "unit", "outer") if getattr(self, x) is not None)
        return self._replace(**{name: getattr(self, name) * factor})

    def place(self, slot: Value, heads: Terms, positions: Terms, keys: Terms) -> Place:
        emitter = Emitter(dict(zip(self.mods.arrays, self.arrays, strict=True)))
        return Place(
            emitter, {SLOT: indices(slot), OWN_HEAD: heads, POSITION: positions, KEY: keys}
        )

    def apply(self, math: ScalarMath, qk: Fragment, place: Place | None) -> Fragment:
        """The scores that `outer` multiplies."""
        if self.mods.score is None:
            return self._capped(math, qk)
        return self.modified(math, qk, place, LOG2_E)

    def modified(
        self, math: ScalarMath, qk: Fragment, place: Place | None, factor: float
    ) -> Fragment:
        """What the score function returns, times `factor`."""
        assert self.mods.score is not None
        score = _times(_of_qk(self.mods.score), factor)
        if not math.fuses:
            score = rewrite(score, _unfused)
        return self._with_qk(place, self._capped(math, qk)).evaluate(score)

    def pull_back(
        self, math: ScalarMath, p: Fragment, qk: Fragment, scores: Fragment, place: Place | None
    ) -> Factors:
        """`scores` are what `apply` gave. Where they are masked, any finite number will do."""
        ds, learned = p, []
        if self.mods.derivative is not None:
            scores = self._capped(math, qk)
            place = self._with_qk(place, scores)
            ds = _weighted(p, self.mods.derivative, place)
            learned = [_weighted(p, x.derivative, place) for x in self.mods.partials]
        if self.inner is not None:
            # Not `ds * (1 - scores ** 2)`: the assembler would compute every second factor ahead
            # of P, and run out of registers.
            ds = math.multiply_add(math.multiply(ds, scores), [-x for x in scores], ds)
        return Factors(ds, learned)

    def dropped(self, p: Fragment, place: Place | None) -> Fragment:
        """P after dropout. The kernel divides its result by `mods.kept_share`."""
        if self.mods.kept is None:
            return p
        assert place is not None
        return [ptx.where(*x, 0.0) for x in zip(place.evaluate(self.mods.kept), p, strict=True)]

    def after_dropout(self, factor: Value) -> Value:
        return factor if self.mods.kept is None else factor * (1 / self.mods.kept_share)

    def _capped(self, math: ScalarMath, qk: Fragment) -> Fragment:
        return qk if self.inner is None else [ptx.tanh(x) for x in math.multiply(qk, self.inner)]

    def _with_qk(self, place: Place | None, qk: Fragment) -> Place:
        assert place is not None
        return place.given({_QK: [Term(x) for x in qk], _UNIT: [Term(self.unit)]})


def _of_qk(x: Expression) -> Expression:
    return substitute(x, {SCORE: _QK * _UNIT})


def _times(x: Expression, factor: float) -> Expression:
    """`x * factor`, with the factor moved to where it multiplies the fewest distinct values."""
    if x.op in ("add", "sub"):
        a, b = (_times(y, factor) for y in x.inputs)
        rest, product = sorted((a, b if x.op == "add" else -b), key=_variety)
        if product.op != "mul":
            return rest + product
        # Left to itself, the assembler may fuse the other product, which has fewer values.
        return Expression("fma", x.dtype, (*product.inputs, rest))
    if x.op == "mul":
        steadier, other = sorted(x.inputs, key=_variety)
        return _times(steadier, factor) * other
    return x * factor


def _unfused(x: Expression) -> Expression:
    is_sum = x.op in ("add", "sub") and x.dtype == "float32"
    return Expression(f"unfused_{x.op}", x.dtype, x.inputs) if is_sum else x


@functools.cache
def _variety(x: Expression) -> int:
    return 3 * ("qk" in x.leaves) + len(x.leaves & {"position", "key"})


def _weighted(p: Fragment, derivative: Expression, place: Place) -> Fragment:
    """Where P is 0, as at a masked score, the derivative may be NaN."""
    if derivative.op == "const":
        return p if derivative.value == 1 else [x * derivative.value for x in p]
    pairs = zip(p, place.evaluate(_of_qk(derivative)), strict=True)
    return [ptx.where(x == 0.0, 0.0, x * slope) for x, slope in pairs]


class ScalarMath:
    """Arithmetic on a thread's registers. An operand after the first may be one value for all."""

    def __init__(self, fuses: bool = True) -> None:
        self.fuses = fuses  # whether the assembler may fuse a score function's products and sums

    def multiply(self, a: Fragment, b: Fragment | Value) -> Fragment:
        return [x * y for x, y in zip(*_broadcast(a, b), strict=True)]

    def multiply_add(self, a: Fragment, b: Fragment | Value, c: Fragment | Value) -> Fragment:
        return [ptx.fma(*terms) for terms in zip(*_broadcast(a, b, c), strict=True)]


def _broadcast(*operands: Fragment | Value) -> list[Fragment]:
    """The operands, with each single value repeated to the length of the lists."""
    (length,) = {len(x) for x in operands if isinstance(x, list)}
    return [x if isinstance(x, list) else [x] * length for x in operands]
