"""`attention` under jit, grad, vmap, scan and checkpoint, and with every kind of index array."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4 import attention
from jax_fa4._conformance import Call, Verdict, program
from jax_fa4._conformance.judge import judge
from jax_fa4._conformance.recipe import Recipe
from tests.places import keywords, places

verify = pytest.mark.verify
TINY = {"dims": (8, 8), "dtype": jnp.float32}
SAVE_RESULTS = jax.checkpoint_policies.save_only_these_names("jax_fa4_out", "jax_fa4_lse")


def assert_right(call, results):
    verdict = Verdict()
    judge(call, jax.device_get(results), verdict)
    assert not verdict.faults
    assert verdict.shares


def check_vmap(recipe, mapped, place="xla"):
    """Maps only the arrays in `mapped`, and judges each element as a call of its own."""
    call = Recipe(**recipe).call()
    other = Recipe(**recipe, seed=1).call().arrays
    other["seqused_k"] = np.maximum(other["seqused_k"] - 3, 0)
    shared = {name: x for name, x in call.arrays.items() if name not in mapped}
    elements = [{name: arrays[name] for name in mapped} for arrays in (call.arrays, other)]
    function = program(call, **keywords(place))
    stacked = jax.tree.map(lambda *x: np.stack(x), *elements)
    results = jax.jit(jax.vmap(lambda a, b: function(a | b), (0, None)))(stacked, shared)
    for index, element in enumerate(elements):
        assert_right(
            call.with_arrays(**element), {x: a[index] for x, a in jax.device_get(results).items()}
        )


@pytest.mark.parametrize("mapped", ["q", "dout", "seqused_k"])
@pytest.mark.parametrize("place", places(simulated_marks=verify))
def test_partly_mapped_vmap(place, mapped):
    recipe = {"layout": "dense", "queries": (70, 30), "keys": (90, 40), "causal": True}
    check_vmap(recipe, {mapped}, place)


FP8 = {"fp8": jnp.float8_e5m2, "dims": (16, 16), "queries": (5, 2), "keys": (20, 9), "slack": 1}
POOL = {"k", "v", "k_scale", "page_table"}


@pytest.mark.parametrize(
    ("recipe", "mapped"),
    [
        ({"layout": "packed", "queries": (5, 9), "slack": 1, "sinks": True, **TINY}, {"sinks"}),
        ({"layout": "packed-paged", "scales": ("token", None), **FP8}, POOL),
        ({"layout": "paged", "scales": ("block", "head"), **FP8}, {"q", "v_scale"}),
        pytest.param(
            {"layout": "cache", "scales": ("block", "tensor"), **FP8},
            {"v_scale", "seqused_k"},
            marks=verify,
        ),
        pytest.param(
            {"layout": "packed", "scales": ("head", None), **FP8}, {"k_scale"}, marks=verify
        ),
    ],
    ids=lambda x: x["layout"] if isinstance(x, dict) else "",
)
def test_vmap_of_other_arguments(recipe, mapped):
    check_vmap(recipe, mapped)


def test_lanes_share_a_pool_of_pages_without_copying_it():
    q = jax.ShapeDtypeStruct((32, 1, 1, 2, 64), jnp.float32)
    pool = jax.ShapeDtypeStruct((4096, 16, 2, 64), jnp.float32)

    def attend(q, k, v, used):
        return attention(q, k, v, page_table=[[7]], seqused_k=used, backend="xla")

    mapped = jax.jit(jax.vmap(attend, (0, None, None, 0)))
    memory = mapped.lower(q, pool, pool, np.ones((32, 1), np.int32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < pool.size * 4


def test_nested_vmap_along_inner_axes():
    q, k, v = np.random.default_rng(0).standard_normal((3, 6, 2, 3, 1, 8), np.float32)
    attend = functools.partial(attention, causal=True, return_lse=True, backend="xla")
    out, lse = jax.jit(jax.vmap(jax.vmap(attend, 1, 1), (2, 2, None), 2))(q, k, v[:, :, 0])
    for i, j in np.ndindex(2, 3):
        call = Call({"q": q[:, i, j], "k": k[:, i, j], "v": v[:, i, 0]}, {"causal": True})
        assert_right(call, {"out": out[:, i, j], "lse": lse[:, i, j]})


def layers(attend, x, wrap, count=3):
    def layer(x, _):
        return x + attend(x, jnp.sin(x), jnp.cos(x)), None

    return jnp.square(jax.lax.scan(wrap(layer), x, length=count)[0]).sum()


@pytest.mark.smoke
def test_gradient_through_scan_and_checkpoint():
    x = np.random.default_rng(0).standard_normal((2, 9, 2, 8), np.float32)

    def gradient(attend, wrap):
        return jax.jit(jax.grad(lambda x: layers(attend, x, wrap)))(x)

    ours = functools.partial(attention, causal=True, backend="xla")
    with jax.default_matmul_precision("highest"):
        want = gradient(
            functools.partial(jax.nn.dot_product_attention, is_causal=True), lambda f: f
        )
    got = gradient(ours, functools.partial(jax.checkpoint, policy=SAVE_RESULTS))
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3)


def passes(jaxpr):
    """Our primitives' equations in `jaxpr` and all that it calls."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("jax_fa4_forward", "jax_fa4_backward"):
            yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from passes(inner)


