"""The one place in each kernel where `Q K'` becomes logits: the scale, and any score function."""

from __future__ import annotations

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32

from jax_fa4._core.score_mod import Indices, Math, ScoreFunction
from jax_fa4._core.tiles import QueryTile
from jax_fa4._kernels.common.softmax import LOG2_E
from jax_fa4._kernels.hardware import ptx
from jax_fa4._kernels.hardware.ptx import Fragment, Value

CORNER_BYTES = 4 * len(Indices._fields)


class ScoreHook(NamedTuple):
    """A base-2 logit is `outer * function(inner * qk)` or, with no function, `outer * qk`.

    The softmax applies `outer` itself, in the FMA that subtracts the row's maximum or lse.
    """

    outer: Value  # positive
    inner: Value | None
    function: ScoreFunction | None
    # If the function reads indices, int32 [sequences, 4]: what `corner` adds to the kernel's own.
    origins: cute.Tensor | None

    @classmethod
    def take_from(cls, given: dict[str, Value]) -> ScoreHook:
        """Removes the score function's arguments from those of a launch. "scale" stays."""
        scale, function, origins = given["scale"], given.pop("score_function"), given.pop("origins")
        if function is None:
            return cls(scale * LOG2_E, None, None, None)
        unit = given.pop("score_unit")
        return cls(unit * LOG2_E, scale / unit, function, origins)

    def times(self, factor: Value) -> ScoreHook:
        """The hook for a `qk` that has yet to be multiplied by `factor`.

        If the scores are masked before `outer` is applied, it must be positive, to keep -inf.
        """
        if self.inner is None:
            return self._replace(outer=self.outer * factor)
        return self._replace(inner=self.inner * factor)

    @property
    def reads_indices(self) -> bool:
        return self.origins is not None

    def corner(self, tile: QueryTile, head: Value, first_key: Value = 0) -> Indices | None:
        """The user's indices of the score of `tile`'s first query with `first_key`.

        None unless the score function reads indices.
        """
        if self.origins is None:
            return None
        origin = Indices(
            *ptx.load("global.nc", ptx.address_of(self.origins, tile.sequence), Int32, 4)
        )
        return Indices(
            origin.batch, origin.head + head, origin.query + tile.row, origin.key + first_key
        )

    def apply(self, math: Math, qk: Fragment, indices: Indices | None) -> Fragment:
        """The scores that `outer` multiplies."""
        if self.function is None:
            return qk
        return self.function.apply(math, math.multiply(qk, self.inner), indices)

    def pull_back(
        self, math: Math, p: Fragment, scores: Fragment, indices: Indices | None
    ) -> Fragment:
        """What multiplies `dP - delta` to give dS: P, times the function's derivative."""
        return p if self.function is None else self.function.pull_back(math, p, scores, indices)


def spread(
    corner: Indices, queries: Fragment | Value, keys: Fragment | Value, heads: Fragment | Value = 0
) -> Indices:
    """The indices of a thread's scores, which lie at these offsets from `corner`."""
    offsets = _broadcast(0, heads, queries, keys)
    return Indices(*([first + x for x in row] for first, row in zip(corner, offsets, strict=True)))


def send_corner(address: Value, corner: Indices | None) -> None:
    """Leaves `corner` in shared memory, for roles that do not read the query tile."""
    if corner is not None:
        ptx.elected("st.shared.v4.b32 [$0], {$1, $2, $3, $4};", address, *corner)


def receive_corner(address: Value) -> Indices:
    return Indices(*ptx.load("shared", address, Int32, 4))


class ScalarMath:
    """`Math` on a thread's registers, one instruction for each element."""

    def add(self, a: Fragment, b: Fragment | Value) -> Fragment:
        return [x + y for x, y in zip(*_broadcast(a, b), strict=True)]

    def multiply(self, a: Fragment, b: Fragment | Value) -> Fragment:
        return [x * y for x, y in zip(*_broadcast(a, b), strict=True)]

    def multiply_add(self, a: Fragment, b: Fragment | Value, c: Fragment | Value) -> Fragment:
        return [ptx.fma(*terms) for terms in zip(*_broadcast(a, b, c), strict=True)]

    def negate(self, a: Fragment) -> Fragment:
        return [-x for x in a]

    def tanh(self, a: Fragment) -> Fragment:
        return [ptx.tanh(x) for x in a]

    def to_float(self, integers: Fragment) -> Fragment:
        return [Float32(x) for x in integers]


def _broadcast(*operands: Fragment | Value) -> list[Fragment]:
    """The operands, with each single value repeated to the length of the lists."""
    (length,) = {len(x) for x in operands if isinstance(x, list)}
    return [x if isinstance(x, list) else [x] * length for x in operands]
