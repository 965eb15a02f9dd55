"""Calls with a bias, a dense mask, dropout or a learned array, under every transformation."""

import functools
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jax_fa4
from jax_fa4._backends import choice
from tests.flax.helpers import assert_close, equations, normal
from tests.places import keywords, places

pytestmark = pytest.mark.broadcasts  # the reference
sweep = pytest.mark.sweep

TOKENS, HEADS = 6, 2
MASK = (normal(TOKENS, TOKENS, seed=5) > 0) | np.eye(TOKENS, dtype=bool)
ARRAYS = {
    "x": normal(2, TOKENS, HEADS, 4),
    "bias": normal(HEADS, TOKENS, TOKENS, seed=1),
    "table": normal(HEADS, 2 * TOKENS, seed=2),
    "sinks": normal(HEADS, seed=3),
}
SPECS = dict.fromkeys(ARRAYS, jax.P()) | {"x": jax.P("data")}
RATE = 0.25


def ours(a, **options):
    out, lse = jax_fa4.attention(
        a["x"],
        jnp.sin(a["x"]),
        jnp.cos(a["x"]),
        bias=a["bias"],
        mask=MASK,
        sinks=a["sinks"],
        score_mod=lambda s, b, h, q, k: s * jnp.asarray(a["table"])[h, k - q + TOKENS],
        dropout_rate=RATE,
        dropout_key=jax.random.key(0),
        return_lse=True,
        **options,
    )
    return out + lse[..., None]


def reference(a):
    x, rows = a["x"], np.arange(TOKENS)
    scores = jnp.einsum("bqhd,bkhd->bhqk", x, jnp.sin(x)) / 2 + a["bias"]
    scores = jnp.where(MASK, scores * a["table"][:, rows - rows[:, None] + TOKENS], -jnp.inf)
    lse = jnp.logaddexp(jax.nn.logsumexp(scores, axis=-1), a["sinks"][:, None])
    kept = jax_fa4.dropout_mask(jax.random.key(0), RATE, scores.shape)
    weights = jnp.exp(scores - lse[..., None]) * kept / (1 - RATE)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, jnp.cos(x)) + lse.swapaxes(1, 2)[..., None]


def squared(f):
    return lambda a: sum(jnp.square(x).mean() for x in jax.tree.leaves(f(a)))


def grad(f):
    return jax.grad(squared(f))


def jvp(f):
    return lambda a: jax.jvp(f, (a,), (jax.tree.map(jnp.cos, a),))[1]


def scan(f):
    return lambda a: jax.lax.scan(lambda x, _: (f(a | {"x": x}), None), a["x"], length=2)[0]


def vmap(f, name="x"):
    """Over one array. The elements share all the others."""
    return lambda a: jax.vmap(lambda x: f(a | {name: x}))(jnp.stack([a[name], 1 - a[name]]))


def by_sinks(transform, f):
    return lambda a: transform(lambda sinks: f(a | {"sinks": sinks}))(a["sinks"])


QUICK = {
    "grad of vmap": lambda f: grad(vmap(f)),
    "jvp of grad of scan": lambda f: jvp(grad(scan(f))),
}
OTHERS = {
    "jvp": jvp,
    "vmap of grad": lambda f: vmap(grad(f)),
    "grad of vmap over the bias": lambda f: grad(vmap(f, "bias")),
    "grad of two vmaps": lambda f: grad(vmap(vmap(f, "sinks"), "table")),
    "grad of jvp": lambda f: grad(jvp(f)),
    "jvp of jvp": lambda f: jvp(jvp(f)),
    "grad of grad of checkpoint": lambda f: grad(grad(jax.checkpoint(f))),
    "grad of vmap of grad": lambda f: grad(vmap(grad(f))),
    "jvp of grad of vmap": lambda f: jvp(grad(vmap(f))),
    "hessian": lambda f: by_sinks(jax.hessian, squared(f)),
    "jacrev": lambda f: by_sinks(jax.jacrev, f),
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(x, marks=sweep) for x in OTHERS)])
def test_equals_plain_jax(name):
    transform = (QUICK | OTHERS)[name]
    assert_close(*(jax.jit(transform(f))(ARRAYS) for f in (ours, reference)), 1e-4)


@sweep
@pytest.mark.parametrize("name", ["grad of vmap", "vmap of grad", "jvp of grad of vmap"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(axis_type, name):
    transform = (QUICK | OTHERS)[name]
    wanted = jax.jit(transform(reference))(ARRAYS)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)):
        arrays = ARRAYS | {"x": jax.device_put(ARRAYS["x"], jax.P("data", None, "model"))}
        assert_close(jax.jit(transform(ours))(arrays), wanted, 1e-4)


@sweep
@pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_with_the_vmap_axis_sharded(axis_type, order):
    def run(f, arrays):
        def mapped(f):
            return lambda a: jax.vmap(lambda x: f(a | {"x": x}))(a["x"])

        transformed = grad(mapped(f)) if order == "grad of vmap" else mapped(grad(f))
        return jax.jit(transformed)(arrays)

    arrays = ARRAYS | {"x": normal(2, *ARRAYS["x"].shape)}
    wanted = run(reference, arrays)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (axis_type,))):
        assert_close(run(ours, jax.device_put(arrays, SPECS)), wanted, 1e-4)


