"""`context_parallel`, `context_axis` and `JAX_FA4_RESERVED_SMS`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fa4
from jax_fa4._backends import dispatch
from jax_fa4._conformance import program
from jax_fa4._conformance.recipe import Recipe
from jax_fa4._simulator.session import session
from tests.mods.helpers import assert_right
from tests.sharding.helpers import make_mesh

BY_TOKENS = P(None, "context")
X = np.random.default_rng(0).standard_normal((1, 16, 2, 8), np.float32)


def lower(kind, heads=4, keys=64, k_spec=BY_TOKENS, **options):
    mesh = make_mesh(kind, context=4)
    q, k = (
        jax.ShapeDtypeStruct((1, n, heads, 8), jnp.float32, sharding=NamedSharding(mesh, spec))
        for n, spec in ((64, BY_TOKENS), (keys, k_spec))
    )
    return jax.jit(functools.partial(jax_fa4.attention, **options)).lower(q, k, k)


def mapped(function, axis="context"):
    spec = P(None, axis)
    return jax.jit(
        jax.shard_map(function, mesh=make_mesh("auto", **{axis: 2}), in_specs=spec, out_specs=spec)
    )


@pytest.mark.parametrize("value", ["ulysses", None, True])
def test_an_unknown_strategy(value):
    with pytest.raises(ValueError, match="context_parallel is .*auto, gather, all_to_all, ring"):
        jax_fa4.attention(X, X, X, context_parallel=value)


@pytest.mark.parametrize("strategy", ["gather", "all_to_all", "ring"])
def test_a_named_strategy_changes_nothing_where_tokens_are_not_sharded(strategy):
    named = jax_fa4.attention(X, X, X, causal=True, context_parallel=strategy)
    np.testing.assert_array_equal(named, jax_fa4.attention(X, X, X, causal=True))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_heads_that_an_all_to_all_cannot_divide(kind):
    with pytest.raises(ValueError, match="cannot divide 6 query heads among the 4 devices"):
        lower(kind, heads=6, context_parallel="all_to_all")


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_keys_that_a_ring_cannot_divide(kind):
    with pytest.raises(ValueError, match="cannot divide 64 queries and 61 keys evenly"):
        lower(kind, keys=61, k_spec=P(), context_parallel="ring")


def test_a_ring_over_pages():
    cache = jax_fa4.PagedKVCache.create(1, 32, 2, 8, page_size=16, dtype=jnp.float32)
    with pytest.raises(ValueError, match='"ring" needs keys in the order of their sequences'):
        cache.attend(X, context_parallel="ring")


def test_a_context_axis_outside_of_shard_map():
    with pytest.raises(ValueError, match="context_axis is 'context'.*enclosing jax.shard_map"):
        lower("explicit", context_axis="context")


def test_a_named_strategy_finds_a_manual_axis_by_its_name():
    ring = mapped(lambda x: jax_fa4.attention(x, x, x, causal=True, context_parallel="ring"))
    np.testing.assert_allclose(ring(X), jax_fa4.attention(X, X, X, causal=True), atol=1e-5)


def test_a_named_strategy_warns_of_a_manual_axis_that_it_cannot_place():
    with pytest.warns(UserWarning, match=r"\['x'\] splits the tokens, pass it as context_axis"):
        mapped(lambda x: jax_fa4.attention(x, x, x, context_parallel="ring"), "x").trace(X)


def test_offsets_are_checked_against_all_the_shards():
    def attend(end, x):
        offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), (0, 3, end))
        return jax_fa4.attention(*[x[0]] * 3, **offsets, context_axis="context")[None]

    mapped(functools.partial(attend, 16)).trace(X)
    with pytest.raises(ValueError, match="is 17; it must be from 0 to q's 16 rows"):
        mapped(functools.partial(attend, 17)).trace(X)


def test_forward_mode_refuses_split_tokens():
    def tangent(x):
        attend = functools.partial(jax_fa4.attention, mask=True, context_axis="context")
        return jax.jvp(attend, (x,) * 3, (x,) * 3)[1]

    with pytest.raises(NotImplementedError, match="context_axis has first derivatives only"):
        mapped(tangent).lower(X)


@pytest.mark.parametrize(
    ("strategy", "variable", "reserved"), [("ring", "", 4), ("gather", "", 0), ("ring", "0", 0)]
)
def test_a_ring_reserves_sms_unless_told_otherwise(strategy, variable, reserved, monkeypatch):
    targets, run_pass = [], dispatch.run_pass
    monkeypatch.setattr(dispatch, "run_pass", lambda *x: targets.append(x[-1]) or run_pass(*x))
    monkeypatch.setenv("JAX_FA4_RESERVED_SMS", variable)
    lower("explicit", context_parallel=strategy)
    assert {target.reserved_sms for target in targets} == {reserved}


@pytest.mark.verify
@pytest.mark.parametrize("backend", [pytest.param("sm90", marks=pytest.mark.sweep), "sm100"])
def test_the_persistent_kernels_leave_the_reserved_sms(backend, monkeypatch):
    monkeypatch.setenv("JAX_FA4_RESERVED_SMS", "2")
    # A scale of its own, or JAX could reuse a program that was lowered without the variable.
    call = Recipe("dense", (160, 90), heads=(4, 1), causal=True, segments=True, scale=0.11).call()
    with session(sm_count=6) as report:
        assert_right(call, program(call, backend, True)(call.arrays))
    assert [x.blocks for x in report.launches].count((4, 1, 1)) >= 2
    assert (6, 1, 1) not in [x.blocks for x in report.launches]


@pytest.mark.parametrize("value", ["-1", "some", "1.5"])
def test_a_bad_count_of_reserved_sms(value, monkeypatch):
    monkeypatch.setenv("JAX_FA4_RESERVED_SMS", value)
    with pytest.raises(ValueError, match=f"JAX_FA4_RESERVED_SMS is '{value}'"):
        lower("auto")