@pytest.mark.parametrize(("policy", "forwards"), [(SAVE_RESULTS, 1), (None, 2)])
def test_the_checkpoint_policy_saves_the_second_forward(policy, forwards):
    wrap = functools.partial(jax.checkpoint, policy=policy)
    gradient = jax.grad(lambda x: layers(attention, x, wrap))
    names = [x.primitive.name for x in passes(jax.make_jaxpr(gradient)(jnp.ones((4, 1, 8))).jaxpr)]
    assert names == ["jax_fa4_forward"] * forwards + ["jax_fa4_backward"]


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_an_unused_lse_has_no_cotangent(used):
    def loss(x):
        results = attention(x, x, x, return_lse=True)
        return sum(results[index].sum() for index in used)

    *_, backward = passes(jax.make_jaxpr(jax.grad(loss))(jnp.ones((4, 1, 8))).jaxpr)
    assert ("dlse" in backward.params["names"]) == (1 in used)


def test_gradient_of_lse_alone():
    call = Recipe("single", (6,), lse_gradient=True, sinks=True, **TINY).call()
    arrays = {name: x for name, x in call.arrays.items() if name != "dout"}
    assert_right(call.with_arrays(dout=0 * call.arrays["dout"]), program(call, "xla")(arrays))


def test_a_scale_of_zero_averages_the_values():
    call = Recipe("dense", (6, 2), scale=0.0, causal=True, **TINY).call()
    assert_right(call, program(call, "xla")(call.arrays))


def test_index_arrays_of_any_integer_type():
    call = Recipe("packed", (5, 3), gradients=False, **TINY).call()
    ids = np.array([2**32, 2**32, 0, 0, 0, -(2**32), 7, 7])  # equal and 0 once cut to 32 bits
    call = call.with_arrays(segment_ids=ids, key_ranges=(np.full(8, -(2**40)), np.full(8, 2**40)))
    given = call.arrays | {"cu_seqlens_q": [0, 5, 8], "cu_seqlens_k": jnp.int8([0, 5, 8])}

    def results(**arrays):
        out, lse = attention(**given | arrays, return_lse=True, backend="xla")
        return {"out": out, "lse": lse}

    assert_right(call, results())

    unsigned = {"key_ranges": (None, jnp.full(8, 2**32 - 1, jnp.uint32))}
    assert_right(call, jax.jit(lambda n: results(**unsigned, seqused_k=[n, 3]))(5))


@pytest.mark.filterwarnings("error:.*truncated")
@pytest.mark.parametrize("place", places(simulated_marks=verify))
@pytest.mark.smoke
def test_with_64_bit_types_enabled(place):
    call = Recipe("packed", (70, 30), slack=1, causal=True, ranges=(False, True)).call()
    call = call.with_arrays(segment_ids=np.arange(len(call.arrays["q"])) // 50 * 2**32)
    wide = jax.tree.map(lambda x: np.int64(x) if x.dtype == np.int32 else x, call.arrays)
    with jax.enable_x64():
        assert_right(call, program(call, **keywords(place))(wide))


def test_with_jit_disabled_and_strict_promotion():
    call = Recipe("dense", (4, 2), segments=True, sinks=True, dims=(8, 8)).call()
    strict = jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")
    with jax.disable_jit(), strict[0], strict[1]:
        assert_right(call, program(call, "xla")(call.arrays))


def test_memory_is_linear_in_tokens():
    def temporary_bytes(tokens):
        x = jax.ShapeDtypeStruct((tokens, 1, 8), jnp.bfloat16)
        ids = jax.ShapeDtypeStruct((tokens,), jnp.int32)
        loss = lambda x, ids: attention(x, x, x, segment_ids=ids, backend="xla").sum()  # noqa: E731
        return jax.jit(jax.grad(loss)).lower(x, ids).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**20) < 1000 * 2**20  # the scores alone would be 2^42 bytes


def test_xla_skips_masked_blocks():
    # A block that was multiplied and then masked would spread these NaNs: 0 * NaN is NaN.
    q = np.ones((1024, 1, 8), np.float32)
    v = np.where(np.arange(1024)[:, None, None] < 512, q, np.nan)
    for mask in ({"causal": True}, {"segment_ids": np.arange(1024) // 512}):
        np.testing.assert_allclose(attention(q, q, v, backend="xla", **mask)[:512], 1, rtol=1e-6)