@sweep
def test_second_derivatives_in_shard_map():
    def run(f):
        mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
        sharded = jax.shard_map(f, mesh=mesh, in_specs=(SPECS,), out_specs=jax.P("data"))
        return jax.jit(jvp(grad(sharded)))(ARRAYS)

    assert_close(run(ours), run(reference), 1e-4)


def alphafold_rows(attend, x, bias, mask):
    def loss(x, bias):
        return jnp.square(attend(x, bias, mask).astype(jnp.float32)).sum()

    return jax.grad(loss, (0, 1))(x, bias)


def through_flax(x, bias, mask, **options):
    return jax_fa4.flax.dot_product_attention(x, x, x, bias, mask, **options)


def through_vmap(x, bias, mask, **options):
    """With the rows as the mapped axis, so that the mapped elements share the bias."""

    def attend(x, mask):
        return jax_fa4.attention(x, x, x, bias=bias[:, 0], mask=mask, **options)

    return jax.vmap(attend, 1, 1)(x, mask)


@pytest.mark.parametrize("attend", [through_flax, through_vmap])
def test_a_shared_bias_is_never_expanded(attend):
    x = jax.ShapeDtypeStruct((2, 32, 512, 2, 8), jnp.bfloat16)
    bias = jax.ShapeDtypeStruct((2, 1, 2, 512, 512), jnp.bfloat16)
    mask = jax.ShapeDtypeStruct((2, 32, 1, 1, 512), bool)
    traced = jax.jit(functools.partial(alphafold_rows, attend)).trace(x, bias, mask)
    sizes = (math.prod(x.aval.shape) for step in equations(traced.jaxpr) for x in step.outvars)
    assert max(sizes) == bias.size
    with jax.default_device(jax.devices("cpu")[0]):
        memory = traced.lower(lowering_platforms=("cpu",)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 32 * bias.size * 2 / 2  # half of it, expanded


@pytest.mark.parametrize("attend", [through_flax, pytest.param(through_vmap, marks=sweep)])
@pytest.mark.parametrize("place", places(simulated_marks=sweep))
def test_alphafold_rows(place, attend):
    def plain(x, bias, mask):
        scores = jnp.einsum("...qhd,...khd->...hqk", x, x, precision="highest") / 8 + bias
        weights = jax.nn.softmax(scores, where=mask)
        return jnp.einsum("...hqk,...khd->...qhd", weights, x, precision="highest")

    x = (0.5 * normal(2, 3, 70, 2, 64)).astype(jnp.bfloat16)
    bias, mask = normal(2, 1, 2, 70, 70, dtype=jnp.bfloat16), normal(2, 3, 1, 1, 70) > -1
    run = jax.jit(alphafold_rows, static_argnums=0)
    got = run(functools.partial(attend, **keywords(place)), x, bias, mask)
    assert got[1].dtype == bias.dtype
    assert_close(got, run(plain, np.float32(x), np.float32(bias), mask), 0.01)


def primitives_of(function):
    return [x.primitive.name for x in equations(jax.make_jaxpr(function)(ARRAYS).jaxpr)]


def test_a_gradient_runs_each_pass_once_and_nothing_else():
    policy = jax.checkpoint_policies.save_only_these_names("jax_fa4_out", "jax_fa4_lse")
    names = primitives_of(grad(jax.checkpoint(vmap(ours), policy=policy)))
    counts = [names.count(f"jax_fa4_{name}") for name in ("forward", "backward", "tangent")]
    assert counts == [1, 1, 0]
    assert primitives_of(grad(jax.checkpoint(ours))).count("jax_fa4_forward") == 2


def test_a_constant_bias_gets_no_gradient():
    program = jax.make_jaxpr(grad(lambda x: ours(ARRAYS | {"x": x})))(ARRAYS["x"])
    (backward,) = (x for x in equations(program.jaxpr) if x.primitive.name == "jax_fa4_backward")
    assert backward.params["problem"].learned == ()


def test_a_jvp_never_leaves_the_kernels_silently(monkeypatch):
    def lower(**options):
        def attend(x):
            return jax_fa4.attention(x, x, x, mask=MASK, **options)

        x = normal(TOKENS, HEADS, 64, dtype=jnp.bfloat16)
        jax.jit(jvp(attend)).trace(x).lower(lowering_platforms=("cuda",))

    monkeypatch.setenv("JAX_FA4_ARCH", "sm_90a")
    choice.warn_of_fallback.cache_clear()
    with warnings.catch_warnings(action="error"):
        lower(backend="xla")
        with pytest.raises(UserWarning, match="first derivatives only"):
            lower()
        with pytest.raises(ValueError, match='backend="sm90" cannot run a jvp'):
            lower(backend="sm90")


@sweep
def test_a_jvp_of_packed_queries_on_a_cache():
    def attend(a, **layout):
        x, score_mod = a["x"], lambda s, b, h, q, k: s + a["table"][h, k + b]
        q = x[0] if layout else x[0].reshape(2, -1, *x.shape[2:])
        return jax_fa4.attention(q, x, x, **layout, score_mod=score_mod).reshape(x[0].shape)

    packed = functools.partial(attend, cu_seqlens_q=[0, 3, 6])
    assert_close(*(jax.jit(jvp(vmap(f)))(ARRAYS) for f in (packed, attend)), 1e-5)
