"""Cases on the caches of serving engines: other layouts, small and freed pages, MLA, equal bits.

The layouts share their kernels, so all of them are cheap. A mixed batch runs the decode kernel and
the general one.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fa4._conformance.case import Call, Case, Function, Named, Program, Tier
from jax_fa4._conformance.recipe import Recipe
from jax_fa4._core.kv_layout import LAYOUTS

STEPS = Recipe("paged", (2, 2, 2), (300, 0, 37), heads=(4, 2), causal=True)
PROMPTS = dataclasses.replace(STEPS, queries=(40, 0, 37))
MIXED = dataclasses.replace(STEPS, layout="packed-paged", queries=(1, 70, 3), keys=(1030, 200, 5))
BY_TOKEN: Named = {"fp8": jnp.float8_e4m3fn, "scales": ("token", "token")}
BY_HEAD: Named = {"fp8": jnp.float8_e4m3fn, "scales": ("head", "head")}
MLA: Named = {"dims": (576, 512), "heads": (16, 1), "page_size": 64, "scale": 192**-0.5}
LONG: Named = {"keys": (3300, 0, 1025)}  # of several segments
LONGER: Named = {"keys": (8300, 8200, 4097)}  # and of several where Hopper has its longest


def call_of(recipe: Recipe, options: Named | None = None, **changes: Any) -> Call:
    call = dataclasses.replace(recipe, **changes).call()
    return call.but(options={**call.options, **(options or {})})


def in_every_layout(recipe: Recipe, **changes: Any) -> list[Call]:
    calls = [call_of(recipe, {"kv_layout": x}, **changes) for x in LAYOUTS[1:]]
    return [calls[0], *(call.but(same_bits_as_previous=True) for call in calls[1:])]


def shared(recipe: Recipe, options: Named | None = None, **changes: Any) -> list[Call]:
    """V is the first columns of K."""
    call = call_of(recipe, options, **changes, gradients=False)
    arrays, value_dim = call.arrays, call.arrays["v"].shape[-1]
    scale = {"v_scale": arrays["k_scale"]} if "k_scale" in arrays else {}
    call = call.with_arrays(v=arrays["k"][..., :value_dim], **scale)
    return [call.but(options={**call.options, "value_dim": value_dim})]


def mla(recipe: Recipe, options: Named | None = None, **changes: Any) -> list[Call]:
    return shared(recipe, options, **MLA | changes)


def _with_pages_freed(first: int, last: int, attend: Program, arrays: Named) -> Named:
    return attend(arrays | {"page_table": arrays["page_table"].at[0, first:last].set(-1)})


def freed(recipe: Recipe, gone: range, options: Named | None = None, **changes: Any) -> list[Call]:
    """The first sequence has given up the pages of these keys. Page 0, their nearest, holds NaN."""
    call = call_of(recipe, options, **changes)
    page_size = call.arrays["k"].shape[1]
    pages = -(-gone.start // page_size), gone.stop // page_size
    return [call.but(through=functools.partial(_with_pages_freed, *pages))]


def invariant(recipe: Recipe, **changes: Any) -> list[Call]:
    return [call_of(recipe, {"batch_invariant": True}, **changes)]


def _behind_a_window() -> list[Call]:
    """V is 1 in 70 keys and 9 in the newest, and the query, of zeros, sees the last 8."""
    call = call_of(STEPS, queries=(1,), keys=(71,), window_size=(7, 0))
    q, v, table = (call.arrays[x].copy() for x in ("q", "v", "page_table"))
    q[:], v[table[0]], v[table[0, 4], 6] = 0, 1, 9
    table[0, :2] = -1
    call = call.with_arrays(q=q, v=v, page_table=table)
    return [call.but(expected={"out": np.float32(2)}, has_reference=False)]


# Freed pages then lie inside blocks that are visited.
SINKS = Function(lambda xp, _, b, h, q, k: (k < 4) | (k >= 170))
_WINDOW: Named = {"window_size": (77, 0)}
_MIXED_WINDOW: Named = {"window_size": (300, 0)}

# fmt: off
_CASES: dict[Tier, dict[str, Callable[[], Sequence[Call]]]] = {
    Tier.QUICK: {
        "serving-freed-behind-a-window": _behind_a_window,
    },
    Tier.FULL: {
        "serving-layouts-fp8": lambda: in_every_layout(STEPS, **BY_TOKEN),
        "serving-pages-of-1-pth2d": lambda: [call_of(MIXED, {"kv_layout": "pth2d"}, page_size=1)],
        "serving-mla": lambda: mla(STEPS),
        "serving-mla-70-heads": lambda: mla(STEPS, heads=(70, 1), queries=(1, 1), keys=(700, 70)),
        "serving-mixed-padded":
            lambda: [call_of(MIXED, dims=(128, 128), slack=2)],
    },
    Tier.RARE: {
        "serving-layouts": lambda: in_every_layout(MIXED, dims=(128, 128), page_size=64),
        "serving-layouts-mixed-fp8": lambda: in_every_layout(MIXED, **BY_TOKEN),
        "serving-layouts-fp8-per-page":
            lambda: in_every_layout(STEPS, **BY_TOKEN | {"scales": ("block", "head")}),
        "serving-layouts-d60-padded": lambda: in_every_layout(PROMPTS, dims=(60, 60)),
        "serving-layout-d192-128":
            lambda: [call_of(MIXED, {"kv_layout": "hptd"}, dims=(192, 128), page_size=64)],
        "serving-pages-of-1-fp8":
            lambda: [call_of(MIXED, page_size=1, dims=(128, 128), **BY_TOKEN)],
        "serving-pages-of-8-d72": lambda: [call_of(MIXED, page_size=8, dims=(72, 40))],
        "serving-pages-of-6-phtd-fp8":
            lambda: [call_of(MIXED, {"kv_layout": "phtd"}, page_size=6, **BY_HEAD)],
        "serving-freed-mixed": lambda: freed(MIXED, range(729), **_MIXED_WINDOW),
        "serving-freed-pages-of-1": lambda: freed(STEPS, range(221), page_size=1, **_WINDOW),
        "serving-freed-between-sinks-and-window":
            lambda: freed(STEPS, range(4, 170), mask_mod=SINKS, **BY_TOKEN),
        "serving-freed-in-a-prompt":
            lambda: freed(PROMPTS, range(4, 170), {"kv_layout": "p2thd"}, mask_mod=SINKS,
                          **BY_TOKEN),
        "serving-mla-fp8": lambda: mla(STEPS, **BY_TOKEN),
        "serving-mla-70-heads-pages-of-8":  # which leave none for the last CTA's second consumer
            lambda: mla(STEPS, heads=(70, 1), queries=(1, 1), keys=(700, 70), page_size=8),
        "serving-mla-prompts-f16-softcap-sinks":
            lambda: mla(MIXED, heads=(10, 2), dims=(520, 456), dtype=jnp.float16, page_size=16,
                        slack=2, softcap=5.0, sinks=True, **_WINDOW),
        "serving-mla-dense-ranges":
            lambda: mla(STEPS, layout="dense", heads=(24, 1), ranges=(True, True)),
        "serving-freed-mla": lambda: [
            call.but(through=functools.partial(_with_pages_freed, 0, 3))
            for call in mla(STEPS, heads=(40, 1), **_WINDOW)
        ],
        "serving-mla-prompts-pages-of-1": lambda: mla(PROMPTS, page_size=1, heads=(3, 1)),
        "serving-mla-f16-128-heads-invariant":
            lambda: mla(STEPS, {"batch_invariant": True}, heads=(128, 1), dtype=jnp.float16,
                        queries=(2, 1), keys=(1100, 9)),
        "serving-shared-value-d128-40": lambda: shared(MIXED, dims=(128, 40)),
        "serving-shared-value-hptd-fp8":
            lambda: shared(MIXED, {"kv_layout": "hptd"}, dims=(64, 32), **BY_HEAD),
        "serving-shared-value-dense": lambda: shared(STEPS, layout="dense", dims=(192, 128)),
        "serving-shared-value-padded": lambda: shared(STEPS, dims=(64, 20)),
        "serving-invariant": lambda: invariant(STEPS, **LONGER, sinks=True, softcap=5.0),
        "serving-invariant-mixed":
            lambda: invariant(MIXED, **LONGER, dims=(128, 128), slack=1, page_size=64),
        "serving-invariant-d256": lambda: invariant(PROMPTS, **LONG, dims=(256, 256)),
        "serving-invariant-fp8-mixed": lambda: invariant(MIXED, **BY_TOKEN, keys=(3300, 1100, 5)),
        "serving-invariant-mask": lambda: invariant(STEPS, **LONG, mask_mod=SINKS),
        "serving-invariant-gradients":
            lambda: invariant(PROMPTS, layout="packed", slack=3, window_size=(100, 0)),
        "serving-invariant-freed":
            lambda: freed(STEPS, range(2998), {"batch_invariant": True}, **LONG, **_MIXED_WINDOW),
    },
}
# fmt: on

CASES = [Case(name, tier, calls) for tier, cases in _CASES.items() for name, calls in cases.items()]
