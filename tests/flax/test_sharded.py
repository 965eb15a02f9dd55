"""The layers and dense masks on meshes of eight devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fa4
from jax_fa4.flax import Attention, LinenAttention
from tests.flax.helpers import (
    assert_close,
    equations,
    normal,
    output_and_gradients,
    random_like,
    slow,
)

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
X = normal(2, 16, 64)
PLAIN = {"use_bias": False, "kernel_init": nnx.initializers.zeros}
IDS = np.array([[0] * 4 + [1] * 12, [0] * 13 + [-1] * 3])


def make_mesh(axis_type):
    return jax.make_mesh((2, 4), ("data", "model"), (axis_type,) * 2)


def annotated_layer(kv_heads, **settings):
    return Attention(
        8,
        64,
        num_kv_heads=kv_heads,
        use_bias=False,
        kernel_metadata={"out_sharding": (None, "model", None)},
        kv_kernel_metadata={"out_sharding": (None, None if kv_heads % 4 else "model", None)},
        out_kernel_metadata={"out_sharding": ("model", None, None)},
        kernel_init=lambda key, shape, dtype: jnp.asarray(0.1 * normal(*shape, seed=sum(shape))),
        rngs=nnx.Rngs(0),
        **settings,
    )


def loss_and_gradients(layer, **options):
    graph, weights = nnx.split(layer)

    def loss(weights, x, ids):
        out = nnx.merge(graph, weights)(x, causal=True, segment_ids=ids, **options)
        return jnp.sin(out).sum()

    return jax.jit(jax.value_and_grad(loss, argnums=(0, 1))), weights


@pytest.mark.parametrize(
    ("axis_type", "kv_heads"),
    [
        (AUTO, 2),
        slow(AUTO, 8),
        *(slow(EXPLICIT, n) for n in (4, 1)),
        *(pytest.param(AUTO, n, marks=pytest.mark.sweep) for n in (4, 1)),
        *(pytest.param(EXPLICIT, n, marks=pytest.mark.sweep) for n in (8, 2)),
    ],
)
def test_annotated_layer_equals_one_device(axis_type, kv_heads):
    with jax.set_mesh(make_mesh(axis_type)):
        options = {"out_sharding": P("data")} if axis_type == EXPLICIT else {}
        step, weights = loss_and_gradients(annotated_layer(kv_heads), **options)
        arguments = weights, *jax.device_put((X, IDS), P("data"))
        compiled = step.lower(*arguments).compile()
        got = compiled(*arguments)
    assert weights["query"]["kernel"].get_value().addressable_shards[0].data.shape == (64, 2, 8)
    assert weights["out"]["kernel"].get_value().addressable_shards[0].data.shape == (2, 8, 64)
    assert "all-gather" not in compiled.as_text()

    step, plain = loss_and_gradients(
        Attention(8, 64, num_kv_heads=kv_heads, rngs=nnx.Rngs(0), **PLAIN)
    )
    assert_close(got, step(jax.tree.structure(plain).unflatten(on_host(weights)), X, IDS))


def on_host(tree):
    return [np.asarray(x) for x in jax.tree.leaves(tree)]


def test_linen_annotations():
    def annotated(*axes):
        return linen.with_partitioning(linen.initializers.zeros, axes)

    layer = LinenAttention(
        8,
        num_kv_heads=1,
        kernel_init=annotated(None, "model", None),
        kv_kernel_init=annotated(None, None, None),
        out_kernel_init=annotated("model", None, None),
    )
    boxed = jax.eval_shape(layer.init, jax.random.key(0), X)
    specs, weights = linen.get_partition_spec(boxed), random_like(linen.unbox(boxed))
    heads = {name: x["kernel"][1] for name, x in specs["params"].items()}
    assert heads == {"query": "model", "key": None, "value": None, "out": None}

    apply = jax.jit(functools.partial(layer.apply, causal=True))
    wanted = apply(weights, X)
    with jax.set_mesh(make_mesh(AUTO)):
        arguments = jax.device_put((weights, X), (specs, P("data")))
        compiled = apply.lower(*arguments).compile()
        assert_close(compiled(*arguments), wanted)
    assert "all-gather" not in compiled.as_text()


def test_linen_keeps_explicit_shardings():
    project_out = functools.partial(jax.lax.dot_general, out_sharding=P("data"))
    layer = LinenAttention(8, use_bias=False, decode=True, out_dot_general=project_out)
    weights = random_like(
        jax.eval_shape(layer.clone(out_dot_general=None).init, jax.random.key(0), X)["params"]
    )
    specs = dict.fromkeys(("query", "key", "value"), P(None, "model")) | {"out": P("model")}
    apply = functools.partial(layer.apply, mutable="cache")
    with jax.set_mesh(make_mesh(EXPLICIT)):
        variables, x = jax.device_put(({"params": weights}, X), ({"params": specs}, P("data")))
        for _ in ("make the cache", "use it"):
            variables |= jax.eval_shape(apply, variables, x)[1]
            assert variables["cache"]["cached_key"].sharding.spec == P("data", None, "model", None)


@pytest.mark.verify
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_decode_never_gathers_the_cache(axis_type):
    def step(layer, x, lengths):
        return layer(x, decode=True, seqused_q=lengths, **options)

    options = {"out_sharding": P("data")} if axis_type == EXPLICIT else {}
    with jax.set_mesh(make_mesh(axis_type)):
        layer = annotated_layer(4, dtype=jnp.bfloat16)
        layer.init_cache(X.shape, jnp.float8_e4m3fn, sharding=P("data", None, "model"))
        arguments = jax.device_put((X[:, :5], np.array([5, 2])), P("data"))
        assert "all-gather" not in nnx.jit(step).lower(layer, *arguments).compile().as_text()
        got = nnx.jit(step)(layer, *arguments)
        wanted = nnx.jit(lambda m, x, n: m(x, causal=True, seqused_q=n, **options))(
            layer, *arguments
        )
    assert layer.cached_key.get_value().addressable_shards[0].data.shape == (1, 16, 1, 8)
    assert_close(got, wanted, 0.1)


ROWS = 136  # more than one block
GAPS_IN_ONE_ROW = np.stack([np.tri(ROWS, dtype=bool), normal(ROWS, ROWS) > 0])[:, None]
MASKS = {
    "intervals": np.ones((2, 1, 1, 1), bool) & np.tri(ROWS, dtype=bool),
    "gaps": GAPS_IN_ONE_ROW,
    "by head": np.ones((2, 1, 1, 1), bool) & np.stack([np.tri(ROWS, k=h) > 0 for h in range(8)]),
}


@pytest.mark.parametrize(
    ("mode", "masks"),
    [
        (AUTO, ("intervals", "gaps")),
        slow(EXPLICIT, ("intervals", "gaps")),
        slow("shard_map", ("intervals", "gaps")),
        slow(AUTO, ("by head",)),
        slow(EXPLICIT, ("by head",)),
    ],
)
def test_dense_masks_by_batch_and_heads(mode, masks):
    def attend(function, q, k, v, mask):
        return function(q, k, v, mask=mask)

    def gradients(function):
        return jax.jit(
            jax.value_and_grad(lambda *x: jnp.sin(function(*x)).sum(), argnums=(0, 1, 2))
        )

    mesh = make_mesh(EXPLICIT if mode == "shard_map" else mode)
    arrays = normal(2, ROWS, 8, 8), normal(2, ROWS, 1, 8, seed=1), normal(2, ROWS, 1, 8, seed=2)
    mask_spec = P("data", "model") if masks == ("by head",) else P("data")
    specs = P("data", None, "model"), P("data"), P("data"), mask_spec
    ours = functools.partial(attend, jax_fa4.dot_product_attention)
    if mode == "shard_map":
        ours = jax.shard_map(ours, mesh=mesh, in_specs=specs, out_specs=specs[0])
    ours, theirs = (
        gradients(ours),
        gradients(functools.partial(attend, jax.nn.dot_product_attention)),
    )
    for mask in map(MASKS.get, masks):
        placed = jax.device_put((*arrays, mask), tuple(NamedSharding(mesh, x) for x in specs))
        with jax.set_mesh(mesh):
            compiled = ours.lower(*placed).compile()
            got = compiled(*placed)
        assert_close(got, theirs(*arrays, mask))
        assert "all-gather" not in compiled.as_text()


def test_shards_with_different_masks_take_one_path():
    def loss(q, k, mask):
        attend = functools.partial(jax_fa4.dot_product_attention, key=k, value=k)
        return attend(q, mask=mask).sum()[None]

    specs = {"in_specs": (P("data"), P(), P("data")), "out_specs": P("data")}
    sharded = jax.shard_map(loss, mesh=make_mesh(AUTO), **specs)
    gradient = jax.grad(lambda *x: sharded(*x).sum(), argnums=1)
    program = jax.make_jaxpr(gradient)(normal(2, ROWS, 1, 8), normal(1, ROWS, 1, 8), MASKS["gaps"])
    assert "psum" in str(program)
    assert not any(x.primitive.name == "cond" for x in equations(program.jaxpr))


@pytest.mark.verify
def test_a_bias_with_the_sequence_sharded_gathers_no_scores():
    attend = output_and_gradients(functools.partial(jax_fa4.dot_product_attention, is_causal=True))
    arguments = normal(2, 256, 6, 8), *[normal(2, 256, 2, 8, seed=1)] * 2, normal(256)
    wanted = attend(*arguments)
    with jax.set_mesh(make_mesh(AUTO)):
        placed = *jax.device_put(arguments[:3], P("data", "model")), arguments[3]
        compiled = attend.lower(*placed).compile()
        assert_close(compiled(*placed), wanted)
    gathered = re.findall(r"f32\[([\d,]+)\]\S* all-gather", compiled.as_text())
    largest = max(np.prod([int(n) for n in shape.split(",")]) for shape in gathered)
    assert largest < arguments[0][0].size
