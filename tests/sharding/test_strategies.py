"""With tokens sharded, every strategy gives one device's results, in the caller's order."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_fa4
from jax_fa4._conformance import functions, mods, program
from jax_fa4._conformance.recipe import Recipe
from jax_fa4._sharding import context
from jax_fa4._sharding.strategy import NAMES, Strategy
from tests.sharding.helpers import (
    collectives,
    make_mesh,
    place,
    run_and_judge,
    specs_of,
    step_with_split_tokens,
    with_options,
    with_shared_layout,
)

verify, sweep = pytest.mark.verify, pytest.mark.sweep

SMALL = {"heads": (8, 2), "dims": (8, 8), "dtype": jnp.float32, "lse_gradient": True}
SCORES = functions.chain(functions.alibi, functions.t5, functions.by_query, functions.by_key)
FP8 = {"dtype": jnp.bfloat16, "fp8": jnp.float8_e4m3fn, "scales": ("token", "head")}
CALLS = {
    # 88 rows, so that no shard is a whole number of stripes
    "packed": Recipe(
        "packed", (41, 0, 5, 30), slack=2, causal=True, segments=True, sinks=True, **SMALL
    ),
    "padded": Recipe(
        "dense", (64, 37), (40, 96), window_size=(30, 9), ranges=(True, True), sinks=True, **SMALL
    ),
    "functions": Recipe(
        "dense",
        (64, 37),
        bias="1hqk",
        mask="b1qk",
        score_mod=SCORES,
        mask_mod=functions.sinks_and_window,
        dropout_rate=0.25,
        positions=True,
        id_pairs=True,
        causal=True,
        **SMALL,
    ),
    "packed functions": Recipe(
        "packed", (9, 55), (50, 22), score_mod=SCORES, dropout_rate=0.5, causal=True, **SMALL
    ),
    "unmasked": Recipe("dense", (32, 32), (48, 48), bias="bh1k", sinks=True, **SMALL),
    "shared bias": Recipe("dense", (40, 24), bias="11qk", segments=True, **SMALL),
    "fp8": Recipe("dense", (16, 9), (64, 40), causal=True, gradients=False, **SMALL | FP8),
}
MESHES = {
    "2": {"tokens": 2},
    "4": {"tokens": 4},
    "8": {"tokens": 8},
    "batch": {"data": 2, "tokens": 4},
    "heads": {"tokens": 2, "model": 4},  # more shards than KV heads
    "all three": {"data": 2, "tokens": 2, "model": 2},
}
KINDS = ("auto", "explicit", "manual")


def run(call, kind, sizes, backend=("xla", False), rows="tokens"):
    mesh = make_mesh("auto" if kind == "manual" else kind, **sizes)
    axes = {"batch": "data", "heads": "model"}
    axes = {logical: axis for logical, axis in axes.items() if axis in sizes} | {"rows": rows}
    specs = specs_of(call.arrays, mesh, **axes)
    arrays, function = place(call.arrays, mesh, specs), program(call, *backend)
    if kind == "manual":
        function = step_with_split_tokens(call, mesh, backend, rows=rows)
    with jax.set_mesh(mesh):
        results, hlo = run_and_judge(call, function, arrays)
    if kind != "manual":
        for result, primal in (("out", "q"), ("dq", "q"), ("dk", "k")):
            if result in results:
                wanted = arrays[primal].sharding
                assert results[result].sharding.is_equivalent_to(wanted, arrays[primal].ndim)
    return hlo


QUICK = ("ring", "packed", "auto", "8")
SAMPLE = {
    ("ring", "functions", "manual", "4"),
    ("ring", "unmasked", "explicit", "batch"),
    ("ring", "fp8", "auto", "2"),
    ("all_to_all", "padded", "manual", "all three"),
    ("all_to_all", "shared bias", "auto", "heads"),
    ("auto", "packed functions", "explicit", "4"),
    ("gather", "packed", "manual", "2"),
}


def combinations():
    for case in itertools.product(NAMES, CALLS, KINDS, MESHES):
        if CALLS[case[1]].layout != "packed" or "data" not in MESHES[case[3]]:
            yield pytest.param(
                *case, marks=() if case == QUICK else verify if case in SAMPLE else sweep
            )


@pytest.mark.parametrize(("strategy", "call", "kind", "mesh"), list(combinations()))
def test_matches_one_device(strategy, call, kind, mesh):
    run(with_options(CALLS[call].call(), context_parallel=strategy), kind, MESHES[mesh])


@pytest.mark.parametrize(
    ("strategy", "window", "kind", "q_spec"),
    [
        ("ring", None, "auto", P(None, "tokens")),
        ("ring", None, "manual", P(None, "tokens")),
        ("ring", (5, 0), "explicit", P(None, "tokens")),
        ("all_to_all", None, "explicit", P(None, "tokens")),
        ("auto", None, "auto", P()),
    ],
)
def test_parts_merge_in_a_call_that_returns_no_lse(strategy, window, kind, q_spec):
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 64, 4, 8))
    q = q if len(q_spec) else q[:, :1]  # a step, which goes to its cache
    attend = functools.partial(jax_fa4.attention, causal=True, window_size=window)
    mesh, specs = make_mesh(kind.replace("manual", "auto"), tokens=4), P(None, "tokens")
    sharded = functools.partial(attend, context_parallel=strategy)
    if kind == "manual":
        sharded = functools.partial(sharded, context_axis="tokens")
        sharded = jax.shard_map(sharded, mesh=mesh, in_specs=specs, out_specs=specs)
    out = jax.jit(sharded)(*place((q, k, v), mesh, (q_spec, specs, specs)))
    np.testing.assert_allclose(out, attend(q, k, v), atol=1e-5)


@sweep
def test_in_a_shard_map_that_also_splits_batch_and_heads():
    call = with_options(CALLS["padded"].call(), context_parallel="ring")
    mesh = make_mesh("explicit", **MESHES["all three"])
    axes = {"batch": "data", "rows": "tokens", "heads": "model"}
    arrays = place(call.arrays, mesh, specs_of(call.arrays, mesh, **axes))
    with jax.set_mesh(mesh):
        run_and_judge(call, step_with_split_tokens(call, mesh, **axes), arrays)


@pytest.mark.parametrize(
    ("call", "strategy"),
    [
        pytest.param("packed", Strategy("ring", head_parts=2, rounds=4), marks=verify),
        pytest.param("functions", Strategy("ring", head_parts=2, rounds=2), marks=sweep),
        pytest.param("unmasked", Strategy("ring", head_parts=2, rounds=4), marks=sweep),
        pytest.param("shared bias", Strategy("ring", head_parts=4), marks=sweep),
        pytest.param("fp8", Strategy("ring", rounds=8), marks=sweep),
    ],
    ids=lambda x: x if isinstance(x, str) else f"{x.head_parts}-parts-{x.rounds}-rounds",
)
def test_mixtures_over_two_axes_in_either_order(call, strategy, monkeypatch):
    monkeypatch.setattr(context, "choose", lambda costs: strategy)
    # A scale of its own, or JAX could reuse another test's trace.
    call = with_options(CALLS[call].call(), scale=0.3 + strategy.rounds / 64)
    run(call, "explicit", {"a": 2, "b": 4}, rows=("b", "a"))


WINDOWS = {
    "packed": dataclasses.replace(CALLS["packed"], window_size=(14, 0), score_mod=SCORES),
    "both sides": Recipe("dense", (64, 37), window_size=(3, 11), bias="1hqk", mask="b1qk", **SMALL),
    "only its own key": Recipe("dense", (64, 37), window_size=(0, 0), **SMALL),
}


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        ("packed", "auto"),
        pytest.param("both sides", "explicit", marks=verify),
        pytest.param("packed", "manual", marks=sweep),
        pytest.param("only its own key", "manual", marks=sweep),
    ],
)
def test_a_window_over_several_shards(call, kind):
    hlo = run(with_shared_layout(WINDOWS[call].call()), kind, {"tokens": 8})
    assert not collectives(hlo, "all-to-all")


DECODE = {"heads": (4, 2), "dims": (8, 8), "dtype": jnp.float32, "causal": True, "sinks": True}
CACHES = {
    "paged": Recipe(
        "paged",
        (2, 1, 2),
        (200, 0, 77),
        longest=(2, 208),
        window_size=(90, 0),
        score_mod=SCORES,
        **DECODE,
    ),
    "packed on fp8 pages": Recipe("packed-paged", (3, 0, 1), (208, 9, 30), **DECODE | FP8),
    "dense": Recipe("dense", (2, 1), (256, 70), bias="1hqk", lse_gradient=True, **DECODE),
    "packed on a cache": Recipe("cache", (3, 1), (256, 70), ranges=(True, False), **DECODE),
}


def on_a_sharded_cache(call, kind, backend=("xla", False)):
    """q is sharded by heads along the very axis that shards the cache's tokens or pages."""
    mesh = make_mesh(kind, tokens=4)
    by_heads = specs_of(call.arrays, mesh, heads="tokens")
    cache = P("tokens") if "page_table" in call.arrays else P(None, "tokens")
    specs = by_heads | {name: cache for name in ("k", "v", "k_scale") if name in call.arrays}
    specs |= {"bias": P()} if "bias" in specs else {}
    arrays = place(call.arrays, mesh, specs)
    results, hlo = run_and_judge(call, program(call, *backend), arrays)
    assert kind == "auto" or results["out"].sharding.is_equivalent_to(
        arrays["q"].sharding, arrays["q"].ndim
    )
    kinds = ("all-gather", "all-to-all", "collective-permute")
    assert max(size for x in kinds for size in collectives(hlo, x)) < arrays["k"].size // 4


