"""Arithmetic on fragments that all of Hopper's backward kernels share."""

from __future__ import annotations

import math

from jax_fa4._kernels.common.score_hook import ScalarMath, ScoreHook
from jax_fa4._kernels.common.softmax import LOWEST
from jax_fa4._kernels.hardware.ptx import Fragment, Value


def times(fragment: Fragment, factors: Fragment | Value | None) -> Fragment:
    """`factors` is one for each entry, one for all, or None for 1."""
    return fragment if factors is None else ScalarMath().multiply(fragment, factors)


def masked_score(hook: ScoreHook) -> float:
    """What replaces a score that a mask hides.

    The softcap's derivative is computed from the masked scores, which saves keeping a second copy.
    P is 0 there and 0 * inf is NaN, so it is then finite.
    """
    return LOWEST if hook.inner is not None and hook.unit is None else -math.inf
