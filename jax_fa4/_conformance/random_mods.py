"""Random score and mask functions, drawn from the operations that compile.

Every float stays small and every jump depends on exact values, so float32 and float64 agree.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fa4._conformance.case import Call, Case, Draw, Function, Tier
from jax_fa4._conformance.recipe import Layout, Recipe
from jax_fa4._conformance.reference_scores import Indices, Scores, visible_by_mods
from jax_fa4._conformance.score_arrays import integers, table

# A grammar of Python expressions. {F}, {I} and {B} are a float, an int and a bool. {N} is a
# positive constant, and {E} an int without loads, which the sorting of blocks can bound closely.
_LEAVES = {
    "F": ("s", "s", "0.75", "x.w[h]", "x.u[k - q]", "x.u[{I}]", "x.t[{I}, {I}]"),
    "I": ("b", "h", "q", "k", "(q - k)", "x.i[b, q]", "x.j[k]"),
    "E": ("q", "k", "(q - k)", "(k - q + 40 * h)", "(k + 90 * b)"),
    "B": ("({E} < {E})", "({E} <= {N})", "(x.i[b, q] == x.j[k])", "(x.u[{I}] > 0.25)", "x.m[k]"),
    "N": ("2", "3", "7", "16", "50", "128", "200"),
}
_BRANCHES = {
    "F": (
        *("({F} + {F})", "({F} - {F})", "({F} * xp.tanh({F}))", "({F} / (2 + xp.cos({F})))"),
        *("(-{F})", "xp.abs({F})", "xp.maximum({F}, {F})", "xp.minimum({F}, 0.3)"),
        *("xp.clip({F}, -0.6, 0.9)", "xp.where({B}, {F}, {F})", "xp.sin({F})", "xp.arctan({F})"),
        *("xp.exp(-xp.abs({F}))", "xp.exp2(xp.sin({F}))", "xp.expm1(xp.tanh({F}))"),
        *("xp.log1p({F} ** 2)", "xp.log2(1 + xp.square({F}))", "xp.log(2 + xp.sin({F}))"),
        *("xp.sqrt(1 + {F} ** 2)", "((1 + xp.abs({F})) ** -0.5)", "xp.sinh(xp.cos({F}))"),
        *("(({I} % {N}).astype(float) / 128)", "{B}.astype(float)"),
        *("(xp.floor({I}.astype(float) / 4) % 3)", "xp.sign({I}).astype(float)"),
    ),
    "I": (
        *("({I} + {I})", "({I} - {I})", "(3 * {I})", "({I} * ({I} % 3))", "(-{I})", "xp.abs({I})"),
        *("({I} // {N})", "({I} // -{N})", "({I} % {N})", "({I} % -{N})", "xp.fmod({I}, {N})"),
        *("({I} // (1 + {I} % 5))", "({I} % (2 + h))", "xp.minimum({I}, {I})"),
        *("({I} & {I})", "({I} | {N})", "({I} ^ {I})", "(~{I})", "({I} >> 3)", "({I} << 1)"),
        *("xp.where({B}, {I}, {I})", "{B}.astype(int)", "({I}.astype(float) / 4).astype(int)"),
    ),
    "E": (
        *("({E} + {N})", "({E} - {E})", "(-2 * {E})", "xp.abs({E})", "xp.maximum({E}, {E})"),
        *("({E} // {N})", "({E} // -{N})", "({E} % {N})", "xp.clip({E}, -{N}, {N})", "({E} >> 5)"),
    ),
    "B": (
        *("({B} & {B})", "({B} | {B})", "({B} ^ {B})", "(~{B})", "xp.where({B}, {B}, {B})"),
        *("({I} < {I})", "({I} >= {I})", "({I} != {I})", "({E} > {E})", "(xp.abs({E}) < {N})"),
        *("({E} // 128 == {E} // 128)", "({E}.astype(float) / 2 > {E}.astype(float))"),
    ),
}
_CAPTURES: dict[str, Draw] = {
    "w": table("h"),
    "u": table(301),
    "t": table(5, 9),
    "i": integers("bq", -2, 3),
    "j": integers("k", -2, 3),
    "m": lambda extents, random: random.random(extents.shape("k")) < 0.7,
}
_PROBED_KEYS = 256


@dataclasses.dataclass(frozen=True)
class Formula:
    """The body of a function, which prints as its source."""

    parameters: str
    text: str

    def __call__(self, *arguments: Any) -> Any:
        # The text comes from the grammar above, and from nowhere else.
        return eval(f"lambda xp, x, {self.parameters}: {self.text}")(*arguments)

    def function(self) -> Function:
        return Function(
            self, {name: x for name, x in _CAPTURES.items() if f"x.{name}[" in self.text}
        )


def _pick(random: np.random.Generator, choices: Sequence[Any]) -> Any:
    return choices[int(random.integers(len(choices)))]


def _expand(random: np.random.Generator, kind: str, depth: int) -> str:
    form = _pick(random, (_BRANCHES if depth > 0 and kind in _BRANCHES else _LEAVES)[kind])
    return re.sub(r"\{(.)\}", lambda hole: _expand(random, hole[1], depth - 1), form)


def random_score(random: np.random.Generator, queries: int = 300) -> Function:
    """One that learns from an array, and changes the differences between a row's scores."""
    while True:
        factor, term = (_expand(random, "F", depth) for depth in (2, 3))
        score = Formula("s, b, h, q, k", f"s * (1 + xp.tanh({factor}) / 2) + {term}").function()
        old = random.standard_normal((queries, _PROBED_KEYS))
        call, at = _probe(queries, score_mod=score)
        scores = Scores(call, old, at)
        learns = any(np.abs(read.slopes).mean() > 0.1 for read in scores.reads())
        if learns and (scores.values - old).std(1).mean() > 0.3:
            return score


