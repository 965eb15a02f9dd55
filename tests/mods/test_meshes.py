"""Biases, masks, captured arrays and dropout on eight CPU devices."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4
from jax_fa4._conformance import functions, mods, program
from jax_fa4._conformance.recipe import Recipe
from tests.mods.helpers import assert_right, placed
from tests.places import keywords
from tests.sharding.helpers import collectives, make_mesh

P = jax.P
verify, sweep = pytest.mark.verify, pytest.mark.sweep

SMALL = {"heads": (4, 2), "dims": (8, 8), "dtype": jnp.float32}
EVERYTHING = Recipe(
    "dense",
    queries=(64, 37, 0, 50),
    bias="1hqk",
    mask="b1qk",
    score_mod=functions.chain(functions.alibi, functions.t5, functions.by_query, functions.by_key),
    mask_mod=functions.sinks_and_window,
    dropout_rate=0.25,
    positions=True,
    id_pairs=True,
    causal=True,
    lse_gradient=True,
    **SMALL,
)
MESHES = {
    "batch and heads": {"b": 2, "t": 1, "h": 4},  # more shards than KV heads
    "tokens": {"b": 1, "t": 8, "h": 1},
    "all three": {"b": 2, "t": 2, "h": 2},
}


def run(call, mesh, place="xla", balance=False, **specs):
    """Holds the results to float64, and returns them with the compiled HLO."""
    call = call.but(
        options={**call.options, "balance_shards": balance, "context_parallel": "gather"}
    )
    specs = dict.fromkeys(["q", "dout", "dlse"], P("b", "t", "h")) | specs
    specs = dict.fromkeys("kv", P("b", "t", "h" if mesh.shape["h"] <= 2 else None)) | specs
    with jax.set_mesh(mesh):
        arrays = placed(call.arrays, mesh, specs)
        compiled = program(call, **keywords(place)).lower(arrays).compile()
        results = compiled(arrays)
    assert not results["out"].sharding.is_fully_replicated
    assert_right(call, results)
    return results, compiled.as_text()


@pytest.mark.parametrize(
    ("kind", "axes", "balance"),
    [
        ("explicit", "all three", True),
        pytest.param("auto", "batch and heads", False, marks=verify),
        pytest.param("auto", "tokens", False, marks=verify),
        pytest.param("auto", "all three", True, marks=sweep),
        pytest.param("explicit", "batch and heads", False, marks=sweep),
        pytest.param("explicit", "tokens", True, marks=sweep),
    ],
)
def test_replicated_arrays_get_whole_gradients_and_dropout_is_that_of_one_device(
    kind, axes, balance
):
    run(EVERYTHING.call(), make_mesh(kind, **MESHES[axes]), balance=balance)


OLD_JAX = pytest.mark.xfail(
    jax.__version_info__ < (0, 11),
    reason="JAX 0.10 cannot index along an axis with an Explicit sharding",
    strict=True,
)


@pytest.mark.parametrize(
    "kind", [pytest.param("auto", marks=verify), pytest.param("explicit", marks=[sweep, OLD_JAX])]
)
def test_every_array_may_arrive_sharded(kind):
    specs = {"bias": P(None, "h", "t"), "mask": P("b", None, "t")}
    specs |= dict.fromkeys(["positions", "segment_ids", "@gate"], P("b", "t"))
    specs |= {"@slopes": P("h"), "@buckets": P(None, "h"), "@salience": P("b", "h", "t")}
    run(EVERYTHING.call(), make_mesh(kind, **MESHES["all three"]), balance=True, **specs)


@pytest.mark.parametrize(
    ("kind", "axes"),
    [
        ("auto", "bhqk"),
        pytest.param("explicit", "1hqk", marks=verify),
        pytest.param("auto", "1hqk", marks=sweep),
        pytest.param("explicit", "bhqk", marks=sweep),
    ],
)
def test_a_sharded_bias_and_its_gradient_are_not_gathered(kind, axes):
    call = Recipe("dense", (256, 256), bias=axes, mask="bhqk", **SMALL).call()
    mesh, spec = make_mesh(kind, **MESHES["all three"]), P("b" if "b" in axes else None, "h", "t")
    results, hlo = run(call, mesh, bias=spec, mask=P("b", "h", "t"))
    shard = (1, 2, 128, 256)
    assert results["dbias"].sharding.shard_shape(call.arrays["bias"].shape) == shard
    # K and V are gathered. A shard of the mask, even at a bit for each score, is no smaller.
    moved = collectives(hlo, "all-gather", "all-to-all", "collective-permute")
    assert max(moved) == 256 * 8 < 2 * math.prod(shard) // 32
    assert max(collectives(hlo, "all-reduce", "reduce-scatter")) <= math.prod(shard)


@pytest.mark.parametrize(
    ("place", "balance"),
    [pytest.param("sm90", True, marks=verify), pytest.param("sm100", False, marks=sweep)],
)
def test_in_the_kernels(place, balance):
    recipe = mods.FULL["packed-d128-alibi-t5-window-dropout"]  # its kernels are compiled anyway
    call = dataclasses.replace(recipe, layout="dense", queries=(384, 200), slack=0).call()
    run(call, make_mesh("auto", **MESHES["all three"]), place, balance)


@verify
def test_a_block_mask_serves_every_shard():
    mask = functions.as_block_mask(functions.listed_blocks, "bh")
    call = Recipe("dense", (512, 400), mask_mod=mask, **SMALL).call()
    run(call, make_mesh("auto", **MESHES["all three"]), balance=True)


def test_inside_shard_map_a_replicated_array_gets_the_sum_of_its_gradients():
    call = Recipe("dense", (16,) * 8, score_mod=functions.alibi, **SMALL).call()

    def attend(primals):
        def alibi(s, b, h, q, k):
            return s + primals["@slopes"][h] * jnp.float32(k - q)

        return jax_fa4.attention(*(primals[x] for x in "qkv"), score_mod=alibi, return_lse=True)

    @jax.jit
    def step(dout, **primals):
        specs = {name: specs_of[name] for name in primals}
        sharded = jax.shard_map(attend, in_specs=(specs,), out_specs=P("b"))
        out, pull_back, lse = jax.vjp(sharded, primals, has_aux=True)
        return {"out": out, "lse": lse} | {f"d{x}": a for x, a in pull_back(dout)[0].items()}

    mesh = make_mesh("explicit", b=8)
    specs_of = {name: P("b") if np.ndim(x) == 4 else P() for name, x in call.arrays.items()}
    with jax.set_mesh(mesh):
        assert_right(call, step(**placed(call.arrays, mesh, specs_of)))
