"""Sharded tokens under the other transforms, and on the other kinds of mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fa4
from jax_fa4._conformance import program
from tests.mods.helpers import normal, relative_error
from tests.sharding.helpers import (
    collectives,
    make_mesh,
    place,
    run_and_judge,
    specs_of,
    with_options,
)
from tests.sharding.test_strategies import CALLS

verify, sweep = pytest.mark.verify, pytest.mark.sweep
STRATEGIES = ["ring", "all_to_all", "auto"]
Q, K = normal(0, 2, 32, 4, 8), normal(1, 2, 32, 2, 8)


def assert_as_on_one_device(function, arrays, specs, kind="explicit"):
    mesh = make_mesh(kind, context=4)
    step = jax.jit(jax.value_and_grad(lambda *x: jnp.sin(function(*x)).sum(), (0, 1)))
    wanted = step(*arrays)
    with jax.set_mesh(mesh):
        got = step(*place(arrays, mesh, specs))
    for pair in zip(*map(jax.tree.leaves, (got, wanted)), strict=True):
        assert relative_error(*pair) < 1e-5


@pytest.mark.parametrize(
    "strategy", [pytest.param(x, marks=verify if x == "ring" else sweep) for x in STRATEGIES]
)
def test_packs_under_vmap_that_share_their_keys(strategy):
    def attend(q, k, offsets):
        packing = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
        return jax_fa4.attention(q, k, k, causal=True, context_parallel=strategy, **packing)

    arrays = Q, K[0], np.int32([[0, 5, 30], [2, 19, 32]])
    specs = P(None, "context"), P("context"), P()
    assert_as_on_one_device(jax.vmap(attend, (0, None, 0)), arrays, specs)


@sweep
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_layers_in_a_scan_under_remat(strategy, kind):
    def layers(q, k):
        @jax.checkpoint
        def layer(x, _):
            return x + jax_fa4.attention(x, k, k, causal=True, context_parallel=strategy), None

        return jax.lax.scan(layer, q, length=2)[0]

    assert_as_on_one_device(layers, (Q, K), (P(None, "context"),) * 2, kind)


@sweep
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("specs", [(P(None, "context"), P()), (P(), P(None, "context"))], ids=str)
@pytest.mark.filterwarnings("ignore:jax_fa4 cannot divide")
def test_only_one_side_arrives_sharded(specs, strategy, kind):
    def attend(q, k):
        return jax_fa4.attention(q, k, k, causal=True, context_parallel=strategy)

    assert_as_on_one_device(attend, (Q, K), specs, kind)


@sweep
@pytest.mark.parametrize("strategy", [*STRATEGIES, "gather"])
def test_with_64_bit_types_on(strategy):
    call, mesh = (
        with_options(CALLS["packed"].call(), context_parallel=strategy),
        make_mesh("explicit", tokens=8),
    )
    with jax.enable_x64(True):
        arrays = place(call.arrays, mesh, specs_of(call.arrays, mesh, rows="tokens"))
        run_and_judge(call, program(call, "xla"), arrays)


@sweep
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("axes", [("data", "context"), ("context", "data")], ids="-".join)
def test_one_explicit_axis_and_one_auto(axes, strategy):
    call = with_options(CALLS["padded"].call(), context_parallel=strategy)
    mesh = make_mesh("mixed", **{axis: 2 if axis == "data" else 4 for axis in axes})
    arrays = place(call.arrays, mesh, specs_of(call.arrays, mesh, batch="data", rows="context"))
    with jax.set_mesh(mesh):
        run_and_judge(call, program(call, "xla"), arrays)


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [
        pytest.param(kind, x, marks=verify if (kind, x) == ("auto", "ring") else sweep)
        for kind in ("auto", "explicit")
        for x in STRATEGIES
    ],
)
def test_inside_a_shard_map_over_the_batch_alone(kind, strategy):
    mesh = make_mesh(kind, data=2, context=4)
    attend = functools.partial(jax_fa4.attention, causal=True, context_parallel=strategy)
    mapped = jax.shard_map(attend, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
    with jax.set_mesh(mesh):
        arrays = jax.device_put((Q, K, K), NamedSharding(mesh, P("data", "context")))
        compiled = jax.jit(mapped).lower(*arrays).compile()
        got = compiled(*arrays)
    assert relative_error(got, attend(Q, K, K)) < 1e-5
    if strategy != "auto" and (kind == "auto" or jax.__version_info__ >= (0, 11)):
        assert not collectives(compiled.as_text(), "all-gather")


def test_split_tokens_with_no_keys_give_real_rows_their_sinks():
    def attend(q, k):
        options = {"seqused_q": [3, 20], "sinks": np.ones(4), "return_lse": True}
        return jax_fa4.attention(q, k, k, **options, context_axis="context")[1]

    mapping = {"in_specs": P(None, "context"), "out_specs": P(None, "context")}
    lse = jax.jit(jax.shard_map(attend, mesh=make_mesh("auto", context=4), **mapping))(Q, K[:, :0])
    wanted = np.where(np.arange(32) < [[3], [20]], 1, -np.inf)
    np.testing.assert_array_equal(np.asarray(lse)[..., 0], wanted)


@sweep
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_row_whose_keys_all_carry_a_huge_bias_is_their_mean(strategy):
    mesh, bias = make_mesh("explicit", context=4), np.full((1, 1), -1e9, np.float32)
    q, k = jax.device_put((Q, K), NamedSharding(mesh, P(None, "context")))
    out = jax_fa4.attention(q, k, k, bias=bias, context_parallel=strategy)
    assert (
        relative_error(out, np.broadcast_to(K.mean(1, keepdims=True).repeat(2, 2), Q.shape)) < 1e-5
    )