@pytest.mark.parametrize(
    ("cache", "kind"),
    [
        ("paged", "explicit"),
        pytest.param("packed on fp8 pages", "auto", marks=verify),
        pytest.param("dense", "auto", marks=verify),
        pytest.param("packed on a cache", "explicit", marks=sweep),
        pytest.param("paged", "auto", marks=sweep),
        pytest.param("dense", "explicit", marks=sweep),
    ],
)
def test_few_queries_go_to_their_cache(cache, kind):
    on_a_sharded_cache(CACHES[cache].call(), kind)


@pytest.mark.parametrize(
    ("strategy", "backend"),
    [
        pytest.param("ring", "sm100", marks=verify),
        pytest.param("all_to_all", "sm90", marks=sweep),
        pytest.param("ring", "sm90", marks=sweep),
        pytest.param("all_to_all", "sm100", marks=sweep),
    ],
)
def test_in_the_kernels(strategy, backend):
    recipe = Recipe("packed", (290, 0, 90), slack=4, heads=(4, 1), causal=True, segments=True)
    call = with_options(recipe.call(), context_parallel=strategy)
    run(call, "auto", {"tokens": 4}, (backend, True))


@sweep
@pytest.mark.parametrize("backend", ["sm90", "sm100"])
@pytest.mark.parametrize("strategy", ["ring", "auto"])
def test_functions_in_the_kernels(strategy, backend):
    recipe = mods.FULL["packed-d128-alibi-t5-window-dropout"]
    call = dataclasses.replace(recipe, queries=(384, 200), slack=0, bias=None).call()
    call = with_shared_layout(with_options(call, context_parallel=strategy))
    run(call, "explicit", {"tokens": 4}, (backend, True))