def random_mask(random: np.random.Generator, queries: int = 300) -> Function:
    """One that hides a fair share of the scores, and not the same keys from every query."""
    while True:
        mask = Formula("b, h, q, k", _expand(random, "B", 2)).function()
        visible = visible_by_mods(*_probe(queries, mask_mod=mask))
        is_mixed = visible.any(1) & ~visible.all(1)
        if 0.15 < visible.mean() < 0.85 and is_mixed.any() and (visible != visible[0]).any():
            return mask


def _probe(queries: int, **function: Any) -> tuple[Call, Indices]:
    call = Recipe("single", (queries,), (_PROBED_KEYS,), dims=(1, 1), **function).call()
    rows, keys = np.arange(queries)[:, None], np.arange(_PROBED_KEYS)
    return call, Indices(np.int64(0), np.int64(1), rows, keys)


def random_calls(seed: int) -> list[Call]:
    """One pair of functions, with two draws of their arrays."""
    random = np.random.default_rng([seed, 1])
    layouts: tuple[Layout, ...] = ("dense", "packed", "cache", "packed-paged")
    queries = 4 if seed % 5 == 4 else _pick(random, (130, 257, 300))
    recipe = Recipe(
        layouts[seed % len(layouts)],
        queries=(queries, 1 + queries // 7),
        keys=(_pick(random, (256, 300, 390)), 150),
        slack=2,
        heads=_pick(random, ((2, 2), (2, 1), (3, 1))),
        dims=_pick(random, ((64, 64), (128, 128))),
        dtype=_pick(random, (jnp.bfloat16, jnp.float16)),
        causal=_pick(random, (False, False, True)),
        score_mod=random_score(random, queries),
        mask_mod=random_mask(random, queries),
        lse_gradient=True,
    )
    return [dataclasses.replace(recipe, seed=x).call() for x in (2 * seed, 2 * seed + 1)]


def random_case(seed: int, tier: Tier) -> Case:
    return Case(f"mods-random-{seed}", tier, functools.partial(random_calls, seed))


CASES = [random_case(seed, Tier.FULL if seed < 1 else Tier.RARE) for seed in range(10)]
