"""The `softcap` argument."""

from __future__ import annotations

from jax_fa4._core.score_mod import Indices, Math, ScoreFunction, ScoreMod, Values

# Beyond these, `score / cap` may leave float32's range. A cap so large changes no float32 score
# below 2^52, and one so small leaves all probabilities equal.
_LEAST_CAP, _NO_CAP = 2.0**-64, 2.0**64


def capped_at(cap: float) -> ScoreMod | None:
    """`cap * tanh(score / cap)`, for a positive `cap`."""
    return None if cap >= _NO_CAP else ScoreMod(Tanh(), unit=max(cap, _LEAST_CAP))


class Tanh(ScoreFunction):
    def apply(self, math: Math, scores: Values, indices: Indices | None) -> Values:
        return math.tanh(scores)

    def pull_back(
        self, math: Math, cotangents: Values, results: Values, indices: Indices | None
    ) -> Values:
        # Not `cotangents * (1 - results ** 2)`: the assembler would compute every second factor
        # ahead of the cotangents, and run out of registers.
        product = math.multiply(cotangents, results)
        return math.multiply_add(product, math.negate(results), cotangents)