@sweep
@pytest.mark.parametrize("backend", ["sm90", "sm100"])
@pytest.mark.parametrize("strategy", ["ring", "all_to_all"])
@pytest.mark.parametrize(
    "mods",
    [
        {"bias": "1hqk", "mask": "b1qk"},
        {"mask_mod": functions.as_block_mask(functions.listed_blocks, "bh")},
    ],
    ids=["arrays", "block mask"],
)
def test_arrays_and_block_masks_in_the_kernels(mods, strategy, backend):
    call = Recipe("dense", (512, 400), heads=(2, 1), **mods).call()
    run(with_options(call, context_parallel=strategy), "auto", {"tokens": 2}, (backend, True))


@pytest.mark.parametrize(
    ("backend", "score_mod"),
    [
        pytest.param("sm100", None, marks=verify),
        pytest.param("sm90", functions.alibi, marks=sweep),
        pytest.param("sm100", functions.alibi, marks=sweep),
    ],
)
def test_the_decode_kernel_on_a_pool_that_is_sharded_by_pages(backend, score_mod):
    shapes = {"heads": (4, 2), "causal": True, "score_mod": score_mod}
    call = Recipe("paged", (1, 1, 1), (208, 0, 77), **shapes, **FP8).call()
    on_a_sharded_cache(call, "auto", (backend, True))
