"""All that modifies a call's scores, beyond its softcap and each query's interval of keys.

A bias, a dense mask, positions, id pairs, dropout and the user's functions all become expressions,
so no backend knows which of them it is running.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jax_fa4._core.expression import Expression, arrays_of, in_order, leaf

SCORE = leaf("score", "float32")
# Where a score lies in one device's `Batch`: its slot, its head in q, and its query and key from
# the start of the slot. These are the only indices that a backend provides.
SLOT, OWN_HEAD, POSITION, KEY = map(leaf, ("slot", "own_head", "position", "key"))
# Where it lies in the user's whole call, and its rows in the flat q and k. `localize` derives them.
BATCH, HEAD, QUERY, WHOLE_KEY = map(leaf, ("batch", "head", "query", "whole_key"))
ROW, KEY_ROW = map(leaf, ("row", "key_row"))

ORIGINS = "origins"  # the array that it derives them from, which has a row for each slot
LARGEST_INDEX = 2**28  # no slot has more queries or keys, and no origin is further from 0
# Below this a score or a sink stands for -inf, as `finfo.min` does. In base 2 it would overflow.
LOWEST_SCORE = -(2.0**127)
# Beyond this, lse has lost the logarithm of its sum, so P cannot be recomputed and the row has no
# gradient. That is a row whose keys all carry a bias such as -1e9.
LARGEST_LSE = 2.0**24


def period_of(x: Expression) -> int | None:
    """The constant `m`, if `x` is the remainder by it of an int32 that is not negative."""
    by = x.inputs[1].value if x.op in ("rem", "and") and x.dtype == "int32" else None
    if by is None or not 0 < by < LARGEST_INDEX:
        return None
    return by if x.op == "rem" else None if by & by + 1 else by + 1


@dataclasses.dataclass(frozen=True)
class Opaque:
    """The function of a "call". It takes the named arrays, then the call's first inputs.

    The call's last inputs say which mapped element of each array that is.
    """

    function: Callable[..., Any]
    arrays: tuple[str, ...]
    reason: str  # why it has no expression


class Partial(NamedTuple):
    """The derivative of the new score by one element that it reads."""

    element: Expression  # a load
    derivative: Expression


@dataclasses.dataclass(frozen=True)
class Mods:
    score: Expression | None = None  # the new score, from SCORE
    derivative: Expression | None = None  # of that by SCORE, unless the function is opaque
    partials: tuple[Partial, ...] = ()
    visible: Expression | None = None
    kept: Expression | None = None  # by dropout
    kept_share: float = 1.0
    learned: tuple[str, ...] = ()  # in a backward pass, the arrays whose gradients are wanted

    @property
    def expressions(self) -> list[Expression]:
        roots = self.score, self.derivative, self.visible, self.kept
        return [x for x in roots if x is not None] + [x for pair in self.partials for x in pair]

    @property
    def arrays(self) -> list[str]:
        return arrays_of(*self.expressions)

    def reads(self, index: Expression) -> bool:
        return any(index.leaves <= x.leaves for x in self.expressions)

    @property
    def obstacle(self) -> str | None:
        """Why only JAX can evaluate them, or None."""
        return next((x.detail.reason for x in in_order(self.expressions) if x.op == "call"), None)

    @property
    def is_additive(self) -> bool:
        """Whether the new score is the old one plus a term that does not depend on it."""
        score = self.score or SCORE
        while score.op in ("add", "sub"):
            first, second = score.inputs
            if "score" in second.leaves and (score.op == "sub" or "score" in first.leaves):
                return False
            score = second if "score" in second.leaves else first
        return score is SCORE

    @property
    def mask_varies_by_head(self) -> bool:
        return self.visible is not None and "own_head" in self.visible.leaves

    def map(self, function: Callable[[Expression], Expression]) -> Mods:
        """With `function` applied to every expression."""
        names = ("score", "derivative", "visible", "kept")
        roots: dict[str, Any] = {x: getattr(self, x) and function(getattr(self, x)) for x in names}
        partials = tuple(Partial(*map(function, pair)) for pair in self.partials)
        return dataclasses.replace(self, partials=partials, **roots)

    def learning(self, arrays: Iterable[str]) -> Mods:
        """For a backward pass that returns the gradients of these, if the score reads them."""
        read = arrays_of(self.score or SCORE, *(x.element for x in self.partials))
        learned = tuple(sorted(set(arrays) & set(read)))
        partials = tuple(x for x in self.partials if x.element.detail in learned)
        return dataclasses.replace(self, partials=partials, learned=learned)

    def forward(self) -> Mods:
        """Less what only a backward pass needs."""
        return dataclasses.replace(self.learning(()), derivative=None)
